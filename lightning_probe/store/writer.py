"""Writes one fit of a stored run."""

import json
import time
from collections.abc import Callable
from contextlib import ExitStack
from datetime import datetime, timezone

import pyarrow as pa

from lightning_probe.store import tables
from lightning_probe.store.layout import END_FILE, FORMAT, START_FILE, Place, fit_name
from lightning_probe.store.sample import STAGES, Finding, Pulse, Sample, Structure
from lightning_probe.store.streams import TableWriter
from lightning_probe.store.thinning import Thinning

ALLOWANCES = {"histograms": 48_000_000, "units": 32_000_000}
"""Bytes of training samples that a table takes before it is thinned. Validation and test get a quarter each."""

PULSE_SECONDS = 30.0
"""The longest that pulses wait in memory for a sample to take them to disk."""


class RunWriter:
    """Adds a fit to the stored run in ``directory``, a path or an fsspec URL.

    The fit supersedes what earlier ones stored from ``first_step`` on. With None, as for validation alone, it
    supersedes only the steps and stages that it stores itself.

    A sample is on disk when `write_sample` returns. A write that raises loses only its own record.
    """

    def __init__(self, directory: str, first_step: int | None) -> None:
        run = Place.at(directory)
        earlier = run.files()
        self._place = Place(run.fs, f"{run.path}/{fit_name(earlier[-1].fit + 1 if earlier else 0)}")
        run.fs.makedirs(self._place.path, exist_ok=True)
        started = datetime.now(timezone.utc).isoformat(timespec="seconds")
        self._write_json(START_FILE, {"format": FORMAT, "first_step": first_step, "started": started})

        self._tables = {
            table: TableWriter(self._place, table, "zstd" if table == "structure" else None) for table in tables.COLUMNS
        }
        self._encoder = tables.Encoder()
        self._thinning = {
            (table, stage): Thinning(allowance if stage == "train" else allowance // 4)
            for table, allowance in ALLOWANCES.items()
            for stage in STAGES
        }
        if first_step:  # A job that is requeued every hour must not get a new allowance each time.
            for table in ALLOWANCES:
                self._thinning[table, "train"].spent(sum(file.size for file in earlier if file.name.startswith(table)))
        self._thinned: dict[tuple[str, str], Sample] = {}
        self._structures: dict[str, Structure] = {}
        self._pulses: list[Pulse] = []
        self._pulses_written = time.monotonic()
        self._closed = False

    def write_sample(self, sample: Sample, *, details: bool = False) -> None:
        """Store a sample. With ``details`` its histograms and per-unit figures are kept however long the run is."""
        with ExitStack() as writes:
            # All are tried even if one fails, last to first: whoever sees the statistics finds the rest too.
            if sample.rows.keys:
                writes.callback(self._write, "stats", self._encoder.stats, sample)
                for table in ALLOWANCES:
                    writes.callback(self._write_thinned, table, sample, details)
            writes.callback(self._write, "totals", self._encoder.totals, sample)
            writes.callback(self._write, "attention", tables.attention_batch, sample)
            writes.callback(self._write, "images", tables.images_batch, sample)
            writes.callback(self._write_structure, sample)
            writes.callback(self._write_pulses)

    def write_pulse(self, pulse: Pulse) -> None:
        """Note a step's loss and gradient norm. They reach the disk with the next sample or finding."""
        self._pulses.append(pulse)
        if time.monotonic() - self._pulses_written > PULSE_SECONDS:
            self._write_pulses()

    def write_finding(self, finding: Finding) -> None:
        """Store a finding. One that is stored twice is loaded once."""
        self._tables["findings"].write(tables.finding_batch(finding))
        self._write_pulses()

    def close(self) -> None:
        """Write what is pending, and the files' sizes, by which a reader tells that one was cut off later."""
        if self._closed:
            return
        self._closed = True
        self._write_pulses()
        for (table, _), last in list(self._thinned.items()):
            self._write_thinned(table, last, details=True)
        sizes = {name: size for table in self._tables.values() for name, size in table.sizes.items()}
        self._write_json(END_FILE, {"sizes": sizes})

    def _write(self, table: str, encode: Callable[[Sample], pa.RecordBatch | None], sample: Sample) -> int:
        batch = encode(sample)
        return 0 if batch is None else self._tables[table].write(batch)

    def _write_thinned(self, table: str, sample: Sample, details: bool) -> None:
        thinning = self._thinning[table, sample.stage]
        if thinning.due() or details:
            self._thinned.pop((table, sample.stage), None)
            thinning.spent(self._write(table, getattr(self._encoder, table), sample))
        else:
            self._thinned[table, sample.stage] = sample

    def _write_structure(self, sample: Sample) -> None:
        if sample.structure != self._structures.get(sample.stage):
            self._write("structure", tables.structure_batch, sample)
            self._structures[sample.stage] = sample.structure

    def _write_pulses(self) -> None:
        pulses, self._pulses = self._pulses, []
        self._pulses_written = time.monotonic()
        if pulses:
            self._tables["steps"].write(tables.steps_batch(pulses))

    def _write_json(self, name: str, content: dict[str, object]) -> None:
        self._place.fs.pipe_file(f"{self._place.path}/{name}", json.dumps(content).encode())
