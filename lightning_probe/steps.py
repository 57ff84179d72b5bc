"""Reads each optimizer's parameters around its step."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_probe.internals.optimizers import is_unscaled, loss_scale
from lightning_probe.recording import Parameters, Recording


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """What ``optimizer`` updates."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def gradient_scale(scaler: Any, optimizer: Optimizer) -> Tensor | None:
    """What the optimizer's gradients are still multiplied by. A fused one unscales them only inside its step."""
    scale = loss_scale(scaler)
    return None if scale is None or is_unscaled(scaler, optimizer) else scale


class StepReader:
    """Feeds a recording the gradients, weights and updates of each optimizer's first step in it."""

    def __init__(self, recording: Recording, optimizers: Callable[[], Iterable[Optimizer]], scaler: Any) -> None:
        self.stepped: set[int] = set()
        self._recording, self._optimizers, self._scaler = recording, optimizers, scaler
        self._provisional: dict[int, dict[str, Tensor]] = {}
        self._weighed: set[str] = set()
        self._at_scalers_mercy: set[int] = set()
        self._updating: dict[int, dict[str, Tensor]] = {}

    def read_gradients(self, index: int, optimizer: Optimizer) -> None:
        """Take the gradients as they are now. They count if the optimizer steps before they are read again."""
        if index not in self.stepped:
            if index in self._provisional:
                self._recording.look_again()
            self._provisional[index] = parameters = self._unclaimed(self._parameters(optimizer))
            self._recording.read_gradients(parameters, scaled=gradient_scale(self._scaler, optimizer) is not None)

    def before_step(self, index: int, optimizer: Optimizer) -> None:
        """Take the weights."""
        if index not in self.stepped:
            if not self.stepped:
                self._recording.read_gradients(self._parameters(None), scaled=True)
            parameters = self._unclaimed(self._provisional.pop(index))
            self.stepped.add(index)
            self._weighed.update(parameters)
            self._recording.read_weights(parameters, before_update=True)
            self._note_rates(optimizer, parameters)
            if loss_scale(self._scaler) is not None and any(p.grad is not None for p in parameters_of(optimizer)):
                self._at_scalers_mercy.add(index)
            self._updating[index] = parameters
        self._recording.scale_may_change()

    def after_step(self, index: int, optimizer: Optimizer) -> None:
        """Take the update."""
        if (parameters := self._updating.pop(index, None)) is not None:
            found_inf = getattr(optimizer, "found_inf", None)
            self._recording.note_number(("overflow", index), 0 if found_inf is None else found_inf)
            self._recording.read_updates(parameters)

    def finish(self, *, all_weights: bool) -> None:
        """Drop the gradients of optimizers that did not step, and with ``all_weights`` take the remaining weights."""
        for parameters in self._provisional.values():
            self._recording.forget_gradients(self._unclaimed(parameters))
        if all_weights and "weight" in self._recording.signals:
            self._recording.read_weights(self._unclaimed(self._recording.parameters), before_update=False)

    def skipped(self) -> set[int]:
        """The optimizers whose step the scaler did not call, or told to do nothing. Known once the recording ends."""
        return {index for index in self._at_scalers_mercy if self._recording.numbers.get(("overflow", index), True)}

    def _unclaimed(self, parameters: Parameters) -> dict[str, Tensor]:
        """A parameter that several optimizers hold belongs to the first of them to step."""
        return {name: p for name, p in parameters.items() if name not in self._weighed}

    def _parameters(self, optimizer: Optimizer | None) -> dict[str, Tensor]:
        """The watched parameters of ``optimizer``, or those of none."""
        held = {id(p) for one in ([optimizer] if optimizer else self._optimizers()) for p in parameters_of(one)}
        return {name: p for name, p in self._recording.parameters.items() if (id(p) in held) == (optimizer is not None)}

    def _note_rates(self, optimizer: Optimizer, parameters: dict[str, Tensor]) -> None:
        rates = {id(p): group.get("lr") for group in optimizer.param_groups for p in group["params"]}
        for name, parameter in parameters.items():
            if (rate := rates[id(parameter)]) is not None:
                self._recording.note_number(("lr", name), rate)
