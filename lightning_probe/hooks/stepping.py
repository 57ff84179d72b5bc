"""Tells when an optimizer steps, whatever subclass or wrapper it is."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from types import MethodType
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_probe.internals.compiler import never_compiled_alone
from lightning_probe.internals.optimizers import runs_step_hooks, steps_under_way

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Before = Callable[[Optimizer, tuple[Any, ...], dict[str, Any]], Arguments]

_FACADES = frozenset({"_FabricOptimizer", "LightningOptimizer", "AcceleratedOptimizer"})


def updating(optimizer: Any) -> Optimizer:
    """The optimizer whose step is the update.

    That is the one behind a framework's facade, or the base of a sharpness-aware one, which first moves the weights
    there and back.
    """
    if any(kind.__name__ in _FACADES for kind in type(optimizer).__mro__):
        return updating(optimizer.optimizer)
    base = getattr(optimizer, "base_optimizer", None)
    return base if isinstance(base, Optimizer) and hasattr(optimizer, "first_step") else optimizer


def around_step(
    optimizer: Optimizer, after: Callable[[Optimizer], None], before: Before = lambda _, args, kwargs: (args, kwargs)
) -> Callable[[], None]:
    """Call ``before`` and ``after`` around each outermost ``optimizer.step``, until the returned function is called.

    ``before`` gets the step's arguments, and returns those that it is to have.
    """
    if not runs_step_hooks(optimizer):
        return _wrap(optimizer, torch.compiler.disable(before), torch.compiler.disable(after))

    @torch.compiler.disable
    def pre_hook(_: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if steps_under_way(optimizer) > 1:
            return args, kwargs
        rest, kwargs = before(optimizer, args[1:], kwargs)
        return (args[0], *rest), kwargs

    @torch.compiler.disable
    def post_hook(*_: Any) -> None:
        if steps_under_way(optimizer) < 2:
            after(optimizer)

    undo = ExitStack()
    undo.enter_context(optimizer.register_step_pre_hook(pre_hook))
    undo.enter_context(optimizer.register_step_post_hook(post_hook))
    return undo.close


def _wrap(optimizer: Optimizer, before: Before, after: Callable[[Optimizer], None]) -> Callable[[], None]:
    """On the instance, as schedulers do it, since their wrappers hold on to the class's old function."""
    original, attributes, listening = optimizer.step, vars(optimizer), True
    was_own = "step" in attributes

    @wraps(original)
    def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if listening:
            args, kwargs = before(optimizer, args, kwargs)
        result = original(*args, **kwargs)
        if listening:
            after(optimizer)
        return result

    def undo() -> None:
        nonlocal listening
        listening = False
        if attributes.get("step") is ours:  # Or a scheduler has wrapped it since.
            del attributes["step"]
            if was_own:
                attributes["step"] = original

    ours = attributes["step"] = MethodType(never_compiled_alone(step, nor_its_calls=False), optimizer)
    return undo
