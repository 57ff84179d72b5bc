"""Private attributes of torch's optimizers, loss scaler and clipping."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn


def listen_to_clipping(listener: Callable[[], None]) -> Callable[[], None]:
    """Call ``listener`` before ``clip_grad_norm_`` scales anything, until the returned function is called."""
    clipping = nn.utils.clip_grad
    original = clipping._clip_grads_with_norm_

    @torch.compiler.disable
    def clip(*args: Any, **kwargs: Any) -> None:
        listener()
        original(*args, **kwargs)

    clipping._clip_grads_with_norm_ = clip
    return lambda: setattr(clipping, "_clip_grads_with_norm_", original)


_STEP_FILE = torch.optim.Optimizer.profile_hook_step.__code__.co_filename


def runs_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """False for a wrapper, such as Lookahead, that never called ``Optimizer.__init__``."""
    return "_optimizer_step_pre_hooks" in vars(optimizer) and getattr(optimizer.step, "hooked", False)


def steps_under_way(optimizer: torch.optim.Optimizer) -> int:
    """How many calls of ``optimizer.step`` are running: two, when a subclass calls its base's.

    Both calls run the hooks, and one that raises skips its later hooks, so only the stack can tell.
    """
    count = 0
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "wrapper" and frame.f_code.co_filename == _STEP_FILE:
            count += frame.f_locals.get("self") is optimizer
        frame = frame.f_back
    return count


def loss_scale(scaler: Any) -> Tensor | None:
    """The scaler's current scale, left on its device because ``get_scale()`` waits for it."""
    return scaler._scale if scaler is not None and scaler.is_enabled() else None


def is_unscaled(scaler: Any, optimizer: torch.optim.Optimizer) -> bool:
    """Whether the scaler has already divided this optimizer's gradients."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"].name != "READY"
