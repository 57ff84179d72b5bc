"""Follows which module is running: to give each attention call its layer, and to tell evaluation from training."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lightning_probe.failures import Failures
from lightning_probe.hooks.attention import AttentionTap
from lightning_probe.hooks.select import Watched, unwrapped
from lightning_probe.output.gallery import Gallery


class ModuleFollower:
    """Gathers one sample's attention figures, and hands the arguments of each outermost call to ``on_arguments``.

    ``mixed`` says that evaluation may run while the follower is open, as in a plain loop, which announces none.
    """

    def __init__(
        self,
        watched: Watched,
        attention: bool,
        gallery: Gallery | None,
        on_arguments: Callable[[Any], None],
        mixed: bool,
        failures: Failures,
    ) -> None:
        self._names = {id(module): name for name, module in watched.modules.items()}
        self._scope, self._gallery, self._on_arguments, self._mixed = watched.scope, gallery, on_arguments, mixed
        self._model = watched.modules[""]
        self._trains_in_train_mode = self._model.training
        self._evaluating = False
        self._tap = AttentionTap(self._add, failures) if attention else None
        self._running: list[nn.Module] = []
        self._heads: dict[str, Tensor] = {}

    def open(self) -> None:
        """A sampled batch starts."""
        if self._tap is not None:
            self._tap.open()

    def close(self) -> None:
        """It ends."""
        self._running.clear()
        if self._tap is not None:
            self._tap.close()

    def active(self) -> bool:
        """Whether the calls now running count."""
        left_train_mode = self._trains_in_train_mode and not self._model.training
        return not (self._mixed and (left_train_mode or (self._evaluating and bool(self._running))))

    def entering(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        """``module`` is called."""
        outermost = not self._running
        if outermost and id(unwrapped(module)) not in self._names:
            return
        self._running.append(module)
        if outermost:
            # Deeper down, a frozen backbone or a reentrant checkpoint runs without gradients while training.
            self._evaluating = not torch.is_grad_enabled() and (not module.training or unwrapped(module) is self._model)
            if self.active():
                self._on_arguments(args)
        if self._tap is not None:
            self._tap.entering(module)

    def leaving(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """``module`` returns. Calls inside it that raised never did."""
        if any(module is running for running in reversed(self._running)):
            if self._tap is not None:
                self._tap.leaving(module, args, kwargs)
            while self._running.pop() is not module:
                pass

    def tensors(self) -> dict[Hashable, Tensor]:
        """What must be moved to the host for ``heads``."""
        return dict(self._heads.items())

    def heads(self, arrays: Mapping[Hashable, NDArray[Any]], rank: int) -> dict[tuple[str, int], NDArray[np.float64]]:
        """The figures, as ``Part`` holds them."""
        return {(name, rank): arrays[name].astype(np.float64) for name in self._heads}

    def _add(self, entropy: Tensor, max_logit: Tensor, rows: Tensor | int, picture: Callable[[], Tensor]) -> None:
        name = next((self._names[id(module)] for module in reversed(self._running) if id(module) in self._names), "")
        if name not in self._scope or not self.active():
            return
        heads = torch.stack([entropy, torch.zeros_like(entropy) + rows, max_logit.to(entropy.dtype)])
        if name in self._heads and self._heads[name].shape != heads.shape:  # One module, two kinds of attention.
            name = f"{name}[{len(entropy)} heads]"
        if (before := self._heads.get(name)) is not None:
            heads = torch.cat([before[:2] + heads[:2], torch.maximum(before[2:], heads[2:])])
        elif self._gallery is not None:
            self._gallery.offer_attention(name, picture())
        self._heads[name] = heads
