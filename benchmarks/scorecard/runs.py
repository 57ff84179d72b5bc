"""Trains a case once, keeps its samples, and replays the checks on them."""

import pickle
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lightning import Trainer, seed_everything

from benchmarks.scorecard.tasks import Case
from lightning_probe import ActivationProbe, Finding, Sample, load
from lightning_probe.diagnosis import Diagnosis
from lightning_probe.failures import Failures

CACHE = Path(__file__).parent / "cache"
DEADLINE = 10
"""The samples, from a fault's onset, within which it must be named."""


@dataclass(frozen=True)
class Record:
    """The samples of one run, and its findings."""

    samples: list[Sample]
    findings: list[Finding]

    def replayed(self, watched: bool) -> "Record":
        """The same run under today's checks. What the watch on every step found is taken as it was."""
        diagnosis = Diagnosis((), Failures())
        traced = [finding for finding in self.findings if watched and finding.kind == "nonfinite"]
        for sample in self.samples:
            while traced and traced[0].step <= sample.step:
                diagnosis.admit(traced.pop(0))
            diagnosis.examine(sample)
        return replace(self, findings=diagnosis.findings + traced)


def record(case: Case, seed: int, replay: bool) -> Record:
    """Train the case, or with ``replay`` use its samples from an earlier training if there was one."""
    path = CACHE / f"{re.sub(r'[^A-Za-z0-9]+', '-', case.name)}-{seed}.pickle"
    if replay and path.exists():
        return pickle.loads(path.read_bytes()).replayed(case.probe.get("watch", True))
    with tempfile.TemporaryDirectory() as directory:
        result = _train(case, seed, Path(directory))
    CACHE.mkdir(exist_ok=True)
    path.write_bytes(pickle.dumps(result))
    return result


def _train(case: Case, seed: int, directory: Path) -> Record:
    def keep(samples: Sequence[Sample]) -> Iterator[Finding]:
        # Through files, because rank 0 may be another process.
        (directory / f"{samples[-1].step:09}.sample").write_bytes(pickle.dumps(samples[-1]))
        yield from ()

    seed_everything(seed, verbose=False)
    interval = case.intervals[seed % len(case.intervals)]
    steps = case.onset + (DEADLINE + 2) * interval if case.kind else case.steps
    task = case.build()
    Trainer(
        accelerator="cpu",
        max_steps=steps if task.automatic_optimization else 2 * steps,
        callbacks=[
            ActivationProbe(every_n_steps=interval, images=False, rules=[keep], log_dir=directory, **case.probe)
        ],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **case.trainer(),
    ).fit(task)
    samples = [pickle.loads(file.read_bytes()) for file in sorted(directory.glob("*.sample"))]
    return Record(samples, list(load(directory).findings))
