import re
from pathlib import Path

import numpy as np
from PIL import Image

from tests.store.samples import write_run

DOCS = Path(__file__).parents[2] / "docs"


def run_examples(page):
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)), names)
    return names


def test_the_examples_of_load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_run("lightning_logs/version_0", [0, 10], prefix="features")
    names = run_examples("stored-runs.md")
    stats = names["one"].series("activation", "features.0").iloc[-1]
    assert len(names["table"]) == len(names["run"].stats) == 60
    assert names["octave_edges"][-2] <= stats["absmax"] < names["octave_edges"][-1]
    centres = (names["edges"][1:] + names["edges"][:-1]) / 2
    assert abs(np.average(centres, weights=names["row"]["counts"]) - stats["mean"]) < 0.05


def test_the_example_of_pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples("tensorboard.md")
    assert all(np.asarray(Image.open(name)).std() > 20 for name in ("features.png", "kernels.png"))
