"""What the interfaces for scripts cost on a small and a large model, each beside its base in the same run.

python -m benchmarks.scripts
"""

import contextlib
import io
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torchmetrics import MaxMetric

from benchmarks.speed import table
from lightning_probe import Probe, capture, layer_table

ROUNDS = 11
Timer = Callable[[], float]


def timed(action: Callable[[], Any]) -> Timer:
    def timer() -> float:
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    return timer


def comparisons(model: nn.Module, batch: Tensor) -> Iterator[tuple[str, str, Timer, Timer]]:
    """What is timed, its base, and a timer for each."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    leaves = [module for module in model.modules() if not list(module.children())]

    @torch.no_grad()
    def forward() -> None:
        model(batch)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    def captured() -> None:
        with capture(model, lambda name, module: not list(module.children())):
            forward()

    def hooked() -> None:
        kept: list[Tensor] = []
        with contextlib.ExitStack() as handles:
            for leaf in leaves:
                handles.enter_context(leaf.register_forward_hook(lambda _, __, output: kept.append(output.clone())))
            forward()

    def probed(action: Callable[[Probe], None], every: int = 1, **options: Any) -> Timer:
        def timer() -> float:
            with (
                tempfile.TemporaryDirectory() as directory,
                contextlib.redirect_stderr(io.StringIO()),
                Probe(model, optimizer, directory, every_n_steps=every, images=False, **options) as probe,
            ):
                step()
                return timed(lambda: action(probe))()

        return timer

    def evaluate(probe: Probe) -> None:
        with probe.evaluating():
            for _ in range(5):
                forward()

    def train(probe: Probe) -> None:
        step()

    yield "`capture` of every layer", "hand-written hooks that clone", timed(captured), timed(hooked)
    yield (
        "`layer_table` with an example",
        "a forward pass",
        timed(lambda: layer_table(model, example=batch)),
        timed(forward),
    )
    yield "`Probe`, between samples", "the step", probed(train, every=50), timed(step)
    yield "`Probe`, a sampled step", "the step", probed(train), timed(step)
    yield (
        "... with a function",
        "a sampled step",
        probed(train, statistics={"l1": lambda x: x.abs().mean()}),
        probed(train),
    )
    yield "... with a `Metric`", "a sampled step", probed(train, statistics={"top": MaxMetric()}), probed(train)
    yield (
        "A validation sample of 5 batches",
        "those batches",
        probed(evaluate, 50),
        timed(lambda: [forward() for _ in range(5)]),
    )


def main() -> None:
    small = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(256, 256), nn.ReLU())))
    models = {
        "MLP, 4 x 256, batch 256": (small, torch.randn(256, 256)),
        "ResNet-50, 8x3x128x128": (torchvision.models.resnet50(), torch.randn(8, 3, 128, 128)),
    }
    cells: dict[tuple[str, str], list[str]] = {}
    for model, batch in models.values():
        for what, base, ours, theirs in comparisons(model, batch):
            pairs = [(ours(), theirs()) for _ in range(ROUNDS + 1)][1:]
            ratio, seconds = statistics.median(a / b for a, b in pairs), statistics.median(a for a, _ in pairs)
            cells.setdefault((what, base), []).append(f"{ratio:.2f} x ({seconds * 1000:.1f} ms)")
    table("Scripts", ["", "Relative to", *models], [[*key, *values] for key, values in cells.items()])


if __name__ == "__main__":
    main()
