"""Every hook on a model, each alive for one sampled batch.

The hooks are torch's process-wide ones. Hooks on single modules would turn off the fast path of
``nn.TransformerEncoderLayer``, which changes bits, would be ignored by code that is already compiled, and would go
along with a copy of the model.
"""

import itertools
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lightning_probe.failures import Failures
from lightning_probe.hooks import compiled, passes
from lightning_probe.hooks.calls import Calls
from lightning_probe.hooks.sharing import Listeners
from lightning_probe.hooks.tensors import float_tensors
from lightning_probe.internals.compiler import (
    around_exports,
    never_compiled_alone,
    permit_recompiling,
    room_for_twin_graphs,
)
from lightning_probe.internals.torch import (
    add_forward_hooks,
    add_last_hooks,
    has_forward_hooks,
    in_backward,
    in_transform,
    outdate_hookless_graphs,
    unobserved,
)


class Follower(Protocol):
    """Is told of every eager module call, and says whether the running ones count."""

    def counts(self, gradient: bool) -> bool: ...

    def entering(self, module: nn.Module, args: tuple[Any, ...]) -> None: ...

    def leaving(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None: ...


class Taps:
    """While open, calls ``receive(signal, layer, suffix, tensor, call)`` for the ``signals`` of ``layers``.

    The tensor is the live one: ``receive`` must neither change it nor keep it. Without ``failures`` errors propagate.
    ``call`` rises with each eager call, and a gradient comes with that of its tensor. Gradients are those on their way
    to ``.grad``, or with ``any_pass`` those of ``autograd.grad`` too.
    """

    def __init__(
        self,
        layers: Mapping[str, nn.Module],
        signals: tuple[str, ...],
        receive: Callable[[str, str, str, Tensor, int], None],
        failures: Failures | None = None,
        follower: Follower | None = None,
        any_pass: bool = False,
    ) -> None:
        self.layers, self.signals, self.follower, self.any_pass = layers, signals, follower, any_pass
        self._names = {id(module): name for name, module in layers.items()}
        self._receive, self._failures = receive, failures
        self._calls = Calls()
        self._count = itertools.count()

    def open(self) -> None:
        """Start tapping."""
        if self not in _open:
            _open.append(self)
            _install()

    def close(self) -> None:
        """Stop tapping. Safe to call at any time."""
        if self in _open:
            _open.remove(self)
            _install()
            self._calls.clear()

    def deliver(self, module: nn.Module, signal: str, suffix: str, tensor: Tensor, call: int = 0) -> None:
        """Pass a tensor on, unless it belongs to a recomputation or to an inner ``autograd.grad``."""
        name = self._names.get(id(module))
        gradient = signal.endswith("_grad")
        wanted = (self.any_pass or passes.in_training_pass()) if gradient else not in_backward()
        wanted = wanted and name is not None and signal in self.signals
        if wanted and (self.follower is None or self.follower.counts(gradient)):
            with unobserved():
                self._attempt(self._receive, signal, name, suffix, tensor, call)

    def on_call(self, module: nn.Module, finished: bool, value: Any) -> None:
        """A module starts with the arguments ``value``, or has returned it."""
        if id(module) in self._names and (finished or "input" in self.signals or "input_grad" in self.signals):
            self._attempt(self._follow_call, module, finished, value)

    def follow(self, module: nn.Module, finished: bool, *arguments: Any) -> None:
        """Tell the follower of a call of any module."""
        if self.follower is not None and not in_backward():
            self._attempt(self.follower.leaving if finished else self.follower.entering, module, *arguments)

    def on_pass(self, backward: passes.Pass) -> None:
        """A backward pass starts."""
        if (backward.trains or self.any_pass) and any(signal.endswith("_grad") for signal in self.signals):
            self._attempt(self._calls.tags.hook, backward, partial(partial, self._attempt))
            if not backward.nested:
                backward.cleanup.callback(self._calls.drop_unfinished)

    def _follow_call(self, module: nn.Module, finished: bool, value: Any) -> None:
        step = self._calls.finish if finished else self._calls.start
        with unobserved():
            step(id(module), float_tensors(value), self.signals, partial(self.deliver, module, call=next(self._count)))

    @never_compiled_alone
    def _attempt(self, function: Callable[..., None], *args: Any) -> None:
        try:
            function(*args)
        except Exception as error:
            if self._failures is None:
                raise
            self._failures.report("read a layer's tensor", error)


_open: list[Taps] = []
_late: set[int] = set()
_installed = ExitStack()
_needing_room: Listeners[None] = Listeners(room_for_twin_graphs)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open.clear)  # A loader's worker may start in mid-sample.


@contextmanager
def suspended() -> Iterator[None]:
    """Take every hook away for a while."""
    taps = _open[:]
    _open.clear()
    _install()
    try:
        yield
    finally:
        _open[:] = taps
        _install()


def _install() -> None:
    """Make the hooks and marks match the open taps."""
    _installed.close()
    if not _open:
        return
    wanted: dict[nn.Module, tuple[str, ...]] = {}
    for taps in _open:
        own = tuple(sorted(taps.signals))
        for module in taps.layers.values():
            wanted[module] = tuple(sorted({*wanted[module], *own})) if module in wanted else own
    # Process-wide hooks run first, and a module's own may still change what it gets and what it returns.
    for module in filter(has_forward_hooks, wanted):
        _late.add(id(module))
        _installed.callback(add_last_hooks(module, _late_hook))
    _installed.callback(compiled.mark(((one, signals, id(one) in _late) for one, signals in wanted.items()), _deliver))
    _installed.callback(_late.clear)
    _installed.callback(compiled.traced.clear)
    _installed.callback(add_forward_hooks(_before, _after))
    _installed.callback(outdate_hookless_graphs())
    _installed.callback(permit_recompiling())
    _installed.callback(around_exports(suspended))
    _installed.callback(passes.listen(_on_pass))


def allow_compilation() -> Callable[[], None]:
    """Make room for a sampled twin of each compiled graph, until the returned function is called."""
    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
    return _needing_room.add(None)


def _deliver(module: nn.Module, signal: str, suffix: str, tensor: Tensor) -> None:
    for taps in _open:
        taps.deliver(module, signal, suffix, tensor)


def _on_pass(backward: passes.Pass) -> None:
    # Any pass: AOTAutograd traces the backward with `autograd.grad`, and `deliver` decides when the graph runs.
    compiled.traced.tags.hook(backward, partial)
    for taps in _open:
        taps.on_pass(backward)


def _on_call(module: nn.Module, late: bool, finished: bool, value: Any, *arguments: Any) -> None:
    if torch.compiler.is_dynamo_compiling():
        compiled.trace(module, late, finished, value, arguments)
    elif not in_transform() and not torch.compiler.is_compiling():
        for taps in _open:
            if not late:
                taps.follow(module, finished, *arguments)
            if late == (id(module) in _late):
                taps.on_call(module, finished, value)


@never_compiled_alone
def _before(module: nn.Module, args: Any) -> None:
    _on_call(module, False, False, args, args)


@never_compiled_alone
def _after(module: nn.Module, args: Any, *rest: Any) -> None:
    # A call on another thread gets no `kwargs` if it ends while the hook is being added or removed.
    _on_call(module, False, True, rest[-1], args, rest[0] if len(rest) == 2 else {})


class _LateHook:
    """Sits in a module's own table, so it must become nothing in a copy. The module's mark then drops the entry."""

    @never_compiled_alone
    def __call__(self, module: nn.Module, args: Any, *rest: Any) -> None:
        _on_call(module, True, len(rest) > 0, rest[-1] if rest else args, args)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


_late_hook = _LateHook()
