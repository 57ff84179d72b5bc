"""Private attributes of torch's tensors, modules, autograd and dispatcher."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.nn.modules import module as module_globals
from torch.utils._python_dispatch import _disable_current_modes

from lightning_probe.internals.compiler import never_compiled_alone


class unobserved:
    """Run operators outside the user's modes and autocast.

    Selective checkpointing replays the operators that its mode saw, so one of ours among them would corrupt gradients.
    This is a class because a generator would cost more than many a hook's own work.
    """

    def __enter__(self) -> None:
        self._guards: list[Any] = [torch._C.DisableTorchFunction(), torch._C._DisableAutocast()]
        if torch._C._len_torch_dispatch_stack():
            self._guards.append(_disable_current_modes())
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *_: object) -> None:
        while self._guards:
            self._guards.pop().__exit__(None, None, None)


def in_backward() -> bool:
    """Whether this thread is running a backward pass, where a module call is checkpointing's recomputation."""
    return torch._C._current_graph_task_id() != -1


def in_function_forward() -> bool:
    """Whether gradients are off only because an ``autograd.Function`` runs: a reentrant checkpoint, or a graph."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def in_transform() -> bool:
    """Whether ``vmap``, ``jacrev`` or the like is running, or ``torch.jit.trace``."""
    return torch._C._functorch.peek_interpreter_stack() is not None or torch._C._get_tracing_state() is not None


def is_wrapper(tensor: Tensor) -> bool:
    """Whether ``tensor`` is of a subclass that runs its own operators, and may have no memory of its own."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_traceable_wrapper(tensor: Tensor) -> bool:
    """Whether ``tensor`` is made of other tensors, as a DTensor is, so that its strides say nothing about memory."""
    return hasattr(type(tensor), "__tensor_flatten__")


def plain(tensor: Tensor) -> Tensor:
    """``tensor`` detached, as a ``Tensor`` of no subclass."""
    if type(tensor) is Tensor or type(tensor) is nn.Parameter:
        return tensor.detach()
    if isinstance(tensor, AsyncCollectiveTensor):
        return plain(tensor.trigger_wait())
    if is_wrapper(tensor):
        raise TypeError(f"the tensor subclass {type(tensor).__name__} keeps its values to itself")
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach().as_subclass(Tensor)


def view_base(tensor: Tensor) -> Tensor | None:
    """The tensor that owns the memory of a view."""
    return tensor._base


def next_sequence_nr() -> int:
    """The number that this thread's next autograd node will get."""
    return torch.autograd._get_sequence_nr()


def sequence_nr(node: Node) -> int:
    """The place of ``node`` in the order of the forward pass."""
    return node._sequence_nr()


def wrap_autograd_engine(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Callable[[], None]:
    """Wrap the call that starts every backward pass, until the returned function is called.

    It takes the roots and their gradients first, and ``accumulate_grad``, which is false for ``autograd.grad``.
    """
    original = torch.autograd._engine_run_backward
    torch.autograd._engine_run_backward = wrap(original)
    return lambda: setattr(torch.autograd, "_engine_run_backward", original)


# Compiled code guards on the keys of these dicts, so the fresh key of each public registration would recompile it.
_HOOK_KEY = -0x70726F6265


def add_forward_hooks(before: Callable[..., None], after: Callable[..., None]) -> Callable[[], None]:
    """Hook every module, ahead of its own hooks, until the returned function is called.

    The hooks are called as ``before(module, args)`` and ``after(module, args, kwargs, output)``.
    """
    g = module_globals
    tables = g._global_forward_pre_hooks, g._global_forward_hooks, g._global_forward_hooks_with_kwargs
    return _enter(tables, (before, after, True))


def add_last_hooks(module: nn.Module, hook: Callable[..., None]) -> Callable[[], None]:
    """Likewise hook one module, behind its own hooks, with one function for both calls."""
    return _enter((module._forward_pre_hooks, module._forward_hooks), (hook, hook))


def _enter(tables: tuple[Any, ...], entries: tuple[Any, ...]) -> Callable[[], None]:
    undo = ExitStack()
    for table, entry in zip(tables, entries, strict=True):
        table[_HOOK_KEY] = entry
        undo.callback(table.pop, _HOOK_KEY, None)
    return undo.close


class _Removal:
    def __init__(self, table: dict[int, Any]) -> None:
        self._table = table

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict.pop, (self._table, _HOOK_KEY, None)


def removals_in_copy(module: nn.Module) -> list[Any]:
    """Objects that, when pickled or copied along with ``module``, take the last hooks out of the copy."""
    return [_Removal(module._forward_pre_hooks), _Removal(module._forward_hooks)]


_PRE_HOOKS = module_globals._global_forward_pre_hooks


class _MirrorTable(OrderedDict[int, Any]):
    """Stands in for torch's table, and passes on what others register meanwhile and later remove."""

    def __setitem__(self, key: int, hook: Any) -> None:
        super().__setitem__(key, hook)
        _PRE_HOOKS[key] = hook

    def __delitem__(self, key: int) -> None:
        super().__delitem__(key)
        _PRE_HOOKS.pop(key, None)


_mirror = _MirrorTable()


def outdate_hookless_graphs() -> Callable[[], None]:
    """Make graphs that were compiled without process-wide hooks fail their guards, until the result is called.

    They guard on the type of torch's hook tables but not on their contents, so one table is given another type.
    """
    if list(_PRE_HOOKS) != [_HOOK_KEY]:  # Graphs compiled with someone else's hook do guard on the contents.
        return lambda: None
    _mirror.clear()
    _mirror[_HOOK_KEY] = _PRE_HOOKS[_HOOK_KEY]
    module_globals._global_forward_pre_hooks = _mirror

    def restore() -> None:
        module_globals._global_forward_pre_hooks = _PRE_HOOKS
        _mirror.pop(_HOOK_KEY)

    return restore


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether something may edit the module's arguments or its output."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def foreach_norm(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """The 2-norm of each tensor, summed in ``dtype``: one call, and on CUDA a few kernels in all."""
    return list(torch._foreach_norm(tensors, 2, dtype=dtype))


def is_loss(kind: type) -> bool:
    """Whether the class is one of torch's losses, which share no public base."""
    return issubclass(kind, nn.modules.loss._Loss)


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """The modules directly inside ``module``, several times faster than ``named_children``."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def own_parameters(module: nn.Module) -> list[tuple[str, nn.Parameter]]:
    """The parameters of ``module`` itself, ten times faster than ``named_parameters(recurse=False)``."""
    return [(name, parameter) for name, parameter in module._parameters.items() if parameter is not None]


def running_node() -> Node | None:
    """The autograd node whose backward this thread is running."""
    return torch._C._current_autograd_node()


def edit_count(tensor: Tensor) -> int:
    """A number that rises with each in-place edit of ``tensor`` or of a view of it."""
    return 0 if tensor.is_inference() else tensor._version


def buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    """The dict that holds the module's own buffers."""
    return module._buffers


def operator_arguments(operator: Any, args: Any, kwargs: Any) -> Iterator[tuple[str, Any, bool, bool]]:
    """For each argument of a dispatched call: its name, its value, whether it is written, and whether only written."""
    for position, argument in enumerate(operator._schema.arguments):
        value = args[position] if position < len(args) else kwargs.get(argument.name)
        yield argument.name, value, bool(argument.alias_info and argument.alias_info.is_write), argument.is_out


class OperatorMode(torch.utils._python_dispatch.TorchDispatchMode):
    """While entered, hands every operator, in backward too, to ``run(operator, args, kwargs)``."""

    supports_higher_order_operators = True

    def __init__(self, run: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self._run = run

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs or {})
        return self._run(func, args, kwargs or {})


def listen_to_operator(name: str, listener: Callable[..., None]) -> Callable[[], None]:
    """Call ``listener`` with the arguments of each call of a composite ``aten`` operator, until the result is called.

    A ``TorchFunctionMode`` would see the same calls, but it also turns off the fast paths of ``torch.nn``, slows every
    other operator, and makes compiled functions recompile. Only one listener can be on an operator at a time.
    """
    operator = getattr(torch.ops.aten, name).default

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = original(keys, *args, **kwargs)
            listener(*args, **kwargs)
            return result

        return never_compiled_alone(kernel)

    def below(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return operator.redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), *args, **kwargs)

    library = torch.library.Library("aten", "IMPL")
    # The operator is taken apart at its autograd key. Only inference mode skips that, and then reaches BackendSelect.
    for key in ("AutogradCPU", "AutogradCUDA", "AutogradMPS", "AutogradXPU"):
        library.impl(operator, wrap(torch.library.get_kernel(operator, key).call_boxed), key, with_keyset=True)
    library.impl(operator, wrap(below), "BackendSelect", with_keyset=True)
    # The compiler's dispatcher remembers which key has a kernel. Left to remember ours after it has gone, it would
    # compile the operator with no gradient.
    operator._dispatch_cache.clear()

    def stop() -> None:
        library._destroy()
        operator._dispatch_cache.clear()

    return stop
