"""Checks on the size of the optimizer's steps."""

from lightning_probe.diagnosis.history import History
from lightning_probe.diagnosis.strides import fastest_ratios, owner
from lightning_probe.diagnosis.suspicion import Suspicion
from lightning_probe.diagnosis.view import Table, View, largest

SMALL_RATIO = 1e-6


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
        # A warm-up that is stepped once an epoch looks flat, so judge it by the rate that its scheduler works from.
        base_lr = max(now.parameters[name].base_lr or 0.0 for name in updates.names)
        if base_lr > lr and ratio * base_lr >= SMALL_RATIO * lr:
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


def _held_by(view: View, optimizer: int) -> Table:
    updates = view.matrices("update")
    return updates.where([view.parameters[name].optimizer == optimizer for name in updates.names])


def _at(lr: float) -> str:
    return f", at a learning rate of {lr:.3g}" if lr >= 0 else ""
