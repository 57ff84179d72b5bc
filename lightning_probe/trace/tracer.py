"""Explaining the first NaN."""

import math
from collections.abc import Callable
from typing import Any

from torch import nn

from lightning_probe.failures import Failures
from lightning_probe.store.sample import Finding, Pulse
from lightning_probe.summary.ranks import Ranks
from lightning_probe.trace.evidence import NAMED, Evidence
from lightning_probe.trace.watch import Reading
from lightning_probe.trace.wording import describe


class Tracer:
    """Says what is known about a step's non-finite values."""

    def __init__(self, model: nn.Module, names: Callable[[str], str], ranks: Ranks, failures: Failures) -> None:
        self._model, self._names, self._ranks = model, names, ranks

    def note_batch(self, batch: Any, rerun: Callable[[], Any] | None) -> None:
        """A batch starts."""

    def end_step(self) -> None:
        """The step is over."""

    def explain(self, step: int, reading: Reading | None = None) -> Finding | None:
        """All ranks must call this together. The finding comes back on rank 0."""
        reading = reading or Reading(Pulse(step, None, None))
        affected = {id(parameter) for parameter in reading.local_parameters}
        names = [self._names(name) for name, p in self._model.named_parameters() if id(p) in affected][::-1]
        bad_loss = not math.isfinite(reading.local_loss or 0)
        own = Evidence(
            self._ranks.rank,
            gap="the batch was not run again",
            loss_ranks=(self._ranks.rank,) * bad_loss,
            loss_rank_count=int(bad_loss),
            parameters=tuple(names[:NAMED]),
            parameter_count=len(names),
        )
        evidence = self._ranks.reduce(own, Evidence.merged)
        return None if evidence is None else describe(evidence, reading, step, self._ranks.size)
