"""Taps inside compiled code: an opaque operator that hands a tensor back to Python when the graph runs."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_probe.hooks.calls import Calls
from lightning_probe.hooks.tensors import float_tensors
from lightning_probe.internals.compiler import traced_graph_allows_effects
from lightning_probe.internals.torch import in_transform, removals_in_copy

MARK = "_lightning_probe_mark"

Deliver = Callable[[nn.Module, str, str, Tensor], None]

traced = Calls()
_receivers: dict[int, tuple[Deliver, nn.Module]] = {}


class Mark:
    """Set on a layer for the length of a sampled batch, to tell compiled code what to tap.

    The layer is identified by a tensor. That is an input of the graph, so identical blocks share one graph, where a
    name or number would be a constant in it.
    """

    def __init__(self, module: nn.Module, signals: tuple[str, ...], late: bool, token: Tensor) -> None:
        self.signals, self.late, self.token = signals, late, token
        self.kind = type(module)  # Tells the layer from a wrapper that passes its attributes on.
        self._removals = removals_in_copy(module) if late else ()

    def __reduce__(self) -> tuple[Any, ...]:
        # A model that is copied or saved in mid-batch holds nothing of ours: this becomes None.
        return operator.getitem, ([None, *self._removals], 0)


def mark(layers: Iterable[tuple[nn.Module, tuple[str, ...], bool]], deliver: Deliver) -> Callable[[], None]:
    """Have compiled calls of each module deliver its signals, until the returned function is called.

    The flag of a late module has it tapped after its own hooks.
    """
    for module, signals, late in layers:
        token = torch.empty(1, dtype=torch.uint8, device="cpu")
        _receivers[token.data_ptr()] = deliver, module
        vars(module)[MARK] = Mark(module, signals, late, token)
    return _unmark


def _unmark() -> None:
    while _receivers:
        vars(_receivers.popitem()[1][1]).pop(MARK, None)


def trace(module: nn.Module, late: bool, finished: bool, value: Any, arguments: Any) -> None:
    """Put the taps for the start or the end of a call into the graph that is being compiled."""
    found = getattr(module, MARK, None)
    if found is None or found.late != late or found.kind is not type(module) or not traced_graph_allows_effects():
        return
    if not finished and "input" not in found.signals and "input_grad" not in found.signals:
        return
    named = _plain_tensors(value)
    suffixes = tuple([suffix for suffix, _ in named])
    inputs = _plain_tensors(arguments) if finished else []
    _tap_call(found.token, finished, found.signals, suffixes, *[tensor for _, tensor in named + inputs])


def _plain_tensors(value: Any) -> list[tuple[str, Tensor]]:
    # The operator has no rule for subclasses such as DTensor.
    return [(suffix, tensor) for suffix, tensor in float_tensors(value) if type(tensor) in (Tensor, nn.Parameter)]


@torch.compiler.allow_in_graph
def _tap_call(
    token: Tensor, finished: bool, signals: tuple[str, ...], suffixes: tuple[str, ...], *tensors: Tensor
) -> None:
    """Dynamo does not look inside. AOTAutograd runs it with real autograd, so tags work as they do in eager code.

    After the tensors that ``suffixes`` name come the inputs of a finished call.
    """

    def emit(signal: str, suffix: str, tensor: Tensor) -> None:
        torch.ops.lightning_probe.tap(tensor.detach(), token, signal, suffix)

    if in_transform():
        return
    named = list(zip(suffixes, tensors, strict=False))
    if finished:
        traced.finish(id(token), named, signals, emit, tensors)
    else:
        traced.start(id(token), named, signals, emit)


def _tap(tensor: Tensor, token: Tensor, signal: str, suffix: str) -> None:
    if found := _receivers.get(token.data_ptr()):
        deliver, module = found
        deliver(module, signal, suffix, tensor)


_library = torch.library.Library("lightning_probe", "DEF")
_library.define("tap(Tensor tensor, Tensor token, str signal, str suffix) -> ()", tags=[torch.Tag.cudagraph_unsafe])
_library.impl("tap", _tap, "CompositeExplicitAutograd")
torch.library.register_fake("lightning_probe::tap", lambda *_: None, lib=_library)
torch.fx.node.has_side_effect(torch.ops.lightning_probe.tap.default)  # Or it is dropped, for returning nothing.
