"""Append-only Arrow IPC streams."""

import io
import zlib
from mmap import mmap
from typing import NamedTuple

import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from lightning_probe.store.layout import Place, segment_name

_UNSET = b"\0crc32\0\0"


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
        self._stream.write_batch(batch, custom_metadata={"crc32": _UNSET})
        data = self._buffer.getvalue()
        data = data.replace(_UNSET, _checksum(data, 0, len(data), _UNSET), 1)
        path = f"{self._place.path}/{self._name}"
        with open(path, "ab") if continues else self._place.fs.open(path, "wb") as file:
            file.write(data)
        self._schema = batch.schema
        self.sizes[self._name] = self.sizes.get(self._name, 0) + len(data)
        return len(data)


class Segment(NamedTuple):
    """The sound batches of a stream. ``error`` says why there are no more; a ``torn`` stream just ends early."""

    batches: list[pa.RecordBatch]
    error: str | None = None
    torn: bool = False


def read_segment(data: bytes | mmap) -> Segment:
    """Decode as much of a stream as can be trusted."""
    source = pa.BufferReader(pa.py_buffer(data))
    batches: list[pa.RecordBatch] = []
    start, messages, damage = 0, 0, None
    try:
        stream = pa.ipc.open_stream(source)
        for batch, metadata in stream.iter_batches_with_custom_metadata():
            stored = (metadata or {}).get(b"crc32", _UNSET)
            if stored == _checksum(data, start, source.tell(), stored):
                batches.append(batch)
            else:
                damage = f"wrong checksum in the record at byte {start:,}"
                if stream.stats.num_messages > messages + 1:  # It holds columns or names that later records rely on.
                    return Segment(batches, damage)
            start, messages = source.tell(), stream.stats.num_messages
    except (pa.ArrowException, OSError) as error:
        return Segment(batches, damage or str(error), torn=not damage and source.tell() == len(data))
    if source.tell() < len(data):  # Zeros, which a crash of the machine can leave, read as the end of a stream.
        return Segment(batches, f"nothing can be read after byte {source.tell():,} of {len(data):,}")
    return Segment(batches, damage)


def _checksum(data: bytes | mmap, start: int, stop: int, own: bytes) -> bytes:
    """Of a record, less the ``own`` bytes that hold the checksum. Arrow itself would read damage as wrong numbers."""
    at, view = data.find(own, start, stop), memoryview(data)
    return b"%08x" % zlib.crc32(view[at + len(own) : stop], zlib.crc32(view[start:at]))
