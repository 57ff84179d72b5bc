"""Checks on the size of the optimizer's steps."""

from collections import defaultdict
from statistics import median_low

import numpy as np

from lightning_probe.diagnosis.history import USUAL_WEIGHT, History, fastest_ratios, largest
from lightning_probe.diagnosis.suspicion import Suspicion, home
from lightning_probe.diagnosis.view import Table, View

LARGE_RATIO = 0.2
WRECKING_RATIO = 2.0
SMALL_RATIO = 1e-6


def update_too_large(history: History) -> Suspicion | None:
    """A learning rate at which one step rewrites much of the typical matrix."""
    now = history.now
    updates = now.matrices("update")
    sizes = updates["rms"]
    ratios = np.fmin(updates["ratio"], sizes / USUAL_WEIGHT)
    if not largest(ratios) > LARGE_RATIO:
        return None
    groups = defaultdict(list)
    for name, lr, ratio in zip(updates.names, np.nan_to_num(updates["lr"]).tolist(), ratios.tolist(), strict=True):
        groups[now.parameters[name].optimizer, lr].append((ratio, name))
    ratio, lr, names = max(
        (median_low(ratio for ratio, _ in group), lr, [name for _, name in group]) for (_, lr), group in groups.items()
    )
    if not ratio > LARGE_RATIO:
        return None
    return Suspicion(
        _owner(names, updates),
        f"Step {now.sample.step} changed the typical weight matrix by {ratio:.2g} times its own size{_at(lr)}. A healthy "
        "step is about 0.001.",
        "Lower the learning rate tenfold or more, or add warm-up. With SGD, also check the scale of the inputs and that "
        "the loss is a mean, not a sum.",
        {"ratio": ratio, "lr": lr},
        names,
    )


def update_too_small(history: History) -> Suspicion | None:
    """An optimizer that has never moved any matrix noticeably, and is not warming up."""
    now, baseline = history.now, history.baseline
    if baseline.first_step != 0:  # The run may have been quick before it was watched.
        return None
    for optimizer, ratio in fastest_ratios(now).items():
        if baseline.peak_ratios[optimizer] >= SMALL_RATIO:
            continue
        updates = _held_by(now, optimizer)
        lr = largest(updates["lr"])
        if history.before and lr > largest(_held_by(history.before, optimizer)["lr"]):
            continue
        return Suspicion(
            _owner(updates.names, now.matrices("update")),
            f"No weight matrix changes by more than {ratio:.2g} of its size in a step{_at(lr)}. A healthy step is about "
            "0.001.",
            "Raise the learning rate. Check the scheduler, the scale of the loss and the clipping threshold, and keep "
            "the weights in float32.",
            {"ratio": ratio} | ({"lr": lr} if lr >= 0 else {}),
            updates.names,
        )
    return None


def _held_by(view: View, optimizer: int) -> Table:
    updates = view.matrices("update")
    return updates.where([view.parameters[name].optimizer == optimizer for name in updates.names])


def _owner(names: list[str], updates: Table) -> str:
    """A learning rate that every matrix shares is the whole run's fault."""
    return "" if len(names) == len(updates) else home(names, updates.names)


def _at(lr: float) -> str:
    return f", at a learning rate of {lr:.3g}" if lr >= 0 else ""
