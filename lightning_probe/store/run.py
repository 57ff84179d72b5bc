"""A loaded run: the stored tables as pandas DataFrames."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from lightning_probe.store.index import StatsIndex
from lightning_probe.store.sample import Finding, Structure
from lightning_probe.store.snapshot import Snapshot
from lightning_probe.store.tables import parse_finding, parse_structure

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

    from lightning_probe.page.notebook import Page


class Run:
    """What `load` returns: one run or several, as they were at that moment. Each table is read on first use.

    With several runs every table starts with a ``run`` column, and `runs` gives each on its own. `structure`, `names`,
    `matrix`, `series` and `at` are for one run at a time.
    """

    def __init__(self, snapshots: Mapping[str, Snapshot], several: bool = False) -> None:
        self._snapshots = dict(snapshots)
        self._several = several

    def __repr__(self) -> str:
        return f"Run({', '.join(map(repr, self._snapshots))})"

    @cached_property
    def runs(self) -> dict[str, "Run"]:
        """Each run on its own, by name."""
        return {name: Run({name: snapshot}) for name, snapshot in self._snapshots.items()}

    @property
    def problems(self) -> list[str]:
        """The warnings given so far about files that could not be read in full."""
        return [problem for snapshot in self._snapshots.values() for problem in snapshot.problems]

    def changed(self) -> bool:
        """Whether the files have changed since loading, so that `load` would give more. It only lists them."""
        return any(snapshot.place.files() != snapshot.files for snapshot in self._snapshots.values())

    @cached_property
    def stats(self) -> pd.DataFrame:
        """A row for each ``step``, ``stage``, ``signal`` and ``name``, with a column for each statistic.

        ``dtype`` is the tensor's, and ``skipped`` marks a step that the loss scaler skipped.
        """
        return self._frame("stats")

    @cached_property
    def totals(self) -> pd.DataFrame:
        """A row for each sample: ``step``, ``stage``, ``trigger``, ``skipped`` and the whole-model figures it had."""
        return self._frame("totals")

    @cached_property
    def steps(self) -> pd.DataFrame:
        """A row for every training ``step``: ``loss``, ``grad_norm``, ``skipped`` and ``nonfinite``.

        A figure that the step did not have is NaN too, so ``nonfinite`` says whether one really was NaN or infinite.
        """

        def marked(table: pa.Table) -> pa.Table:
            loss, norm = (pc.is_finite(table[column]).fill_null(True) for column in ("loss", "grad_norm"))
            return table.append_column("nonfinite", pc.invert(pc.and_(loss, norm)))

        return self._frame("steps", marked)

    @cached_property
    def attention(self) -> pd.DataFrame:
        """A row for each ``step``, ``stage``, ``name`` and ``head``: ``entropy`` in nats, and ``max_logit``."""
        return self._frame("attention")

    @cached_property
    def findings(self) -> list[Finding]:
        """The findings, earliest first. With several runs, ``details["run"]`` says whose each is."""
        if self._several:
            return [
                replace(finding, details={**finding.details, "run": name})
                for name, run in self.runs.items()
                for finding in run.findings
            ]
        stored = map(parse_finding, self._only("findings").table("findings").to_pylist())
        distinct = {(finding.kind, finding.name, finding.step): finding for finding in stored}
        return sorted(distinct.values(), key=lambda finding: finding.step)

    @cached_property
    def structure(self) -> Structure:
        """The layers, in forward order, and the parameters at the last training sample (else at the last sample)."""
        table = self._only("structure").table("structure")
        training = _where(table, stage="train")
        texts = (training if len(training) else table)["json"]
        return parse_structure(texts[-1].as_py()) if len(texts) else Structure()

    def histograms(self, signal: str | None = None, name: str | None = None, stage: str | None = None) -> pd.DataFrame:
        """A row for each ``step``, ``stage``, ``signal`` and ``name`` that matches. Long runs keep only some steps.

        ``counts`` is an array of the finite values in 30 equal bins from ``low`` to ``high``; ``below`` and ``above``
        count the outliers. ``octaves`` is an array of the non-zero ones by magnitude: of its 40 bins the last is
        ``[2**(exponent-1), 2**exponent)``, each before it is half as high, and the first takes all that is smaller.
        """
        return self._frame("histograms", lambda table: _where(table, name=name, signal=signal, stage=stage))

    def units(self, signal: str | None = None, name: str | None = None, stage: str | None = None) -> pd.DataFrame:
        """Like `histograms`, with arrays ``min`` and ``max``: the least and greatest finite value of each unit."""
        return self._frame("units", lambda table: _where(table, name=name, signal=signal, stage=stage))

    def images(self, kind: str | None = None, name: str | None = None, stage: str | None = None) -> pd.DataFrame:
        """A row for each picture that matches: ``step``, ``stage``, ``kind``, ``name`` and the bytes of a ``png``.

        The kinds are ``"features"``, ``"kernels"``, ``"input"`` and ``"attention"``. All but kernels are made from
        training data.
        """
        return self._frame("images", lambda table: _where(table, name=name, kind=kind, stage=stage))

    @property
    def statistics(self) -> list[str]:
        """The columns of `stats` that are statistics."""
        fields = (field for snapshot in self._snapshots.values() for field in snapshot.table("stats").schema)
        numeric = (field.name for field in fields if field.type in (pa.int64(), pa.float64()))
        return [name for name in dict.fromkeys(numeric) if name != "step"]

    def signals(self, stage: str = "train") -> list[str]:
        """The signals that have rows."""
        return self._index.signals(stage)

    def names(self, signal: str, stage: str = "train") -> list[str]:
        """The names that have rows under a signal, in forward order."""
        return self._index.names(signal, stage)

    def matrix(self, signal: str, statistic: str, stage: str = "train") -> pd.DataFrame:
        """One statistic with a row for each name, in forward order, and a column for each step; NaN where it has none.

        This and `series` are much cheaper than building `stats`.
        """
        if statistic not in self.statistics:
            raise ValueError(f"There is no statistic {statistic!r}. This run has: {', '.join(self.statistics)}.")
        return self._index.matrix(signal, statistic, stage)

    def series(self, signal: str, name: str, stage: str = "train") -> pd.DataFrame:
        """The rows of `stats` for one tensor."""
        return _to_pandas(self._index.rows(signal, name, stage))

    def figures(
        self,
        signal: str | None = None,
        statistic: str | None = None,
        *,
        name: str | None = None,
        step: int | None = None,
        stage: str | None = None,
    ) -> "dict[str, Figure]":
        """The page's Plotly figures: the heat ``"map"``, the ``"profile"`` at a step, and those of one ``name``."""
        from lightning_probe.page.notebook import figures

        self._only("figures")
        return figures(self, signal, statistic, name, step, stage)

    def show(self, images: bool = False) -> "Page":
        """The whole interactive page, as a notebook cell's result. Pictures are saved with it only if ``images``."""
        from lightning_probe.page.notebook import Page

        return Page(self, images)

    def at(self, step: int, stage: str = "train") -> pd.DataFrame:
        """The rows of `stats` for one sample."""
        return _to_pandas(self._index.sample(step, stage))

    @cached_property
    def _index(self) -> StatsIndex:
        return StatsIndex(self._only("this").table("stats"), self.structure)

    def _only(self, what: str) -> Snapshot:
        if len(self._snapshots) > 1:
            names = ", ".join(map(repr, self._snapshots))
            raise ValueError(f"Several runs are loaded, and {what} is for one. Use `.runs[name]` with one of: {names}.")
        return next(iter(self._snapshots.values()))

    def _frame(self, table: str, prepare: Callable[[pa.Table], pa.Table] = lambda table: table) -> pd.DataFrame:
        parts = []
        for name, snapshot in self._snapshots.items():
            part = prepare(snapshot.table(table))
            if self._several:
                part = part.add_column(0, "run", pa.DictionaryArray.from_arrays(np.zeros(len(part), np.int8), [name]))
            parts.append(part)
        return _to_pandas(pa.concat_tables(parts, promote_options="permissive"))


def _where(table: pa.Table, **wanted: str | None) -> pa.Table:
    for column, value in wanted.items():
        if value is not None and len(table):
            table = table.filter(pc.is_in(table[column], pa.array([value])))
    return table


def _to_pandas(table: pa.Table) -> pd.DataFrame:
    # Plain text and not categories, which would bring unused values into groupby, pivot and plot legends.
    for position, field in enumerate(table.schema):
        if pa.types.is_dictionary(field.type):
            table = table.set_column(position, field.name, table[field.name].cast(pa.large_string()))
    return table.to_pandas()
