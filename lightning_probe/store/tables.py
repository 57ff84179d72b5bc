"""Turns samples, pulses and findings into the record batches of the stored format."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lightning_probe.store.sample import (
    BULK_BINS,
    OCTAVES,
    STAGES,
    Finding,
    Key,
    Layer,
    Parameter,
    Pulse,
    Rows,
    Sample,
    Structure,
)

_TEXT = pa.dictionary(pa.int32(), pa.string())
_WHEN = {"step": pa.int64(), "stage": pa.dictionary(pa.int8(), pa.string())}
_WHAT = _WHEN | {"signal": _TEXT, "name": _TEXT}
_STATISTICS = ("mean", "std", "rms", "min", "max", "absmax", "zero_frac", "kurtosis", "p01", "p25", "p50", "p75", "p99")

COLUMNS: dict[str, dict[str, pa.DataType]] = {
    "stats": _WHAT
    | dict.fromkeys(("count", "nonfinite"), pa.int64())
    | dict.fromkeys((*_STATISTICS, "ratio"), pa.float64())
    | {"dtype": _TEXT, "skipped": pa.bool_()},
    "histograms": _WHAT
    | {"low": pa.float64(), "high": pa.float64(), "below": pa.int64(), "above": pa.int64()}
    | {"counts": pa.list_(pa.int32(), BULK_BINS), "exponent": pa.int32(), "octaves": pa.list_(pa.int32(), OCTAVES)},
    "units": _WHAT | dict.fromkeys(("min", "max"), pa.list_(pa.float32())),
    "totals": _WHEN | {"trigger": pa.string(), "skipped": pa.bool_()},
    "attention": _WHEN | {"name": _TEXT, "head": pa.int32(), "entropy": pa.float64(), "max_logit": pa.float64()},
    "images": _WHEN | {"kind": pa.string(), "name": pa.string(), "png": pa.binary()},
    "structure": _WHEN | {"json": pa.string()},
    "steps": {"step": pa.int64(), "loss": pa.float64(), "grad_norm": pa.float64(), "skipped": pa.bool_()},
    "findings": {"step": pa.int64()} | dict.fromkeys(("kind", "name", "message", "fix", "details"), pa.string()),
}
"""The columns that each table always has. ``stats`` and ``totals`` may have more."""

_STAGES = pa.array(STAGES)


class Encoder:
    """Encodes the samples of one fit, with columns that only ever grow or widen: each change costs a new file."""

    def __init__(self) -> None:
        self._statistics = dict.fromkeys(("count", "nonfinite", *_STATISTICS, "ratio"))
        self._totals: dict[str, None] = {}
        self._count_type: type[np.integer] = np.int32
        self._keys: list[Key] | None = None
        self._key_columns: dict[str, pa.Array] = {}

    def stats(self, sample: Sample) -> pa.RecordBatch:
        """A row for each tensor."""
        rows = sample.rows
        size = len(rows.keys)
        self._statistics |= dict.fromkeys(rows.stats)
        missing = np.full(size, np.nan)
        labels = self._labels(sample)
        notes = {"dtype": _text(rows.dtypes), "skipped": np.full(size, sample.skipped)}
        statistics = {
            f"own_{stat}" if stat in {*labels, *notes, "run"} else stat: rows.stats.get(stat, missing)
            for stat in self._statistics
        }
        return pa.record_batch(labels | statistics | notes)

    def histograms(self, sample: Sample) -> pa.RecordBatch:
        """A row for each tensor, with its linear histogram and its histogram by magnitude."""
        rows = sample.rows
        if max(rows.counts.max(), rows.octaves.max()) > np.iinfo(np.int32).max:
            self._count_type = np.int64
        columns = {
            "low": rows.bulk[:, 0],
            "high": rows.bulk[:, 1],
            "below": rows.counts[:, 0],
            "above": rows.counts[:, -1],
            "counts": self._lists(rows.counts[:, 1:-1]),
            "exponent": np.frexp(np.nan_to_num(rows.stats["absmax"]))[1].astype(np.int32),
            "octaves": self._lists(rows.octaves),
        }
        return pa.record_batch(self._labels(sample) | columns)

    def units(self, sample: Sample) -> pa.RecordBatch | None:
        """A row for each tensor that has units."""
        present = {at: units for at, units in enumerate(sample.rows.units) if units is not None}
        if not present:
            return None
        offsets = np.cumsum([0, *(units.shape[1] for units in present.values())], dtype=np.int32)
        least, greatest = np.concatenate(list(present.values()), axis=1, dtype=np.float32)
        positions = pa.array(present.keys())
        return pa.record_batch(
            {label: column.take(positions) for label, column in self._labels(sample).items()}
            | {"min": pa.ListArray.from_arrays(offsets, least), "max": pa.ListArray.from_arrays(offsets, greatest)}
        )

    def totals(self, sample: Sample) -> pa.RecordBatch:
        """One row of whole-model figures."""
        self._totals |= dict.fromkeys(sample.totals)
        figures = {total: pa.array([sample.totals.get(total)], pa.float64()) for total in self._totals}
        notes = {"trigger": [sample.trigger], "skipped": [bool(sample.skipped)]}
        return pa.record_batch(_when(sample, 1) | notes | figures)

    def _labels(self, sample: Sample) -> dict[str, pa.Array]:
        rows: Rows = sample.rows
        if rows.keys != self._keys:
            signals, names = zip(*rows.keys, strict=True)
            self._keys, self._key_columns = list(rows.keys), {"signal": _text(signals), "name": _text(names)}
        return _when(sample, len(rows.keys)) | self._key_columns

    def _lists(self, counts: NDArray[np.int64]) -> pa.Array:
        return pa.FixedSizeListArray.from_arrays(counts.astype(self._count_type).ravel(), counts.shape[1])


def attention_batch(sample: Sample) -> pa.RecordBatch | None:
    """A row for each head."""
    if not sample.attention:
        return None
    layers = sample.attention.values()
    names = [name for name, heads in sample.attention.items() for _ in heads.entropy]
    columns = {
        "name": _text(names),
        "head": np.concatenate([np.arange(len(heads.entropy), dtype=np.int32) for heads in layers]),
        "entropy": np.concatenate([heads.entropy for heads in layers], dtype=np.float64),
        "max_logit": np.concatenate([heads.max_logit for heads in layers], dtype=np.float64),
    }
    return pa.record_batch(_when(sample, len(names)) | columns)


def images_batch(sample: Sample) -> pa.RecordBatch | None:
    """A row for each picture."""
    if not sample.images:
        return None
    kinds, names = zip(*sample.images, strict=True)
    columns = {"kind": list(kinds), "name": list(names), "png": list(sample.images.values())}
    return pa.record_batch(_when(sample, len(names)) | columns)


def structure_batch(sample: Sample) -> pa.RecordBatch:
    """One row with the model's structure as JSON."""
    structure = sample.structure
    fields = {
        "layers": [vars(layer) for layer in structure.layers],
        "parameters": [vars(parameter) for parameter in structure.parameters],
        "unregistered": structure.unregistered,
        "ranks": structure.ranks,
    }
    return pa.record_batch(_when(sample, 1) | {"json": [json.dumps(fields)]})


def parse_structure(text: str) -> Structure:
    """The inverse of `structure_batch`."""
    stored = json.loads(text)

    def known(kind: type, entry: dict[str, Any]) -> dict[str, Any]:
        # A later release may add fields without a new format.
        return {field: entry[field] for field in kind.__annotations__ if field in entry}

    parameters = (entry | {"shape": tuple(entry["shape"])} for entry in stored["parameters"])
    return Structure(
        tuple(Layer(**known(Layer, entry)) for entry in stored["layers"]),
        tuple(Parameter(**known(Parameter, entry)) for entry in parameters),
        tuple(stored["unregistered"]),
        stored["ranks"],
    )


def steps_batch(pulses: Sequence[Pulse]) -> pa.RecordBatch:
    """A row for each step. A figure that the step did not have is null, which is not the same as NaN."""
    return pa.record_batch([list(column) for column in zip(*pulses, strict=True)], pa.schema(COLUMNS["steps"]))


def finding_batch(finding: Finding) -> pa.RecordBatch:
    """One row, with the details as JSON."""
    # A user's rule may well put numpy values in the details.
    details = json.dumps(dict(finding.details), default=lambda value: getattr(value, "tolist", value.__repr__)())
    return pa.RecordBatch.from_pylist([vars(finding) | {"details": details}], pa.schema(COLUMNS["findings"]))


def parse_finding(row: Mapping[str, Any]) -> Finding:
    """The inverse of `finding_batch`."""
    return Finding(row["kind"], row["name"], row["step"], row["message"], row["fix"], json.loads(row["details"]))


def _when(sample: Sample, size: int) -> dict[str, pa.Array]:
    stage = pa.DictionaryArray.from_arrays(np.full(size, STAGES.index(sample.stage), np.int8), _STAGES)
    return {"step": pa.array(np.full(size, sample.step, np.int64)), "stage": stage}


def _text(values: Sequence[str]) -> pa.Array:
    return pa.array(values, _TEXT)
