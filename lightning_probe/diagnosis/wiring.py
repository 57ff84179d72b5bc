"""Checks on how the model, the optimizers and the ranks are connected."""

import re

import numpy as np

from lightning_probe.diagnosis.history import History
from lightning_probe.diagnosis.suspicion import Suspicion, home, listed
from lightning_probe.diagnosis.view import is_expert

# Parts that pretrained models carry only for other tasks.
IDLE_BY_DESIGN = re.compile(r"pooler|mask_token|masked_spec_embed", re.IGNORECASE)
RANK_SPREAD = 1e-7


def unregistered(history: History) -> Suspicion | None:
    """Modules in a plain list or dict."""
    paths = history.now.sample.structure.unregistered
    if not paths:
        return None
    return Suspicion(
        paths[0],
        f"The parameters of {listed(paths)} sit in a plain list or dict, so they are not in model.parameters() and are "
        "never trained, saved or moved to the device.",
        "Use nn.ModuleList or nn.ModuleDict. If the module is kept out on purpose, call requires_grad_(False) on it.",
        affected=paths,
        certain=True,
    )


def not_optimized(history: History) -> Suspicion | None:
    """Trainable parameters outside every optimizer. One that has no gradient either is as good as frozen."""
    now = history.now
    if not now.sample.stepped:
        return None
    names = [name for name, each in now.parameters.items() if each.trainable and each.optimizer is None]
    if "weight_grad" in now.sample.signals:
        names = [name for name in names if name in now["weight_grad"].index]
    if not names:
        return None
    return Suspicion(
        home(names, now.parameters),
        f"No optimizer holds {listed(names)}, although requires_grad is set.",
        "Give the optimizer these parameters, and create or replace layers before the optimizer. If they should stay "
        "fixed, call requires_grad_(False), which also saves their backward pass.",
        affected=names,
        certain=True,
    )


def missing_gradient(history: History) -> Suspicion | None:
    """Parameters of an optimizer that steps, which have never had a gradient or moved."""
    now = history.now
    if "weight_grad" not in now.sample.signals:
        return None
    names = [
        name
        for name, each in now.parameters.items()
        if name not in history.baseline.trained
        and each.trainable
        and each.optimizer in now.sample.stepped
        and 0 not in each.shape
        and not is_expert(name)
        and not IDLE_BY_DESIGN.search(name)
    ]
    if not names:
        return None
    owners = {now.parameters[name].layer for name in names}
    cut_off = [layer.name for layer in now["activation"].layers if layer.name in owners and not layer.composite]
    reached = {each.layer for name, each in now.parameters.items() if name in history.baseline.trained}
    if owners <= reached:
        evidence = " The rest of that layer gets one, so the layer is connected to the loss."
        if all(name.endswith("bias") for name in names):
            fix = (
                "A loss that uses only derivatives of the output, as in a physics-informed network, does not depend on "
                "the last bias. If the output's level matters, add a term on the output itself, such as a boundary "
                "condition."
            )
        else:
            fix = "Use the parameter in forward(), and not through detach(), .data or item()."
    elif cut_off:
        evidence = f" {cut_off[-1]} runs, but the loss does not depend on it through autograd."
        fix = (
            f"Look after {cut_off[-1]} for detach(), .data, no_grad, a trip through NumPy, or a result that is dropped."
        )
    else:
        evidence, fix = "", "Use the layer in forward(), or look for a detach() between it and the loss."
    return Suspicion(
        home(names, now.parameters),
        f"No gradient has ever reached {listed(names)}.{evidence}",
        f"{fix} If it is not needed, remove it or call requires_grad_(False).",
        affected=names,
    )


def duplicate_batches(history: History) -> Suspicion | None:
    """The same data on every rank."""
    if not history.now.sample.same_batches:
        return None
    return Suspicion(
        "",
        "Every data-parallel rank gets the same batch, so all but one of them add nothing.",
        "Split an IterableDataset by rank, or give the loader a DistributedSampler. If the data is random, seed it "
        "differently on each rank.",
        certain=history.before is not None and history.before.sample.same_batches,
    )


def ranks_diverged(history: History) -> Suspicion | None:
    """Replicas of a weight that differ."""
    now = history.now
    weights = now["weight"].where(now["weight"]["rank_spread"] > RANK_SPREAD)
    weights = weights.where([name in now.parameters and now.parameters[name].replicated for name in weights.names])
    if not weights:
        return None
    worst = int(np.argmax(weights["rank_spread"]))
    spread, rank = weights["rank_spread"][worst], weights["rank_outlier"][worst]
    return Suspicion(
        home(weights.names, now.parameters),
        f"The ranks hold different values of {listed(weights.names)}. The scale of {weights.names[worst]} has a spread "
        f"of {spread:.2g} between them, and rank {rank:.0f} is furthest out.",
        "Look for a weight edit, learning rate or optimizer step that depends on the rank, a backward pass left under "
        "no_sync(), or a parameter made after the model was wrapped.",
        {"rank_spread": spread, "rank": rank},
        weights.names,
        certain=True,
    )
