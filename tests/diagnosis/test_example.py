import re
import sys

from examples import broken_run
from lightning_probe import load
from tests.diagnosis.training import found


def test_the_broken_run_has_its_finding_and_the_fixed_one_learns(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["broken_run.py", "--log-dir", str(tmp_path)])
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # So that the example's seeding is undone afterwards.
    broken_run.main()
    assert found(load(tmp_path / "broken").findings) == [("vanishing_gradients", "layers.0")]
    assert load(tmp_path / "fixed").findings == []
    broken, fixed = map(int, re.findall(r"run: (\d+)%", capsys.readouterr().out))
    assert broken < 20 < 70 < fixed
