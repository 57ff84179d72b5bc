"""Where the files of a stored run lie: ``<log_dir>/probe/fit-0000/<table>-00000.arrows``."""

import os
import re
from typing import NamedTuple

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

FORMAT = 1
START_FILE = "start.json"
END_FILE = "end.json"
FIT = re.compile(r"fit-(\d{4,})")
SEGMENT = re.compile(r"([a-z]+)-(\d{5,})\.arrows")

PathLike = str | os.PathLike[str]


def fit_name(number: int) -> str:
    """The directory of one fit."""
    return f"fit-{number:04d}"


def segment_name(table: str, number: int) -> str:
    """One of the Arrow streams that make up a table."""
    return f"{table}-{number:05d}.arrows"


def resolved(location: PathLike) -> str:
    """A URL as it is, and anything else as an absolute local path, which every library reads alike."""
    text = os.fspath(location)
    return text if "://" in text else os.path.abspath(os.path.expanduser(text))


class File(NamedTuple):
    """A file of a fit, as it was when listed. ``modified`` is None where the file system does not say."""

    fit: int
    name: str
    path: str
    size: int
    modified: float | None


def last_written(files: list[File]) -> float:
    """When the latest of the files changed, or 0 if that is not known."""
    return max((file.modified or 0 for file in files), default=0)


class Place(NamedTuple):
    """A directory on some file system."""

    fs: AbstractFileSystem
    path: str

    @classmethod
    def at(cls, location: PathLike) -> "Place":
        """The directory at a path or an fsspec URL."""
        text = resolved(location)
        # fsspec would take "::" in a plain path for a chain of file systems.
        fs, path = url_to_fs(text) if "://" in text else (LocalFileSystem(), text.replace(os.sep, "/"))
        return cls(fs, path.rstrip("/") or "/")

    def files(self) -> list[File]:
        """The files of every fit stored here, by fit and name."""
        self.fs.invalidate_cache(self.path)
        files = []
        for path, info in self.fs.find(self.path, maxdepth=2, detail=True).items():
            *_, parent, name = path.split("/")
            if fit := FIT.fullmatch(parent):
                files.append(File(int(fit[1]), name, path, info["size"], info.get("mtime")))
        return sorted(files, key=lambda file: (file.fit, len(file.name), file.name))
