"""Runs the scorecard and prints it. The exit status says whether the targets were met."""

import argparse
import contextlib
import io
import logging
import sys
import time
import warnings
from dataclasses import dataclass
from fnmatch import fnmatchcase
from statistics import median

import torch

from benchmarks.scorecard import fresh
from benchmarks.scorecard.faults import FAULTS
from benchmarks.scorecard.healthy import HEALTHY
from benchmarks.scorecard.runs import DEADLINE, Record, record
from benchmarks.scorecard.tasks import Case
from lightning_probe import ProbeWarning

PARTS = {
    "tuning": (*HEALTHY[::2], *FAULTS[::2]),
    "held-out": (*HEALTHY[1::2], *FAULTS[1::2]),
    "fresh": (*fresh.HEALTHY, *fresh.FAULTS),
}
TARGET = 0.95


@dataclass(frozen=True)
class Score:
    """``delay`` counts the samples up to the right finding, if there was one. ``wrong`` counts all other findings."""

    planted: bool
    delay: int | None
    wrong: int

    @property
    def named(self) -> bool:
        return self.delay is not None and self.delay <= DEADLINE


def score(case: Case, run: Record) -> Score:
    """A right finding has the planted kind and layer, and does not come before the fault."""
    for finding in run.findings:
        placed = any(fnmatchcase(finding.name, layer) for layer in case.layers)
        if finding.kind == case.kind and placed and finding.step >= case.onset:
            delay = sum(case.onset <= sample.step <= finding.step for sample in run.samples)
            return Score(True, delay, len(run.findings) - 1)
    return Score(case.kind is not None, None, len(run.findings))


def describe(case: Case, seed: int, run: Record, result: Score) -> str:
    """One line, with the losses that show whether the run learned."""
    passed = result.named == result.planted and not result.wrong
    losses = [sample.totals["loss"] for sample in run.samples if "loss" in sample.totals]
    trend = f"{losses[0]:.3g} -> {losses[-1]:.3g}" if losses else ""
    found = ", ".join(f"{finding.kind} {finding.name!r} at {finding.step}" for finding in run.findings)
    return f"{'ok' if passed else 'WRONG':5} {case.name:34} seed {seed}  loss {trend:20} {found}"


def summarise(part: str, scores: list[Score]) -> bool:
    """Print a part's figures, and say whether they meet the targets."""
    faults, healthy = [each for each in scores if each.planted], [each for each in scores if not each.planted]
    delays = [each.delay for each in faults if each.named and each.delay is not None]
    alarms = sum(each.wrong > 0 for each in healthy)
    print(
        f"{part}: {len(delays)} of {len(faults)} faults named within {DEADLINE} samples "
        f"(median {median(delays or [0]):g}), {sum(each.wrong > 0 for each in faults)} with another finding; "
        f"{alarms} of {len(healthy)} healthy runs with a finding"
    )
    return len(delays) >= TARGET * len(faults) and not alarms


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scorecard", description=__doc__)
    parser.add_argument("--part", choices=PARTS, help="only this part (default: all)")
    parser.add_argument("--seeds", type=int, nargs="+", default=[10, 11, 12])
    parser.add_argument("--only", default="", help="only the cases with this text in their name")
    parser.add_argument("--replay", action="store_true", help="run the checks on cached samples where there are any")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", ProbeWarning)
    logging.disable(logging.WARNING)

    scores: dict[str, list[Score]] = {}
    for part, cases in PARTS.items():
        for case in cases:
            for seed in options.seeds if options.part in (None, part) and options.only in case.name else ():
                with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                    run = record(case, seed, options.replay)
                result = score(case, run)
                scores.setdefault(part, []).append(result)
                print(describe(case, seed, run, result), flush=True)
    if not scores:
        parser.error(f"no case has {options.only!r} in its name")
    met = [summarise(part, results) for part, results in scores.items()]
    print(f"{time.process_time() / 60:.1f} CPU-minutes")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
