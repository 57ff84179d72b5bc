"""Quick cuts through the statistics of one run, which can have millions of rows."""

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from lightning_probe.store.order import forward_order
from lightning_probe.store.sample import SIGNALS, Structure


class _Labels:
    """A text column as integers."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        whole = column.combine_chunks()
        self.values: list[str] = whole.dictionary.to_pylist()
        self.codes: NDArray[np.integer] = whole.indices.to_numpy()

    def equal(self, value: str) -> NDArray[np.bool_]:
        return self.codes == (self.values.index(value) if value in self.values else -1)

    def present(self, rows: NDArray[np.bool_] | NDArray[np.intp]) -> list[int]:
        return np.flatnonzero(np.bincount(self.codes[rows])).tolist()


class StatsIndex:
    """Selects from the ``stats`` table by stage, signal and name."""

    def __init__(self, table: pa.Table, structure: Structure) -> None:
        self._table = table
        self._selections: dict[tuple[str, str], NDArray[np.intp]] = {}
        self._position = forward_order(structure)
        self._steps = table["step"].to_numpy()
        self._stages, self._signals, self._names = (_Labels(table[label]) for label in ("stage", "signal", "name"))

    def signals(self, stage: str) -> list[str]:
        """The signals that have rows."""
        present = {self._signals.values[code] for code in self._signals.present(self._stages.equal(stage))}
        return [signal for signal in SIGNALS if signal in present]

    def names(self, signal: str, stage: str) -> list[str]:
        """The names that have rows, in forward order."""
        return [self._names.values[code] for code in self._ordered(signal, self._select(signal, stage))]

    def matrix(self, signal: str, statistic: str, stage: str) -> pd.DataFrame:
        """Names by steps."""
        rows = self._select(signal, stage)
        codes = self._ordered(signal, rows)
        row_of = np.zeros(len(self._names.values), np.intp)
        row_of[codes] = np.arange(len(codes))
        columns, steps = pd.factorize(self._steps[rows])
        cells = np.full((len(codes), len(steps)), np.nan)
        cells[row_of[self._names.codes[rows]], columns] = self._table[statistic].to_numpy()[rows]
        names = pd.Index([self._names.values[code] for code in codes], name="name")
        return pd.DataFrame(cells, names, pd.Index(steps, name="step"), copy=False)

    def rows(self, signal: str, name: str, stage: str) -> pa.Table:
        """One tensor's rows."""
        rows = self._select(signal, stage)
        return self._table.take(rows[self._names.equal(name)[rows]])

    def sample(self, step: int, stage: str) -> pa.Table:
        """One sample's rows."""
        rows = np.flatnonzero((self._steps == step) & self._stages.equal(stage))
        return self._table.slice(rows[0] if len(rows) else 0, len(rows))

    def _select(self, signal: str, stage: str) -> NDArray[np.intp]:
        if (signal, stage) not in self._selections:
            self._selections[signal, stage] = np.flatnonzero(self._signals.equal(signal) & self._stages.equal(stage))
        return self._selections[signal, stage]

    def _ordered(self, signal: str, rows: NDArray[np.intp]) -> list[int]:
        return sorted(self._names.present(rows), key=lambda code: self._position(signal, self._names.values[code]))
