"""Tells listeners of each ``GradScaler.step``: a scaler that finds an overflow never calls the optimizer."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_probe.hooks.sharing import Listeners
from lightning_probe.internals.compiler import never_compiled_alone

Around = Callable[[GradScaler, Optimizer], AbstractContextManager[None]]


def _wrap_step() -> Callable[[], None]:
    original = GradScaler.step

    def step(scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        with _entered(scaler, optimizer):
            return original(scaler, optimizer, *args, **kwargs)

    # On the class, so that a scaler can still be pickled.
    GradScaler.step = never_compiled_alone(step, nor_its_calls=False)  # type: ignore[assignment]
    return lambda: setattr(GradScaler, "step", original)


class _entered(ExitStack):
    @torch.compiler.disable
    def __init__(self, scaler: GradScaler, optimizer: Optimizer) -> None:
        super().__init__()
        for around in listeners if scaler.is_enabled() else ():
            self.enter_context(around(scaler, optimizer))

    __exit__ = torch.compiler.disable(ExitStack.__exit__)


listeners: Listeners[Around] = Listeners(_wrap_step)
"""Each gives a context, inside which an enabled scaler takes its step."""
