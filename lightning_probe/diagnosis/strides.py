"""How far an optimizer's step moves the weight matrices."""

from collections import defaultdict
from statistics import median_low
from typing import NamedTuple

import numpy as np

from lightning_probe.diagnosis.suspicion import home
from lightning_probe.diagnosis.view import Table, View, largest

# Weights that start near zero are measured against the scale that most initialisations give.
USUAL_WEIGHT = 0.02
LARGE_RATIO = 0.2
JOLT_RATIO = 2.0
JOLT_GROWTH = 10.0
SMALL_RATIO = 1e-6
TINY_RATE = 2e-7
SMALL_RATIO_AT_TINY_RATE = 1e-5


class Stride(NamedTuple):
    """A change by ``ratio`` times their size in the typical one of some matrices, from step ``since`` to ``step``."""

    ratio: float
    lr: float
    owner: str
    names: list[str]
    since: int
    step: int


class Pace(NamedTuple):
    """An optimizer's step: the ratio of its fastest matrix, and its highest learning rate."""

    ratio: float
    lr: float


def long_stride(view: View) -> Stride | None:
    """The step of the fastest group of matrices that share an optimizer and a learning rate, if it is large."""
    updates = view.matrices("update")
    ratios = np.nan_to_num(np.minimum(updates["ratio"], updates["rms"] / USUAL_WEIGHT))
    if not largest(ratios) > LARGE_RATIO:
        return None
    groups = defaultdict(list)
    for name, lr, ratio in zip(updates.names, updates["lr"].tolist(), ratios.tolist(), strict=True):
        groups[view.parameters[name].optimizer, lr if lr >= 0 else -1.0].append((ratio, name))
    ratio, lr, names = max(
        (median_low(ratio for ratio, _ in group), lr, [name for _, name in group]) for (_, lr), group in groups.items()
    )
    step = view.sample.step
    return Stride(ratio, lr, owner(names, updates), names, step, step) if ratio > LARGE_RATIO else None


def leap(before: View, now: View) -> Stride | None:
    """Growth between two samples that only huge steps give, with a loss that is worse for it."""
    earlier, weights = before.matrices("weight"), now.matrices("weight")
    if not weights or earlier.names != weights.names or not now.loss > before.loss:
        return None
    growth = float(np.median(weights["rms"] / np.maximum(earlier["rms"], USUAL_WEIGHT)))
    if not growth > JOLT_GROWTH:
        return None
    return Stride(growth, largest(now["update"]["lr"]), "", weights.names, before.sample.step, now.sample.step)


def paces(view: View) -> dict[int, Pace]:
    """The pace of each optimizer that stepped."""
    found = {}
    for optimizer in view.sample.stepped:
        updates = held_by(view, optimizer)
        ratio = largest(np.fmin(updates["ratio"], updates["rms"] / USUAL_WEIGHT))
        if ratio >= 0:
            found[optimizer] = Pace(ratio, largest(updates["lr"]))
    return found


def held_by(view: View, optimizer: int) -> Table:
    """The updates of one optimizer's matrices."""
    updates = view.matrices("update")
    return updates.where([view.parameters[name].optimizer == optimizer for name in updates.names])


def least_ratio(lr: float) -> float:
    """The smallest step that trains. Gentle fine-tuning moves as little as Adam at 1e-7 does, but at a higher rate."""
    return SMALL_RATIO_AT_TINY_RATE if lr < TINY_RATE else SMALL_RATIO


def owner(names: list[str], updates: Table) -> str:
    """The module behind some matrices. A learning rate that all of them share is the whole run's fault."""
    return "" if len(names) == len(updates) else home(names, updates.names)
