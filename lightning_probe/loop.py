"""``Probe``: turns what a plain PyTorch or Fabric loop does into calls on the engine."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import TracebackType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_probe.arguments import some_of
from lightning_probe.diagnosis import Diagnosis
from lightning_probe.failures import Failures
from lightning_probe.hooks import passes
from lightning_probe.internals.lightning import fabric_scaler
from lightning_probe.internals.torch import never_compiled_alone
from lightning_probe.options import Options
from lightning_probe.output.destination import Destination, Place
from lightning_probe.probe import Engine, Training
from lightning_probe.store.sample import Finding
from lightning_probe.summary.roll_call import find_ranks


class _Stop(BaseException):
    """Leaves the ``with`` block, past any ``except Exception`` in the loop."""


class Probe:
    """Watches the training loop inside its ``with`` block, which needs no other change.

    Example::

        with Probe(model, optimizer, log_dir="runs/a"):
            train(model, optimizer)

    Args:
        model: The model, wrapped or not. Put several in an ``nn.ModuleDict``.
        optimizer: One or several. The probe's step is the number of steps of whichever has taken most.
        log_dir: Where the run and its TensorBoard events go.
        scaler: The loop's ``GradScaler``. Fabric's is found without this.
        first_step: The number of the first step, when resuming.
        options: Those of ``ActivationProbe``. A finding in ``stop_on`` leaves the block and sets ``stopped``.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        log_dir: str | os.PathLike[str],
        *,
        scaler: torch.amp.GradScaler | None = None,
        first_step: int = 0,
        **options: Any,
    ) -> None:
        given = list(optimizer) if isinstance(optimizer, (list, tuple)) else [optimizer]
        if not isinstance(model, nn.Module):
            raise TypeError(f"model got a {type(model).__name__}. It takes an nn.Module: put several in a ModuleDict.")
        if not given or not all(isinstance(one, Optimizer) for one in given):
            raise TypeError(f"optimizer got {optimizer!r}. It takes a torch optimizer or a list of them.")
        if not isinstance(scaler, torch.amp.GradScaler | None):
            raise TypeError(f"scaler got {scaler!r}. It takes a torch.amp.GradScaler.")
        if not isinstance(first_step, int) or first_step < 0:
            raise ValueError(f"first_step got {first_step!r}. It takes the number of steps already done.")
        if log_dir is None:
            raise TypeError("log_dir got None. It takes a path or an fsspec URL.")
        self._options = Options(log_dir=log_dir, **options)
        self._options.check(model)
        self._place = Place(os.fspath(log_dir))
        self._model = model
        self._optimizers = [_bare(one) for one in given]
        self._scaler = fabric_scaler(given[0]) if scaler is None else scaler
        self._failures = Failures()
        self._diagnosis = Diagnosis(self._options.rules, self._failures)
        self._counts = dict.fromkeys(self._optimizers, first_step)
        self._depth: Counter[Optimizer] = Counter()  # A scaler's step calls the optimizer's, which may call its base's.
        self._fresh: set[Optimizer] = set()  # Those whose gradients were read after their last step.
        self._in_closure: list[Optimizer] = []
        self._engine: Engine | None = None
        self._undo = ExitStack()
        self.step = first_step
        self.stopped = False

    @property
    def findings(self) -> list[Finding]:
        """What has been found so far. Only rank 0 knows."""
        return list(self._diagnosis.findings)

    def __enter__(self) -> "Probe":
        if self._engine is not None:
            raise RuntimeError("This Probe is already running. Leave its with block first.")
        ranks, writes = find_ranks(self._model)
        options, failures = self._options, self._failures
        destination = (
            Destination(self._place, self.step, self._diagnosis, options.max_cards, failures) if writes else None
        )
        training = Training(self._model, lambda: self._optimizers, ranks, self._scaler, mixed=True)
        self._engine = Engine(training, options, destination, failures)
        self._undo.callback(self._engine.close)
        self._undo.callback(passes.listen(self._on_pass))
        for optimizer in self._optimizers:
            self._undo.callback(optimizer.register_step_pre_hook(self._before_step).remove)
        # torch runs process-wide hooks after an optimizer's own, one of which reads the update.
        self._undo.callback(register_optimizer_step_post_hook(self._after_step).remove)
        if self._scaler is not None:  # On the class, so that the scaler can still be pickled.
            kind = type(self._scaler)
            self._undo.enter_context(patch.object(kind, "step", self._around_scaler(kind.step)))
        self._engine.begin_batch(self.step)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        self._engine = None
        self._depth.clear()
        self._in_closure.clear()
        self._undo.close()
        return isinstance(error, _Stop) and self.stopped

    @contextmanager
    def evaluating(self, stage: str = "val") -> Iterator[None]:
        """Record the block's forward passes as one ``"val"`` or ``"test"`` sample. Every rank must enter it."""
        some_of([stage], ("val", "test"), "stage")
        if (engine := self._engine) is None:
            raise RuntimeError("evaluating() works inside the Probe's own with block.")
        step = max(self.step - 1, 0)
        engine.begin_evaluation(step, stage)
        engine.resume()
        try:
            yield
            engine.end_evaluation(step, stage)
        finally:
            engine.abandon_evaluation()
            engine.resume()

    def _on_pass(self, backward: passes.Pass) -> None:
        if self._engine is not None and backward.trains and not backward.nested:
            repeats_closure = self._depth.total() and not self._in_closure
            for root in () if repeats_closure else backward.roots:
                if isinstance(root, Tensor):
                    self._engine.note_loss(root)
            backward.cleanup.callback(self._after_backward, self._engine, backward)

    def _after_backward(self, engine: Engine, backward: passes.Pass) -> None:
        # Nothing tells which backward pass is the step's last, and by the step the loop may have clipped.
        if backward.succeeded:
            for optimizer in self._optimizers:
                engine.read_gradients(optimizer)
            self._fresh = set(self._optimizers)
            while self._in_closure:
                engine.before_step(self._in_closure.pop())

    @torch.compiler.disable
    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._depth[optimizer] += 1
        if self._engine is None or self._depth[optimizer] > 1:
            return
        if self._counts[optimizer] > self.step:  # It steps again before the others have, so they are not waited for.
            self._end_step(self._engine)
        if any(callable(argument) for argument in (*args[1:], kwargs.get("closure"))):
            self._in_closure.append(optimizer)
            return
        if optimizer not in self._fresh:
            self._engine.read_gradients(optimizer)
        self._engine.before_step(optimizer)

    @torch.compiler.disable
    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._engine is None or not self._depth[optimizer]:
            return
        self._depth[optimizer] -= 1
        if not self._depth[optimizer]:
            self._in_closure.clear()
            self._fresh.discard(optimizer)
            self._counts[optimizer] += 1
            if self.step not in self._counts.values() and max(self._counts.values()) > self.step:
                self._end_step(self._engine)

    def _end_step(self, engine: Engine) -> None:
        engine.end_step()
        self.step += 1
        self._fresh.clear()
        if engine.should_stop:
            self.stopped = True
            raise _Stop
        engine.begin_batch(self.step)

    def _around_scaler(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """A scaler that finds an overflow never calls the optimizer, and the step counts all the same."""

        def around(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if (bare := _bare(optimizer)) not in self._counts or not scaler.is_enabled():
                return step(scaler, optimizer, *args, **kwargs)
            self._before_step(bare, (), {})
            result = step(scaler, optimizer, *args, **kwargs)
            self._after_step(bare)
            return result

        return never_compiled_alone(around, nor_its_calls=False)


def _bare(optimizer: Any) -> Optimizer:
    """The optimizer inside a wrapper such as Fabric's."""
    inner = getattr(optimizer, "optimizer", None)
    return _bare(inner) if isinstance(inner, Optimizer) else optimizer
