"""Runs one real ``Trainer`` for each rival, a step of each in turn, so that all meet the same machine."""

import contextlib
import io
import logging
import multiprocessing
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import lightning.pytorch as pl
import numpy as np
import torch
from greenlet import getcurrent, greenlet
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from numpy.typing import NDArray
from torch.utils.data import DataLoader

from benchmarks.timing.rivals import RIVALS
from benchmarks.timing.workloads import Built, Task, Workload
from lightning_probe.failures import ProbeWarning

T = TypeVar("T")

_SETTLE = 0.02  # Seconds between turns, for any work that a rival has left to another process.


@dataclass
class Laps:
    """Seconds for each step and for the end of the fit, and the bytes on disk. Step 0 includes the fit's start."""

    steps: list[float] = field(default_factory=list)
    end: float = 0
    written: int = 0

    def over(self, base: "Laps") -> NDArray[np.float64]:
        """The seconds by which each step exceeded the same step of ``base``."""
        return np.subtract(self.steps, base.steps[: len(self.steps)])


class _Turn(pl.Callback):
    """Ends a turn once the step's data is on disk and every rank and device is idle."""

    def on_train_batch_end(self, trainer: Any, task: Any, *_: Any) -> None:
        trainer.logger.experiment.flush()
        if task.device.type == "cuda":
            torch.cuda.synchronize()
        trainer.strategy.barrier()
        if (race := getcurrent().parent) is not None:
            race.switch()


def fit(workload: Workload, built: Built, rival: str, steps: int, folder: str) -> Callable[[], None]:
    """A fit of ``steps`` steps under a rival, ready to call."""
    network, inputs, targets = built
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", ProbeWarning)  # A probe that skipped its work would look fast.
    trainer = pl.Trainer(
        accelerator=inputs.device.type,
        devices=workload.ranks,
        strategy="ddp" if workload.ranks > 1 else "auto",
        precision=workload.precision,
        max_epochs=1,
        default_root_dir=folder,
        logger=TensorBoardLogger(folder),
        callbacks=[RIVALS[rival].callback(), _Turn()],
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
    )
    batches: Any = [(inputs, targets)] * steps
    task = Task(network, workload.compiled)

    def run() -> None:
        trainer.fit(task, DataLoader(batches, batch_size=None))

    return run


def race(workload: Workload, steps: Mapping[str, int], device: str) -> dict[str, Laps]:
    """Each rival's laps, over its own number of steps."""
    if workload.ranks == 1:
        return _race(workload, steps, device)
    port = LightningEnvironment().main_port
    threads = max(1, torch.get_num_threads() // workload.ranks)
    with ProcessPoolExecutor(workload.ranks, multiprocessing.get_context("spawn")) as pool:
        ranks = [pool.submit(_on_rank, rank, port, threads, workload, steps, device) for rank in range(workload.ranks)]
        return ranks[0].result()


def in_new_process(function: Callable[..., T], *arguments: Any, **environment: str) -> T:
    """Call ``function`` in a fresh interpreter."""
    before = os.environ.copy()
    os.environ.update(environment)
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(function, *arguments).result()
    finally:
        os.environ.clear()
        os.environ.update(before)


def quietly() -> contextlib.AbstractContextManager[Any]:
    """Hide what the monitors say about these untrained models."""
    return contextlib.redirect_stderr(io.StringIO())


def _on_rank(
    rank: int, port: int, threads: int, workload: Workload, steps: Mapping[str, int], device: str
) -> dict[str, Laps]:
    os.environ.update(
        LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), OMP_NUM_THREADS=str(threads)
    )
    torch.set_num_threads(threads)
    return _race(workload, steps, f"cuda:{rank}" if device == "cuda" else device, rank)


def _race(workload: Workload, steps: Mapping[str, int], device: str, rank: int = 0) -> dict[str, Laps]:
    network, inputs, targets = workload.prepare(device)
    built = network, inputs.roll(rank, -1), targets
    laps = {rival: Laps() for rival in steps}
    order = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as root, quietly():
        fits = {rival: greenlet(fit(workload, built, rival, steps[rival], f"{root}/{rival}")) for rival in steps}
        for step in range(max(steps.values())):
            for rival in order.permutation([rival for rival in steps if step < steps[rival]]):
                laps[rival].steps.append(_turn(fits[rival]))
        for rival, lap in laps.items():
            lap.end = _turn(fits[rival])
            lap.written = sum(path.stat().st_size for path in Path(root, rival).rglob("*") if path.is_file())
    return laps


def _turn(running: greenlet) -> float:
    time.sleep(_SETTLE)
    start = time.perf_counter()
    running.switch()
    return time.perf_counter() - start
