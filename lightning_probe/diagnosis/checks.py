"""The built-in checks, and which faults follow from which."""

from collections.abc import Callable
from typing import NamedTuple

from lightning_probe.diagnosis import numerics, scale, units, updates, wiring
from lightning_probe.diagnosis.history import History
from lightning_probe.diagnosis.suspicion import Suspicion


class Check(NamedTuple):
    """``look`` judges the latest sample. With ``clean``, it passes over steps that the scaler skipped.

    No number of close samples confirms a ``slow`` one: within a few steps it may pass, or end in a NaN that says more.
    """

    kind: str
    look: Callable[[History], Suspicion | None]
    clean: bool = True
    slow: bool = False


# Causes come before their consequences.
CHECKS = (
    Check("unregistered_module", wiring.unregistered, clean=False),
    Check("not_optimized", wiring.not_optimized),
    Check("no_gradient", wiring.missing_gradient, slow=True),
    Check("duplicate_batches", wiring.duplicate_batches, clean=False),
    Check("nonfinite", numerics.nonfinite, clean=False),
    Check("ranks_diverged", wiring.ranks_diverged, clean=False),
    Check("exploding", scale.activations_explode_with_depth, clean=False),
    Check("update_too_large", updates.update_too_large, slow=True),
    Check("exploding", scale.activations_explode_with_time, slow=True),
    Check("precision_risk", numerics.near_overflow, clean=False),
    Check("attention_collapse", units.attention_collapse),
    Check("saturated", units.saturated),
    Check("dead_units", units.dead_units),
    Check("exploding", scale.gradients_explode_with_depth),
    Check("precision_risk", numerics.underflow),
    Check("vanishing_gradients", scale.gradients_vanish_with_depth),
    Check("collapsed", units.collapsed),
    Check("vanishing_gradients", scale.gradients_vanish_with_time),
    Check("no_gradient", scale.gradient_is_zero, slow=True),
    Check("update_too_small", updates.update_too_small, slow=True),
    Check("update_too_small", updates.rate_ran_out, slow=True),
)
KINDS = tuple(dict.fromkeys(check.kind for check in CHECKS))

_STARVED = {"vanishing_gradients", "collapsed", "no_gradient", "update_too_small"}
_WRECKED = _STARVED | {
    "exploding",
    "update_too_large",
    "precision_risk",
    "attention_collapse",
    "saturated",
    "dead_units",
}
_CONSEQUENCES = {
    "nonfinite": _WRECKED | {"ranks_diverged"},
    "exploding": _WRECKED,
    "update_too_large": _WRECKED,
    "attention_collapse": _STARVED | {"exploding"},
    "saturated": _STARVED | {"exploding", "precision_risk"},
    "dead_units": _STARVED | {"exploding", "precision_risk"},
    "precision_risk": _STARVED,
    "vanishing_gradients": _STARVED,
    "collapsed": _STARVED,
    "no_gradient": {"update_too_small"},
}


def explains(cause: str, check: Check) -> bool:
    """Whether a fault of the kind ``cause`` would also set off this check. No value can unplug a parameter."""
    return check.look is not wiring.missing_gradient and check.kind in _CONSEQUENCES.get(cause, ())
