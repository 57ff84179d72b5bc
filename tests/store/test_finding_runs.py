import pytest

from lightning_probe import Finding, load
from lightning_probe.store.reader import find_runs
from lightning_probe.store.writer import RunWriter
from tests.store.samples import make_sample, write_run


@pytest.fixture
def sweep(tmp_path):
    write_run(tmp_path / "narrow" / "version_0", [0], width=4, findings=[Finding("saturated", "net.1", 0, "Stuck.")])
    write_run(tmp_path / "wide [lr=1e-3]*" / "version_0", [0, 1], width=8)
    return tmp_path


NAMES = ["narrow/version_0", "wide [lr=1e-3]*/version_0"]


def test_a_parent_or_a_list_gives_a_run_column(sweep):
    for run in load(sweep), load([sweep / name for name in NAMES]), load([sweep, sweep / NAMES[0]]):
        widths = run.stats.query("signal == 'weight' and name == 'net.0.bias'").groupby("run")["count"].max()
        assert widths.to_dict() == dict(zip(NAMES, [4, 8], strict=True))
        assert list(run.histograms("weight", "net.0.bias").run) == [NAMES[0], NAMES[1], NAMES[1]]
        assert [finding.details["run"] for finding in run.findings] == NAMES[:1]
        assert run.runs[NAMES[1]].structure.parameters[0].shape == (8, 8)
        with pytest.raises(ValueError, match=r"\.runs\[name\].*narrow/version_0"):
            run.matrix("weight", "rms")


def test_only_a_runs_own_directory_has_no_run_column(sweep, monkeypatch):
    monkeypatch.chdir(sweep / NAMES[0])
    assert "run" not in load(".").stats
    assert "run" not in load("probe/").stats
    assert set(load("..").stats.run) == set(load(["."]).stats.run) == {"version_0"}


def test_a_second_probe_is_a_run_of_its_own(tmp_path):
    write_run(tmp_path / "a", [0])
    RunWriter(f"{tmp_path}/a/probe_2", 0).write_sample(make_sample(blocks=1))
    assert load(tmp_path / "a").stats.groupby("run").size().to_dict() == {"a": 30, "a/probe_2": 10}
    assert len(load(tmp_path / "a" / "probe_2").stats) == 10


def test_a_run_inside_another_has_its_own_name(tmp_path):
    write_run(tmp_path / "a", [0])
    write_run(tmp_path / "a" / "a", [0, 1])
    assert sorted(len(run.totals) for run in load(tmp_path / "a").runs.values()) == [1, 2]
    assert len(find_runs(tmp_path / "a")) == 2


@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_runs_are_listed_with_where_to_load_them(tmp_path, scheme):
    root = f"{scheme}{tmp_path}"
    assert find_runs(f"{root}/nothing") == {}
    write_run(f"{root}/x/y", [3])
    ((name, location),) = find_runs(root).items()
    assert name == "x/y"
    assert list(load(location).totals.step) == [3]


def test_links_are_followed_by_load_alone_and_each_run_counts_once(sweep):
    (sweep / "narrow" / "outside").symlink_to(sweep)
    (sweep / "narrow" / "broken").symlink_to(sweep / "gone")
    (sweep / "narrow" / "latest").symlink_to(sweep / NAMES[0])
    assert list(find_runs(sweep / "narrow")) == ["version_0"]
    assert list(load(sweep / "narrow").runs) == [f"outside/{NAMES[1]}", "version_0"]
    assert len(load(sweep / "narrow" / "latest").stats) == 30


@pytest.mark.parametrize(
    ("path", "cause"), [("typo", "does not exist"), ("notes.txt", "is a file"), ("empty", "holds no stored run")]
)
def test_a_wrong_path_names_the_cause(tmp_path, path, cause):
    (tmp_path / "notes.txt").touch()
    (tmp_path / "empty" / "fit-2024").mkdir(parents=True)
    with pytest.raises(FileNotFoundError, match=f"{path} {cause}.*Expected"):
        load(tmp_path / path)


@pytest.mark.parametrize("given", [None, [], [None], 3])
def test_something_that_is_no_path_is_refused(given):
    with pytest.raises(TypeError, match="Expected a log directory"):
        load(given)
