"""Finds stored runs and loads them."""

import os
import posixpath
import warnings
from collections import deque
from collections.abc import Iterable
from typing import Any, cast

from fsspec.implementations.local import LocalFileSystem

from lightning_probe.failures import ProbeWarning
from lightning_probe.store.layout import FIT, SEGMENT, START_FILE, PathLike, Place, last_written
from lightning_probe.store.run import Run
from lightning_probe.store.snapshot import Snapshot


def load(log_dir: PathLike | Iterable[PathLike]) -> Run:
    """Load what a probe stored, during or after training.

    Args:
        log_dir: A run's log directory, a directory with runs anywhere below it, or a list of either; paths or fsspec
            URLs. For anything but one run's own directory, every table starts with a ``run`` column.

    Raises:
        FileNotFoundError: A directory does not exist or holds no run.
        ValueError: Everything there is in a newer format. What is only partly unreadable gives a `ProbeWarning`.
    """
    listed = isinstance(log_dir, Iterable) and not isinstance(log_dir, str)
    locations: list[Any] = list(cast(Iterable[PathLike], log_dir)) if listed else [log_dir]
    if not locations or not all(isinstance(location, str | os.PathLike) for location in locations):
        raise TypeError(
            f"load got {log_dir!r}. Expected a log directory, such as `trainer.log_dir`, or a list of them."
        )
    roots = [Place.at(location) for location in locations]
    found = [_require_stores(root) for root in roots]
    stores = [store for some in found for store in some]
    snapshots, refusals = {}, []
    for name, place in _named(stores, roots).items():
        try:
            snapshots[name] = Snapshot(place)
        except ValueError as error:
            refusals.append(error)
    if not snapshots:
        raise refusals[0]
    for refusal in refusals:
        warnings.warn(f"{refusal} The other runs are loaded.", ProbeWarning, stacklevel=2)
    own = not listed and len(stores) == 1 and roots[0].path in (stores[0].path, posixpath.dirname(stores[0].path))
    first = [name for name, snapshot in snapshots.items() if snapshot.place in found[0]]
    leading = max(reversed(first), key=lambda name: last_written(snapshots[name].files), default=None)
    return Run(snapshots, several=not own, leading=leading)


def find_runs(log_dir: PathLike) -> dict[str, str]:
    """The runs in or below a directory, without reading them: for each name, the location to give to `load`.

    A name is the run's log directory relative to ``log_dir``, followed by ``/probe_2`` for a second probe. Unlike
    `load`, it follows no symbolic link. A directory that does not exist has no runs.
    """
    root = Place.at(log_dir)
    scheme = os.fspath(log_dir).rpartition("://")
    prefix = scheme[0] + scheme[1]
    return {name: prefix + store.path for name, store in _named(_stores(root), [root]).items()}


def _stores(root: Place, follow_links: bool = False) -> list[Place]:
    root.fs.invalidate_cache(root.path)
    stores, pending, visited = [], deque([root.path]), set()
    while pending:
        path = pending.popleft()
        if (real := os.path.realpath(path) if isinstance(root.fs, LocalFileSystem) else path) in visited:
            continue
        visited.add(real)
        try:
            entries = root.fs.ls(path, detail=True)
        except OSError:  # One unreadable or vanished directory must not hide the runs beside it.
            continue
        children = sorted(entry["name"].rstrip("/") for entry in entries if _is_plain_directory(entry))
        if any(_is_fit(root, child) for child in children):
            stores.append(path)
        else:
            pending.extendleft(children)
            if follow_links:  # They wait until last, so that a run keeps its own name and not that of a link to it.
                pending.extend(sorted(entry["name"] for entry in entries if entry.get("islink")))
    return [Place(root.fs, path) for path in sorted(stores)]


def _is_plain_directory(entry: dict[str, Any]) -> bool:
    return entry["type"] == "directory" and not entry.get("islink")


def _is_fit(root: Place, path: str) -> bool:
    if not FIT.fullmatch(posixpath.basename(path)):
        return False
    names = map(posixpath.basename, root.fs.ls(path, detail=False))
    return any(name == START_FILE or SEGMENT.fullmatch(name) for name in names)


def _require_stores(root: Place) -> list[Place]:
    if stores := _stores(root, follow_links=True):
        return stores
    if not root.fs.exists(root.path):
        problem = "does not exist"
    elif not root.fs.isdir(root.path):
        problem = "is a file"
    else:
        root.fs.ls(root.path)  # Raises if the cause is a lack of permission.
        problem = "holds no stored run (a probe/ directory) at any depth"
    raise FileNotFoundError(
        f"{root.path} {problem}. Expected the log directory of a run with a probe, such as lightning_logs/version_0 "
        "(`trainer.log_dir`), or a directory above it."
    )


def _named(stores: list[Place], roots: list[Place]) -> dict[str, Place]:
    paths = {posixpath.join("/", store.path): store for store in stores}
    above_log_dirs = (posixpath.dirname(posixpath.dirname(path)) for path in paths)
    parent = posixpath.commonpath([*above_log_dirs, *(posixpath.join("/", root.path) for root in roots)])
    return {posixpath.relpath(path, parent).removesuffix("/probe"): store for path, store in paths.items()}
