import shlex
import sys

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from examples import demo
from lightning_probe import load


def test_the_demo_fills_one_tensorboard_run_and_says_how_to_open_it(tmp_path, monkeypatch, capsys):
    log_dir = tmp_path / "my logs"
    monkeypatch.setattr(sys, "argv", ["demo.py", "--epochs", "2", "--log-dir", str(log_dir)])
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # So that the demo's seeding is undone afterwards.
    demo.main()
    command = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert command == [sys.executable, "-m", "tensorboard.main", "--logdir", str(log_dir)]

    (events,) = log_dir.rglob("events.*")
    cards = EventAccumulator(str(events.parent), size_guidance={"tensors": 0})
    cards.Reload()
    assert {"train_loss", "val_accuracy", "probe/grad_norm"} <= set(cards.PluginTagToContent("scalars"))
    assert [event.step for event in cards.Tensors("~probe.activation.histogram/features.2")] == [0, 20, 40]
    kinds = {tag.split("/")[0].rpartition(".")[2] for tag in cards.PluginTagToContent("images")}
    assert kinds == {"input", "features", "kernels"}
    assert load(log_dir).findings == []


def test_missing_fashion_mnist_says_where_to_get_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["demo.py", "--fashion-mnist", str(tmp_path)])
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    with pytest.raises(SystemExit):
        demo.main()
    assert "apt install dataset-fashion-mnist" in capsys.readouterr().err
