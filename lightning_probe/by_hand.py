"""When to read gradients in a loop that calls ``backward``, clips and steps by hand."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lightning_probe.hooks import passes
from lightning_probe.hooks.shards import is_spread
from lightning_probe.internals.optimizers import listen_to_clipping
from lightning_probe.internals.torch import edit_count
from lightning_probe.probe import Engine, Training
from lightning_probe.steps import parameters_of

_Stamps = dict[int, int]


class ByHand:
    """Has the engine read gradients at the end of each backward pass, since by the step the loop may have clipped them.

    They are read again at the step if the loop has replaced or dropped them. Where neither DDP nor FSDP averages them,
    the loop does so after the pass, and they are read when it clips or steps.
    ``after_pass`` hears of each pass that reached the optimizers' parameters.
    """

    def __init__(
        self, engine: Engine, training: Training, after_pass: Callable[[passes.Pass], None] = lambda _: None
    ) -> None:
        self._engine, self._optimizers, self._after_pass = engine, training.optimizers, after_pass
        self._read: dict[Optimizer, set[int]] = {}
        self._sharded = any(map(is_spread, training.wrapped.parameters()))
        self.replicators = [m for m in training.wrapped.modules() if isinstance(m, nn.parallel.DistributedDataParallel)]
        self._averaged = training.ranks.size == 1 or self._sharded or bool(self.replicators)
        self._undo = ExitStack()
        self._undo.callback(passes.listen(self._on_pass))
        if not self._averaged:
            self._undo.callback(listen_to_clipping(self._before_clipping))

    def before_step(self, optimizer: Optimizer) -> None:
        """``optimizer`` is about to step."""
        if self._read.pop(optimizer, None) != _stamps(optimizer).keys():
            self._engine.read_gradients(optimizer)
        self._engine.before_step(optimizer)

    def forget(self) -> None:
        """A step has ended, and the engine has dropped what it had read."""
        self._read.clear()

    def close(self) -> None:
        """Stop listening."""
        self._undo.close()

    def _on_pass(self, backward: passes.Pass) -> None:
        if backward.trains and not backward.nested:
            backward.cleanup.callback(self._on_pass_end, backward, {one: _stamps(one) for one in self._optimizers()})

    def _on_pass_end(self, backward: passes.Pass, before: dict[Optimizer, _Stamps]) -> None:
        # FSDP may keep gradients to itself until the last micro-batch.
        reached = [one for one, stamps in before.items() if self._sharded or _stamps(one) != stamps]
        if backward.succeeded and reached:
            for optimizer in reached:
                self._read.pop(optimizer, None)
                if self._averaged:
                    self._take(optimizer)
            self._after_pass(backward)

    def _before_clipping(self) -> None:
        for optimizer in self._optimizers():
            if optimizer not in self._read:
                self._take(optimizer)

    def _take(self, optimizer: Optimizer) -> None:
        self._engine.read_gradients(optimizer)
        self._read[optimizer] = set(_stamps(optimizer))


def has_closure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the step whose hook got these arguments has its backward pass still to come."""
    return any(callable(argument) for argument in (*args[1:], kwargs.get("closure")))


def _stamps(optimizer: Optimizer) -> _Stamps:
    """Which tensors the gradients are, and how often each has been edited."""
    return {id(gradient): edit_count(gradient) for p in parameters_of(optimizer) if (gradient := p.grad) is not None}
