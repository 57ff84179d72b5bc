import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lightning_probe import ProbeWarning, load
from lightning_probe.store import snapshot
from lightning_probe.store.writer import RunWriter
from tests.store.samples import make_sample, write_run

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")

FOREVER = """
import itertools, sys
from dataclasses import replace
from lightning_probe.store.writer import RunWriter
from tests.store.samples import make_sample
writer, sample = RunWriter(sys.argv[1], 0), make_sample(blocks=20)
for step in itertools.count():
    writer.write_sample(replace(sample, step=step))
    print(step, flush=True)
"""

FULL_DISK = """
import resource, signal, sys
from pathlib import Path
from lightning_probe.store.writer import RunWriter
from tests.store.samples import make_sample
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
writer, limits = RunWriter(sys.argv[1], 0), resource.getrlimit(resource.RLIMIT_FSIZE)
writer.write_sample(make_sample(0))
size = next(Path(sys.argv[1]).rglob("stats-*")).stat().st_size
resource.setrlimit(resource.RLIMIT_FSIZE, (size + 2000, limits[1]))
try:
    writer.write_sample(make_sample(1))
except OSError:
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    writer.write_sample(make_sample(2))
    writer.close()
"""


def start(script, log_dir):
    command = [sys.executable, "-c", script, log_dir / "probe"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2])


def file_of(log_dir, table):
    return next(log_dir.rglob(f"{table}*"))


@posix_only
def test_kill_9_loses_no_finished_sample(tmp_path):
    with start(FOREVER, tmp_path) as process:
        try:
            for _ in range(20):
                finished = int(process.stdout.readline())
            assert load(tmp_path).stats.step.max() >= finished
        finally:
            process.send_signal(signal.SIGKILL)
        finished = max([finished, *map(int, process.stdout.read().split())])
    run = load(tmp_path)
    sizes = run.stats.groupby("step").size()
    assert list(sizes.index[: finished + 1]) == list(range(finished + 1))
    assert set(sizes) == {200}
    assert set(run.totals.step) >= set(sizes.index)


@posix_only
def test_a_write_that_fails_halfway_spoils_no_later_sample(tmp_path):
    with start(FULL_DISK, tmp_path) as process:
        assert process.wait() == 0
    run = load(tmp_path)
    with pytest.warns(ProbeWarning, match="full disk"):
        assert set(run.stats.step) == {0, 2}
    assert list(run.totals.step) == [0, 1, 2]
    np.testing.assert_array_equal(run.at(2)["mean"], make_sample(2).rows.stats["mean"])


def test_a_torn_tail_is_silent_while_the_run_is_live(tmp_path):
    writer, ends = RunWriter(f"{tmp_path}/probe", 0), []
    for step in range(2):
        writer.write_sample(make_sample(step, blocks=1))
        ends.append(file_of(tmp_path, "stats").stat().st_size)
    file = file_of(tmp_path, "stats")
    for size in sorted({*range(0, ends[1], 211), *range(ends[0] - 2, ends[0] + 10)}, reverse=True):
        os.truncate(file, size)
        assert len(load(tmp_path).stats) == (10 if size >= ends[0] else 0)


def test_a_torn_tail_is_reported_once_the_run_is_dead(tmp_path):
    writer = RunWriter(f"{tmp_path}/probe", 0)
    for step in range(3):
        writer.write_sample(make_sample(step))
    file = file_of(tmp_path, "stats")
    os.truncate(file, file.stat().st_size - 5)
    os.utime(file, (0, 0))
    with pytest.warns(ProbeWarning, match=r"stats-00000\.arrows is cut off"):
        assert set(load(tmp_path).stats.step) == {0, 1}


@pytest.mark.parametrize("share", [0, 0.55])
def test_a_finished_file_that_was_cut_off_is_named_once(tmp_path, share):
    write_run(tmp_path)
    file = file_of(tmp_path, "stats")
    os.truncate(file, int(file.stat().st_size * share))
    with pytest.warns(ProbeWarning, match=r"stats-00000\.arrows is cut off"):
        run = load(tmp_path)
    assert run.stats.step.nunique() == int(10 * share)
    assert len(run.problems) == 1
    assert len(run.totals) == 10


@posix_only
def test_a_large_file_that_is_overwritten_after_loading_asks_for_a_new_load(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "MAPPED_BYTES", 0)
    (sample,) = write_run(tmp_path, [0])
    run = load(tmp_path)
    frames = run.stats, run.series("activation", "net.0"), run.at(0)
    units = run.units("activation", "net.0")
    for table in "stats", "units":
        file_of(tmp_path, table).write_bytes(b"")
    with pytest.raises(ValueError, match="Load the run again"):
        run.series("activation", "net.1")
    assert [frame["rms"][0] for frame in frames] == [sample.rows.stats["rms"][0]] * 3
    np.testing.assert_array_equal(units["max"][0], sample.rows.units[0][1])


@pytest.mark.parametrize("name", ["units", "start.json"])
def test_a_missing_file_is_named_and_the_rest_is_kept(tmp_path, name):
    write_run(tmp_path, [0, 1])
    file_of(tmp_path, name).unlink()
    with pytest.warns(ProbeWarning, match=f"{name}.* is missing"):
        assert len(load(tmp_path).stats) == 60


def test_damage_anywhere_gives_a_warning_and_never_a_wrong_number(tmp_path):
    write_run(tmp_path, range(5), blocks=2)
    truth, file = load(tmp_path).stats, file_of(tmp_path, "stats")
    sound, random, kept = file.read_bytes(), np.random.default_rng(0), []
    for at in random.integers(len(sound), size=80):
        data = bytearray(sound)
        data[at] ^= int(random.integers(1, 256))
        file.write_bytes(data)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            stats = load(tmp_path).stats
        assert "stats-00000.arrows is" in str(caught[0].message)
        if len(stats):
            pd.testing.assert_frame_equal(stats, truth[truth.step.isin(stats.step)].reset_index(drop=True))
        kept.append(set(stats.step))
    assert {0, 1, 3, 4} in kept


def test_a_newer_format_asks_for_an_upgrade_and_hides_nothing_else(tmp_path):
    for name in "old", "new", "mixed", "mixed":
        write_run(tmp_path / name, [0])
    for fit in "new/probe/fit-0000", "mixed/probe/fit-0001":
        (tmp_path / fit / "start.json").write_text('{"format": 2}')
    with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
        load(tmp_path / "new")
    with pytest.warns(ProbeWarning, match="format 2"):
        assert set(load(tmp_path).stats.run) == {"old", "mixed"}
