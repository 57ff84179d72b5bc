"""Append-only Arrow IPC streams."""

import io
from typing import NamedTuple

import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from lightning_probe.store.layout import Place, segment_name


class TableWriter:
    """Appends record batches to one table, and holds no file open between them.

    A new segment begins when the columns change, after a failed write (which may have left half a batch), and for
    every batch on a file system other than the local one, since object stores cannot append.
    """

    def __init__(self, place: Place, table: str, compression: str | None = None) -> None:
        self.sizes: dict[str, int] = {}
        self._place = place
        self._table = table
        self._options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
        self._appends = isinstance(place.fs, LocalFileSystem)
        self._segments = 0
        self._schema: pa.Schema | None = None

    def write(self, batch: pa.RecordBatch) -> int:
        """Hand the batch to the operating system, and return its size in bytes."""
        continues = self._appends and self._schema is not None and batch.schema.equals(self._schema)
        if not continues:
            self._name = segment_name(self._table, self._segments)
            self._segments += 1
            self._buffer = io.BytesIO()
            self._stream = pa.ipc.new_stream(self._buffer, batch.schema, options=self._options)
        self._schema = None
        self._buffer.seek(0)
        self._buffer.truncate()
        self._stream.write_batch(batch)
        data = self._buffer.getvalue()
        with self._place.fs.open(f"{self._place.path}/{self._name}", "ab" if continues else "wb") as file:
            file.write(data)
        self._schema = batch.schema
        self.sizes[self._name] = self.sizes.get(self._name, 0) + len(data)
        return len(data)


class Segment(NamedTuple):
    """The readable batches of a stream. ``error`` says why there are no more; a ``torn`` stream just ends early."""

    batches: list[pa.RecordBatch]
    error: str | None = None
    torn: bool = False


def read_segment(data: bytes) -> Segment:
    """Decode a stream up to its first fault."""
    source = pa.BufferReader(data)
    batches: list[pa.RecordBatch] = []
    decoding = True
    try:
        for batch in pa.ipc.open_stream(source):
            decoding = False
            # Arrow trusts offsets and dictionary indices, so damaged ones would crash the process later.
            batch.validate(full=True)
            batches.append(batch)
            decoding = True
    except (pa.ArrowException, OSError) as error:
        return Segment(batches, str(error), torn=decoding and source.tell() == len(data))
    if source.tell() < len(data):  # Zeros, which a crash of the machine can leave, read as the end of a stream.
        return Segment(batches, f"nothing can be read after byte {source.tell():,} of {len(data):,}")
    return Segment(batches)
