"""Tells listeners when a backward pass starts and ends.

torch has no public event for this, and none that tells ``backward()`` from ``autograd.grad``.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lightning_probe.hooks.sharing import Listeners
from lightning_probe.internals.compiler import never_compiled_alone
from lightning_probe.internals.torch import wrap_autograd_engine


@dataclass
class Pass:
    """One run of the autograd engine.

    It ``trains`` if it fills ``.grad``. It is ``nested`` inside another under reentrant checkpointing.
    ``cleanup`` runs when it ends, and ``succeeded`` is set by then.
    """

    roots: Sequence[Any]
    gradients: Sequence[Tensor | None]
    trains: bool
    nested: bool
    succeeded: bool = False
    cleanup: ExitStack = field(default_factory=ExitStack)


_listeners: Listeners[Callable[[Pass], None]] = Listeners(lambda: wrap_autograd_engine(_announcing))
_running: list[Pass] = []  # Not per thread: on a GPU, autograd runs hooks in threads of its own.


def listen(listener: Callable[[Pass], None]) -> Callable[[], None]:
    """Call ``listener`` before each pass, until the returned function is called."""
    return _listeners.add(listener)


def in_training_pass() -> bool:
    """Whether the gradients now being computed are on their way to ``.grad``."""
    return bool(_running) and _running[-1].trains


def _announcing(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    def run(roots: Sequence[Any], gradients: Sequence[Tensor | None], *args: Any, **kwargs: Any) -> Any:
        current = _start(roots, gradients, kwargs.get("accumulate_grad", False))
        try:
            result = run_backward(roots, gradients, *args, **kwargs)
            current.succeeded = True
            return result
        finally:
            _end(current)

    return never_compiled_alone(run, nor_its_calls=False)


@never_compiled_alone
def _start(roots: Sequence[Any], gradients: Sequence[Tensor | None], accumulates: bool) -> Pass:
    current = Pass(roots, gradients, accumulates and all(outer.trains for outer in _running), bool(_running))
    for listener in _listeners:
        listener(current)
    _running.append(current)
    return current


@never_compiled_alone
def _end(current: Pass) -> None:
    _running[:] = [other for other in _running if other is not current]
    current.cleanup.close()
