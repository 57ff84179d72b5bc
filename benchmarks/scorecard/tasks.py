"""The LightningModules that train the cases, and their optimizers and schedules."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from lightning import LightningModule
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from benchmarks.scorecard.data import Data
from benchmarks.scorecard.models import mlp

Optimize = Callable[[Any], Optimizer]
Schedule = Callable[[int, int], float]
"""The learning rate's factor at a step, out of so many steps."""


@dataclass(frozen=True)
class Case:
    """A run. Seed ``i`` is sampled at ``intervals[i]``, in rotation.

    A fault of that ``kind`` is planted at step ``onset`` in one of the ``layers`` (globs; ``""`` is the whole run).
    A healthy case has no ``kind`` and runs for ``steps``.
    """

    name: str
    build: Callable[[], LightningModule]
    kind: str | None = None
    layers: Sequence[str] = ("",)
    onset: int = 0
    steps: int = 300
    intervals: Sequence[int] = (10, 1, 50)
    trainer: Callable[[], Mapping[str, Any]] = dict
    probe: Mapping[str, Any] = field(default_factory=dict)


def adam(lr: float, decay: float = 0.0) -> Optimize:
    return partial(AdamW, lr=lr, weight_decay=decay)


def sgd(lr: float, momentum: float = 0.9, decay: float = 0.0) -> Optimize:
    return partial(SGD, lr=lr, momentum=momentum, weight_decay=decay)


def cosine(warm_up: int) -> Schedule:
    """From zero, up, and down to zero again."""
    return lambda step, steps: min(step / warm_up, (1 + math.cos(math.pi * step / steps)) / 2)


def cross_entropy(logits: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten())


def squared_error(outputs: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
    return F.mse_loss(outputs, targets)


def reconstruction(outputs: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
    return F.mse_loss(outputs, inputs.flatten(1))


class Task(LightningModule):
    """Trains ``net`` on random batches. ``meddle`` is called before each step, to plant a fault in mid-run."""

    def __init__(
        self,
        net: nn.Module,
        data: Data,
        optimize: Optimize | None = None,
        schedule: Schedule | None = None,
        *,
        loss: Callable[[Tensor, Tensor, Tensor], Tensor] = cross_entropy,
        batch: int = 32,
        held: str = "",
        meddle: Callable[["Task", int], object] | None = None,
        shard: bool = True,
    ) -> None:
        super().__init__()
        self.net, self.data, self.optimize, self.schedule = net, data, optimize or adam(1e-3), schedule
        self.loss, self.batch, self.held, self.meddle, self.shard = loss, batch, held, meddle, shard

    def train_dataloader(self) -> Iterator[Data]:
        generator = torch.Generator().manual_seed(torch.initial_seed() + 1000 * self.global_rank * self.shard)
        while True:
            chosen = torch.randint(len(self.data[0]), (self.batch,), generator=generator)
            yield self.data[0][chosen], self.data[1][chosen]

    def on_train_batch_start(self, batch: Data, batch_idx: int) -> None:
        if self.meddle:
            with torch.no_grad():
                self.meddle(self, batch_idx)

    def training_step(self, batch: Data) -> Tensor | None:
        return self.loss(self.net(batch[0]), *batch)

    def configure_optimizers(self) -> Any:
        optimizer = self.optimize([each for name, each in self.net.named_parameters() if name.startswith(self.held)])
        if (schedule := self.schedule) is None:
            return optimizer
        scheduler = LambdaLR(optimizer, lambda step: schedule(step, self.trainer.max_steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Gan(Task):
    """A generator that ends in tanh, and a critic. ``fakes`` is applied to what the generator is trained on."""

    def __init__(self, data: Data, lr: float = 5e-4, fakes: Callable[[Tensor], Tensor] = lambda x: x) -> None:
        pixels = data[0][0].numel()
        generator = mlp(16, 64, 64, pixels).append(nn.Tanh())
        critic = mlp(pixels, 64, 32, 1, act=partial(nn.LeakyReLU, 0.2))
        super().__init__(nn.ModuleDict({"generator": generator, "critic": critic}), data)
        self.lr, self.fakes = lr, fakes
        self.automatic_optimization = False

    def training_step(self, batch: Data) -> None:
        generator, critic = self.net.children()
        optimizers: Any = self.optimizers()
        fake = generator(torch.randn(self.batch, 16))
        losses = (
            lambda: F.softplus(-critic(self.fakes(fake))).mean(),
            lambda: (F.softplus(critic(fake.detach())) + F.softplus(-critic(batch[0] * 2 - 1))).mean(),
        )
        for optimizer, loss in zip(optimizers, losses, strict=True):
            optimizer.zero_grad()
            self.manual_backward(loss())
            optimizer.step()

    def configure_optimizers(self) -> Any:
        return [torch.optim.Adam(part.parameters(), self.lr, betas=(0.5, 0.999)) for part in self.net.children()]


def at(step: int, action: Callable[[Any], object]) -> Callable[[Task, int], object]:
    """Call ``action`` on the task before that step."""
    return lambda task, now: now == step and action(task)


def two_ranks() -> dict[str, Any]:
    return {"strategy": "ddp_fork", "devices": 2}


def float16(scaled: bool) -> Callable[[], dict[str, Any]]:
    """Trainer options for float16 autocast on the CPU, with or without a loss scaler."""
    from lightning.pytorch.plugins import MixedPrecision

    return lambda: {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", enabled=scaled))}
