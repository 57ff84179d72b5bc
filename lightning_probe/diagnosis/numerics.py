"""Checks on the limits of floating point."""

import math

import numpy as np

from lightning_probe.diagnosis.history import History
from lightning_probe.diagnosis.suspicion import Suspicion, likewise, listed
from lightning_probe.diagnosis.view import Table, masks

HALF_MAX = 65504.0
NEAR_LIMIT = HALF_MAX / 4
HALF_STEP = 2.0**-24
UNDERFLOW_STEPS = 4.0
UNDERFLOW_SHARE = 0.5


def nonfinite(history: History) -> Suspicion | None:
    """NaN or infinity that has reached the loss or the weights. The watch on every step usually reports it first."""
    now, sample = history.now, history.now.sample
    outputs, gradients, weights = _nonfinite(now["activation"]), _nonfinite(now["weight_grad"]), now.matrices("weight")
    bad_loss = "loss" in sample.totals and not math.isfinite(now.loss)
    # With no loss and no gradient to go by, only a tensor without one finite value is surely not a mask.
    blind = "loss" not in sample.totals and "weight_grad" not in sample.signals
    lost = blind and any((table["nonfinite"] == table["count"]).any() for table in (outputs, weights))
    if not (bad_loss or lost or (gradients and not sample.skipped)):
        return None
    forward = bad_loss or lost or ("loss" not in sample.totals and now["activation"]["nonfinite"][-1:].any())
    outputs = outputs.where([not masks(layer) for layer in outputs.layers])
    backward = _nonfinite(now["activation_grad"])
    if weights := _nonfinite(weights):
        name, place = weights.layers[0].name, f"The weights {listed(weights.names)} already hold"
    elif outputs and forward:
        name, place = outputs.names[0], f"The output of {outputs.names[0]} is the first to hold"
    elif bad_loss:
        name, place = "", "No watched layer's output is at fault, but the loss is"
    elif backward:
        name, place = backward.names[-1], f"The gradient that comes back to {backward.names[-1]} is the first to hold"
    else:
        name, place = gradients.layers[-1].name, f"The gradient of {listed(gradients.names)} holds"
    return Suspicion(
        name,
        f"{place} NaN or infinity. It was seen at a sample, so it may have arisen on an earlier step.",
        "Run with watch=True to get the first step, the operator and the line of source.",
        certain=not sample.skipped,  # The scaler drops a bad step, and one now and then does no harm.
    )


def near_overflow(history: History) -> Suspicion | None:
    """float16 values near the largest that the type holds. Gradients are left to the scaler, which puts them there."""
    for signal in ("activation", "input", "weight"):
        table = history.now[signal]
        table = table.where(table["absmax"] > NEAR_LIMIT).of_dtype("float16")
        masking = np.array([masks(layer) for layer in table.layers], dtype=bool)
        if table := table.where((table["max"] > NEAR_LIMIT) | ~(masking | (table["min"] == -HALF_MAX))):
            peak = table["absmax"][0]
            return Suspicion(
                table.names[0],
                f"The {signal} of {table.names[0]} reaches {peak:.0f} in float16, which overflows above "
                f"{HALF_MAX:.0f}.{likewise(table.names[1:])}",
                "Use bfloat16, run this layer in float32, or scale its input down.",
                {"absmax": peak},
                table.names,
                certain=True,
            )
    return None


def underflow(history: History) -> Suspicion | None:
    """float16 gradients so small that they round to zero, or to a bit or two."""
    now = history.now
    every = now["activation_grad"].of_dtype("float16")
    scale = now.sample.totals.get("loss_scale", 1.0)
    # Zeros are left out of the typical size: rectifiers, padding and dropout make exact ones.
    typical = every["rms"] * scale / np.sqrt(np.maximum(1 - every["zero_frac"], 1 / every["count"]))
    faint = typical < UNDERFLOW_STEPS * HALF_STEP
    lost = every.where(faint)
    # Zeros in front of a healthy gradient, with nothing faint in between, were not made by rounding.
    if not lost or len(lost) < UNDERFLOW_SHARE * len(every) or not (faint.all() or typical[faint].any()):
        return None
    share = float(np.average(lost["zero_frac"], weights=lost["count"]))
    return Suspicion(
        lost.names[-1],
        f"From {lost.names[-1]} back, gradients are at the smallest size that float16 holds ({HALF_STEP:.0e}), and "
        f"{share:.0%} of their values are zero. The loss scale is {scale:g}.",
        'Scale the loss (precision="16-mixed", or a GradScaler), or use bfloat16.',
        {"zero_frac": share, "loss_scale": scale},
        lost.names,
    )


def _nonfinite(table: Table) -> Table:
    return table.where(table["nonfinite"] > 0)
