"""Finds stored runs and loads them."""

import os
import posixpath
import warnings
from collections.abc import Iterable

from lightning_probe.failures import ProbeWarning
from lightning_probe.store.layout import FIT, SEGMENT, START_FILE, PathLike, Place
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
    alone = isinstance(log_dir, str | os.PathLike)
    locations = [log_dir] if isinstance(log_dir, str | os.PathLike) else list(log_dir)
    if not locations:
        raise ValueError("load() got an empty list. Give it at least one log directory.")
    roots = [Place.at(location) for location in locations]
    stores = [store for root in roots for store in _require_stores(root)]
    parent = posixpath.commonpath([posixpath.join("/", root.path) for root in roots])
    places = {_name(store, parent): store for store in stores}
    snapshots, refusals = {}, []
    for name, place in places.items():
        try:
            snapshots[name] = Snapshot(place)
        except ValueError as error:
            refusals.append(error)
    if not snapshots:
        raise refusals[0]
    for refusal in refusals:
        warnings.warn(f"{refusal} The other runs are loaded.", ProbeWarning, stacklevel=2)
    own = alone and len(stores) == 1 and roots[0].path in (stores[0].path, posixpath.dirname(stores[0].path))
    return Run(snapshots, several=not own)


def find_runs(log_dir: PathLike) -> dict[str, str]:
    """The runs in or below a directory, without reading them: for each name, the location to give to `load`.

    A name is the run's log directory relative to ``log_dir``, followed by ``/probe_2`` for a second probe. Symbolic
    links are not followed. A directory that does not exist has no runs.
    """
    root = Place.at(log_dir)
    scheme = os.fspath(log_dir).rpartition("://")
    prefix = scheme[0] + scheme[1]
    return {_name(store, posixpath.join("/", root.path)): prefix + store.path for store in _stores(root)}


def _stores(root: Place) -> list[Place]:
    root.fs.invalidate_cache(root.path)
    stores, pending = [], [root.path]
    while pending:
        path = pending.pop()
        try:
            entries = root.fs.ls(path, detail=True)
        except OSError:  # One unreadable or vanished directory must not hide the runs beside it.
            continue
        children = [
            entry["name"].rstrip("/") for entry in entries if entry["type"] == "directory" and not entry.get("islink")
        ]
        if any(_is_fit(root, child) for child in children):
            stores.append(path)
        else:
            pending += [child for child in children if len(child) > len(path)]
    return [Place(root.fs, path) for path in sorted(stores)]


def _is_fit(root: Place, path: str) -> bool:
    if not FIT.fullmatch(posixpath.basename(path)):
        return False
    names = map(posixpath.basename, root.fs.ls(path, detail=False))
    return any(name == START_FILE or SEGMENT.fullmatch(name) for name in names)


def _require_stores(root: Place) -> list[Place]:
    if stores := _stores(root):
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


def _name(store: Place, parent: str) -> str:
    log_dir, probe = posixpath.split(posixpath.join("/", store.path))
    if parent in (log_dir, posixpath.join(log_dir, probe)):
        parent = posixpath.dirname(log_dir)
    return posixpath.relpath(log_dir if probe == "probe" else posixpath.join(log_dir, probe), parent)
