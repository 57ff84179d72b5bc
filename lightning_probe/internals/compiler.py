"""Private attributes of ``torch.compile``."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
import torch._dynamo
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

F = TypeVar("F", bound=Callable[..., Any])


def never_compiled_alone(function: F, *, nor_its_calls: bool = True) -> F:
    """Keep ``torch.compile`` from making a graph of ``function``, which it may still inline into the caller's graph."""
    calls = _FrameAction.SKIP if nor_its_calls else _FrameAction.DEFAULT
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, calls))
    return function


def room_for_twin_graphs() -> Callable[[], None]:
    """Allow each compiled function twice as many graphs, until the returned function is called."""
    config, undo = torch._dynamo.config, ExitStack()
    wanted = {name: 2 * getattr(config, name) for name in ("recompile_limit", "accumulated_recompile_limit")}
    for name, value in (wanted | {"error_on_recompile": False}).items():
        undo.callback(_restore, config, name, value, getattr(config, name))
        setattr(config, name, value)
    return undo.close


def permit_recompiling() -> Callable[[], None]:
    """Lift ``set_stance("fail_on_recompile")``, and have guards checked, until the returned function is called."""
    frames = torch._dynamo.eval_frame
    stance = frames._stance
    if stance.stance != "fail_on_recompile" and not stance.skip_guard_eval_unsafe:
        return lambda: None
    frames._stance = frames.DynamoStance()
    return partial(_restore, frames, "_stance", frames._stance, stance)


def around_exports(context: Callable[[], AbstractContextManager[None]]) -> Callable[[], None]:
    """Run each ``torch.export`` inside ``context``, until the returned function is called.

    A strict export fails if there is any process-wide module hook. Users import ``export`` by name, so what is wrapped
    is a context that it enters at once.
    """
    programs: Any = torch.export.exported_program
    original = programs.unset_fake_temporarily

    @contextmanager
    def both() -> Iterator[Any]:
        with context(), original() as mode:
            yield mode

    programs.unset_fake_temporarily = both
    return lambda: setattr(programs, "unset_fake_temporarily", original)


def _restore(holder: Any, name: str, ours: Any, before: Any) -> None:
    if getattr(holder, name) == ours:  # Or the user has set it since.
        setattr(holder, name, before)


@torch.compiler.assume_constant_result
def traced_graph_allows_effects() -> bool:
    """While compiling: whether this is outside the bodies of ``torch.cond`` and its kind, which must be pure."""
    tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output.current_tracer
    while tracer.parent is not None:
        if "checkpoint" not in str(tracer.source_target):
            return False
        tracer = tracer.parent
    return not torch.compiler.is_exporting()
