"""A wheel, and a git URL, each install outside the checkout and run the main job."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
JOB = """
import lightning as L
from lightning.pytorch.demos.boring_classes import BoringModel
import lightning_probe
from lightning_probe.cli import main

L.Trainer(callbacks=[lightning_probe.ActivationProbe()], max_steps=2, accelerator="cpu").fit(BoringModel())
print(lightning_probe.__file__, len(lightning_probe.load("lightning_logs").stats))
main(["report", "lightning_logs", "-o", "report.html"])
"""


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs(source, tmp_path):
    if source == "wheel":
        python("-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        requirement = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    site = tmp_path / "site"
    python("-m", "pip", "install", "-q", "--no-deps", "--target", site, requirement)

    output = python("-c", JOB, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert f"{site / 'lightning_probe' / '__init__.py'} 8" in output
    assert "layer.weight" in (tmp_path / "report.html").read_text()
    assert "ProbePlugin" in next(site.glob("*.dist-info/entry_points.txt")).read_text()
