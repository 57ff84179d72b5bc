"""Checks on scale that collapses or blows up, through depth or over time."""

import math

import numpy as np
from numpy.typing import NDArray

from lightning_probe.diagnosis.history import History
from lightning_probe.diagnosis.suspicion import Suspicion, listed
from lightning_probe.diagnosis.view import View, is_expert, largest

DEPTH_GROWTH = 100.0
LARGE_LOSS = 100.0
TIME_GROWTH = 100.0
LOSS_GROWTH = 10.0
GROWTH_WITHOUT_LOSS = 1e4
GRADIENT_DECAY = 1e-4
GRADIENT_GROWTH = 1e5
GRADIENT_COLLAPSE = 1e-6
CUT_OFF = 1e-10
TWO_LAYERS_SHARE = 0.75
CHAIN_SLACK = 30.0


def activations_explode_with_depth(history: History) -> Suspicion | None:
    """Outputs that grow from layer to layer in a new model, and reach the loss.

    The upper quartile stands for a layer, since a few massive values, or a mask's large negative ones, are healthy.
    """
    now = history.now
    outputs = now["activation"]
    if now.sample.step or not outputs or abs(now.loss) <= LARGE_LOSS:
        return None
    sizes = outputs["p75"]
    start, peak = float(np.fmax(sizes[0], 1.0)), largest(sizes)
    if not np.fmin(peak, outputs["rms"][-1]) > _growth_needed(now, DEPTH_GROWTH) * start:
        return None
    name = outputs.names[int(np.argmax(sizes > math.sqrt(DEPTH_GROWTH) * start))]
    return Suspicion(
        name,
        f"Activations grow with depth, from about {sizes[0]:.2g} at {outputs.names[0]} to {peak:.2g} at "
        f"{outputs.names[int(np.nanargmax(sizes))]}. The growth shows first at {name}.",
        "Start with smaller weights (Kaiming or Xavier initialisation), scale residual branches down, or add "
        "normalisation layers.",
        {"growth": peak / start},
        certain=True,
    )


def activations_explode_with_time(history: History) -> Suspicion | None:
    """Outputs and a loss that are both far larger than at the start."""
    now, baseline = history.now, history.baseline
    outputs = now["activation"]
    if abs(now.loss) <= LOSS_GROWTH * np.fmax(abs(baseline.first_loss), 1.0):
        return None
    sizes, limit = outputs["p75"], _growth_needed(now, TIME_GROWTH) * np.fmax(baseline.first_activation, 1.0)
    if not largest(sizes) > limit:
        return None
    row = int(np.argmax(sizes > limit))
    return Suspicion(
        outputs.names[row],
        f"The outputs of {outputs.names[row]} have grown to about {sizes[row]:.2g}, where no layer exceeded "
        f"{baseline.first_activation:.2g} at first.{history.loss_trend}",
        "Lower the learning rate, clip gradients, and check the sign of the loss and that gradients are zeroed.",
        {"size": sizes[row]},
    )


def gradients_explode_with_depth(history: History) -> Suspicion | None:
    """A gradient that grows, layer after layer, on its way back."""
    names, norms = _gradient_profile(history.now)
    if len(names) < 4 or history.has_learned or not norms[-2:].all():
        return None
    # The running maximum follows the main path, and passes over branches with a small gradient.
    path = np.maximum.accumulate(norms[::-1])[1:]
    growth = norms[0] / path[0]
    if not growth > GRADIENT_GROWTH or not _is_gradual(path):
        return None
    return Suspicion(
        names[0],
        f"The gradient grows {growth:.2g} times on its way back from {names[-1]} to {names[0]}.",
        "Add residual connections, use fewer layers or start with smaller weights. A deep stack of normalised layers "
        "without skip connections does this.",
        {"gradient_growth": growth},
    )


def gradients_vanish_with_depth(history: History) -> Suspicion | None:
    """A gradient that shrinks, layer after layer, on its way back."""
    names, norms = _gradient_profile(history.now)
    path = np.maximum.accumulate(norms)
    reached = path[path > 0]  # A steep decay ends in zeros, but zeros alone are no decay.
    if len(reached) < 3 or not reached[0] < GRADIENT_DECAY * reached[-1] or not _is_gradual(reached):
        return None
    if np.mean(norms * CHAIN_SLACK < path) > 1 / 4:  # Faint gradients at every depth are side branches, such as LoRA's.
        return None
    starved = [name for name, norm in zip(names, path, strict=True) if norm < GRADIENT_DECAY * path[-1]]
    share = path[0] / path[-1]
    return Suspicion(
        names[0],
        f"The gradient shrinks with every layer on its way back: at {names[0]} it is {share:.2g} of that at "
        f"{names[int(np.argmax(norms))]}. This starves {listed(starved)}.",
        "Use Kaiming or Xavier initialisation, ReLU or GELU in place of sigmoid, residual connections or "
        "normalisation layers.",
        {"share": share},
        starved,
    )


def gradients_vanish_with_time(history: History) -> Suspicion | None:
    """A global gradient that has gone although the loss has not fallen."""
    now, baseline = history.now, history.baseline
    norm = now.sample.totals.get("grad_norm", math.nan)
    if not (norm < GRADIENT_COLLAPSE * baseline.peak_gradient and baseline.least_loss > baseline.first_loss / 2 > 0):
        return None
    if now.loss < baseline.first_loss:  # Full-batch training can converge to a loss that is not much lower.
        return None
    return Suspicion(
        "",
        f"The global gradient norm has fallen from {baseline.peak_gradient:.2g} to {norm:.2g}, but the loss is "
        f"{now.loss:.3g}, no lower than at the start.",
        "Look for a softmax, sigmoid or clamp that has saturated before the loss. Give the loss logits, not "
        "probabilities, and lower the learning rate.",
        {"grad_norm": norm, "loss": now.loss},
    )


def gradient_is_zero(history: History) -> Suspicion | None:
    """First layers whose gradient exists, but is zero or as good as zero."""
    names, norms = _gradient_profile(history.now)
    # Layers that start at zero hold the gradient back until the learning rate lets them move.
    if not names or largest(history.now["update"]["lr"]) == 0:
        return None
    # No gradient anywhere is what a satisfied margin loss gives.
    if not norms.any() and not history.now.loss >= history.baseline.first_loss / 2 > 0:
        return None
    cut = names[: np.count_nonzero(np.maximum.accumulate(norms) <= CUT_OFF * norms.max())]
    if not cut:
        return None
    return Suspicion(
        cut[-1],
        f"The gradient that comes back to {listed(cut)} is zero or as good as zero.",
        f"Look after {cut[-1]} for round(), sign(), a clamp, a product with zero, a softmax over a single value, "
        "a ReLU that is always off, a tanh or sigmoid with huge inputs, or several layers in a row that start at zero.",
        affected=cut,
    )


def _growth_needed(view: View, with_loss: float) -> float:
    """Without the watch there is no loss to tell harm from a regression that is reaching large targets."""
    return GROWTH_WITHOUT_LOSS if math.isnan(view.loss) else with_loss


def _gradient_profile(view: View) -> tuple[list[str], NDArray[np.float64]]:
    """The layers that own a trainable matrix, from input to output, and the norm of the gradient at each."""
    if "activation_grad" in view.sample.signals:
        table = view["activation_grad"]
        table = table.where([layer.name in view.matrix_layers for layer in table.layers])
    else:
        table = view.matrices("weight_grad")
    if table["nonfinite"].any():
        return [], np.zeros(0)
    norms: dict[str, float] = {}
    for layer, norm in zip(table.layers, (table["rms"] * np.sqrt(table["count"])).tolist(), strict=True):
        if not is_expert(layer.name):
            norms[layer.name] = max(norm, norms.get(layer.name, 0.0))
    return list(norms), np.array(list(norms.values()))


def _is_gradual(path: NDArray[np.float64]) -> bool:
    """Whether a rise is spread over layers. A cliff or two is a design: a layer scale, or a start at zero."""
    rises = np.diff(np.log(path))
    return bool(np.sort(rises)[-2:].sum() < TWO_LAYERS_SHARE * rises.sum())
