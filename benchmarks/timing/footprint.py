"""What a process pays once: time at first use, and memory. Each function wants a process of its own."""

import gc
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

import lightning_probe
from benchmarks.timing.race import fit, quietly
from benchmarks.timing.workloads import WORKLOADS, Workload, mlp

_TINY = replace(WORKLOADS["mlp"], build=partial(mlp, 4))


def first_use(device: str) -> tuple[float, float]:
    """Seconds to import the probe after torch and Lightning, and seconds that it then adds to a first, tiny fit."""
    with tempfile.TemporaryDirectory() as folder:
        plain = min(_timed_fit(_TINY, "nothing", device, folder) for _ in range(2))
        start = time.perf_counter()
        lightning_probe.ActivationProbe()
        imported = time.perf_counter() - start
        return imported, _timed_fit(_TINY, "defaults", device, folder) - plain


def memory(names: list[str], device: str) -> tuple[int, dict[str, tuple[int, int, int]]]:
    """The host bytes of the libraries that a probe loads, then by workload: tensors, peak bytes without and with it."""
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        without = _peak(_TINY, "nothing", "cpu", folder)
        libraries = _peak(_TINY, "defaults", "cpu", folder) - without
        for name in names:
            without = min(_peak(WORKLOADS[name], "nothing", device, folder) for _ in range(2))
            peak = _peak(WORKLOADS[name], "defaults", device, f"{folder}/{name}")
            found[name] = len(lightning_probe.load(f"{folder}/{name}").stats), without, peak
    return libraries, found


def _timed_fit(workload: Workload, rival: str, device: str, folder: str) -> float:
    with quietly():
        run = fit(workload, workload.prepare(device), rival, 1, folder)
        start = time.perf_counter()
        run()
        return time.perf_counter() - start


def _peak(workload: Workload, rival: str, device: str, folder: str) -> int:
    with quietly():
        run = fit(workload, workload.prepare(device), rival, 2, folder)
        gc.collect()
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            run()
            return torch.cuda.max_memory_allocated()
        Path("/proc/self/clear_refs").write_text("5")  # Linux then measures the peak afresh.
        run()
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
