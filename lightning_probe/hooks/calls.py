"""Turns a module's call into its four signals, in eager code and while compiled code is traced."""

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from lightning_probe.hooks.gradients import Entry, GradientTags

Named = list[tuple[str, Tensor]]
Emit = Callable[[str, str, Tensor], None]
"""Takes a signal, the suffix of the layer's name, and the tensor."""


class Calls:
    """Follows module calls from their start to their return. ``who`` pairs the two."""

    def __init__(self) -> None:
        self.tags = GradientTags()
        self._entries: dict[Hashable, list[list[Entry]]] = {}

    def start(self, who: Hashable, inputs: Named, signals: Collection[str], emit: Emit) -> None:
        """A module is called with ``inputs``."""
        inputs = _distinct(inputs)
        _emit_values("input", inputs, signals, emit)
        if "input_grad" in signals:
            entries = [self.tags.enter(x, partial(emit, "input_grad", suffix)) for suffix, x in _in_graph(inputs)]
            self._entries.setdefault(who, []).append(entries)

    def finish(
        self, who: Hashable, outputs: Named, signals: Collection[str], emit: Emit, exposed: Sequence[Tensor] = ()
    ) -> None:
        """The module returns ``outputs``. While tracing, ``exposed`` are all its inputs and outputs."""
        outputs = _distinct(outputs)
        _emit_values("activation", outputs, signals, emit)
        if calls := self._entries.get(who):
            for entry in calls.pop():
                self.tags.leave(entry, [tensor for _, tensor in outputs])
        if "activation_grad" in signals:
            for suffix, tensor in _in_graph(outputs):
                self.tags.tag_output(tensor, partial(emit, "activation_grad", suffix), exposed)

    def drop_unfinished(self) -> None:
        """Let go of calls that never returned: checkpointing ends its recomputation with an exception."""
        self._entries.clear()

    def clear(self) -> None:
        """Forget every call."""
        self.drop_unfinished()
        self.tags.clear()


def _distinct(tensors: Named) -> Named:
    """A tensor that stands in several places, as in self-attention's arguments, has one gradient and counts once."""
    first: dict[int, tuple[str, Tensor]] = {}
    for named in tensors:
        first.setdefault(id(named[1]), named)
    return list(first.values())


def _emit_values(signal: str, tensors: Named, signals: Collection[str], emit: Emit) -> None:
    if signal in signals:
        for suffix, tensor in tensors:
            emit(signal, suffix, tensor)


def _in_graph(tensors: Named) -> Named:
    # A recomputed call is tagged too: reentrant checkpointing builds its graph only then.
    return [named for named in tensors if named[1].requires_grad] if torch.is_grad_enabled() else []
