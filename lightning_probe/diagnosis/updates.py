"""Checks on the size of the optimizer's steps."""

import numpy as np

from lightning_probe.diagnosis.history import History
from lightning_probe.diagnosis.strides import USUAL_WEIGHT, held_by, least_ratio, owner, paces
from lightning_probe.diagnosis.suspicion import Suspicion
from lightning_probe.diagnosis.view import Table, View, largest

SETTLED_GRADIENT = 1e-3  # Of the weight. A new network's is over ten times that.
STALLED_FACTOR = 4


def update_too_large(history: History) -> Suspicion | None:
    """Steps that rewrite much of the typical matrix, to no gain. LBFGS takes such steps, and its loss falls."""
    stride = history.jolt or history.stride
    if stride is None or history.has_learned:
        return None
    when = f"Step {stride.step}" if stride.since == stride.step else f"Steps {stride.since} to {stride.step}"
    return Suspicion(
        stride.owner,
        f"{when} changed the typical weight matrix by {stride.ratio:.3g} times its own size{_at(stride.lr)}. A "
        f"healthy step is about 0.001.{history.loss_trend}",
        "Lower the learning rate tenfold or more, or add warm-up. With SGD, also check the scale of the inputs and "
        "that the loss is a mean, not a sum.",
        {"ratio": stride.ratio} | ({"lr": stride.lr} if stride.lr >= 0 else {}),
        stride.names,
    )


def update_too_small(history: History) -> Suspicion | None:
    """An optimizer that has never moved any matrix noticeably, and is neither warming up nor at an optimum."""
    now, baseline = history.now, history.baseline
    if baseline.first_step != 0:  # The run may have been quick before it was watched.
        return None
    for optimizer, (ratio, lr) in paces(now).items():
        if baseline.peak_ratios[optimizer] >= least_ratio(baseline.peak_rates[optimizer]):
            continue
        updates = held_by(now, optimizer)
        if history.before and lr > largest(held_by(history.before, optimizer)["lr"]):
            continue
        # A warm-up that is stepped once an epoch looks flat, so judge it by the rate that its scheduler works from.
        base_lr = max(now.parameters[name].base_lr or 0.0 for name in updates.names)
        if (base_lr > lr and ratio * base_lr >= least_ratio(base_lr) * lr) or _has_converged(now, updates, ratio, lr):
            continue
        return Suspicion(
            owner(updates.names, now.matrices("update")),
            f"No weight matrix changes by more than {ratio:.2g} of its size in a step{_at(lr)}. A healthy step is "
            "about 0.001.",
            "Raise the learning rate. Check the scheduler, the scale of the loss and the clipping threshold, and keep "
            "the weights in float32.",
            {"ratio": ratio} | ({"lr": lr} if lr >= 0 else {}),
            updates.names,
        )
    return None


def rate_ran_out(history: History) -> Suspicion | None:
    """A rate that decayed to nothing early. A healthy decay ends with the run, or once the task is learned."""
    now, baseline = history.now, history.baseline
    since = baseline.stalled_since
    if since is None or baseline.first_step != 0 or now.sample.step < STALLED_FACTOR * since or history.has_learned:
        return None
    lr, peak = largest(now["update"]["lr"]), max(baseline.peak_rates.values())
    return Suspicion(
        "",
        f"The learning rate has decayed from {peak:.3g} to {lr:.3g}, and the weights have all but stood still from "
        f"step {since} to step {now.sample.step}.{history.loss_trend}",
        "Check the schedule's length, and whether a scheduler that counts epochs is stepped after every batch.",
        {"lr": lr, "since": since},
    )


def _has_converged(view: View, updates: Table, ratio: float, lr: float) -> bool:
    """Whether the steps are small because the gradient is, before any clipping. Then the rate is not at fault."""
    if "weight_grad" not in view.sample.signals:
        return ratio < SETTLED_GRADIENT * lr
    gradients, weights = view["weight_grad"], view["weight"]
    gradients = gradients.where([name in updates.index for name in gradients.names])
    sizes = dict(zip(weights.names, weights["rms"].tolist(), strict=True))
    scales = np.fmax([sizes.get(name, 0.0) for name in gradients.names], USUAL_WEIGHT)
    return largest(gradients["rms"] / scales) < SETTLED_GRADIENT


def _at(lr: float) -> str:
    return f", at a learning rate of {lr:.3g}" if lr >= 0 else ""
