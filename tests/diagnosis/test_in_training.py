"""What becomes of a finding in a real fit."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_probe import ActivationProbe, Finding, Probe, ProbeWarning, load
from tests.diagnosis.training import Net, Task, edited, found, mlp, sgd, train
from tests.harness import trainer_for

DEAD = [("dead_units", "net.b")]


def dead():
    return edited(Net(), b__bias=lambda bias: bias.fill_(-9))


def test_a_finding_is_told_once_and_stored(tmp_path, capfd):
    probe = ActivationProbe(every_n_steps=1, images=False)
    trainer = trainer_for(tmp_path, probe, max_steps=20, logger=TensorBoardLogger(tmp_path))
    trainer.fit(Task(dead()))
    assert found(probe.findings) == DEAD
    assert load(trainer.logger.log_dir).findings == probe.findings
    assert "".join(capfd.readouterr()).count("dead_units in net.b") == 1


def test_a_resumed_run_keeps_its_finding_and_does_not_repeat_it(tmp_path, capfd):
    trainer, first = train(tmp_path, dead)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    torch.load(tmp_path / "last.ckpt", weights_only=True)
    capfd.readouterr()
    _, second = train(tmp_path, dead, steps=50, checkpoint=tmp_path / "last.ckpt")
    assert found(second.findings) == DEAD
    assert second.findings == first.findings == load(tmp_path).findings
    assert "dead_units in net.b" not in "".join(capfd.readouterr())


def test_a_run_resumed_after_its_decay_is_not_too_slow(tmp_path):
    class Decayed(Task):
        def on_train_batch_start(self, batch, batch_idx):
            self.trainer.optimizers[0].param_groups[0]["lr"] = 0.1 if self.global_step < 40 else 1e-9

    trainer, _ = train(tmp_path, lambda: Decayed(mlp(), sgd(0.1)), steps=44)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    _, probe = train(tmp_path, lambda: Decayed(mlp(), sgd(0.1)), steps=110, checkpoint=tmp_path / "last.ckpt")
    assert probe.findings == []


@pytest.mark.parametrize(("kind", "stops"), [("dead_units", True), ("saturated", False)])
def test_only_the_chosen_kinds_stop_training(tmp_path, kind, stops):
    trainer, probe = train(tmp_path, dead, steps=30, stop_on=kind)
    assert found(probe.findings) == DEAD
    assert trainer.global_step == (probe.findings[0].step + 1 if stops else 30)


def test_a_user_s_rule_reports_once_and_can_stop_training(tmp_path):
    def third_sample(samples):
        if len(samples) >= 3:
            rows = samples[-1].rows
            size = rows.stats["count"][rows.index["weight", "net.0.weight"]]
            yield Finding("third", "net.0", np.int64(samples[-1].step), "Seen.", details={"size": size})

    trainer, probe = train(tmp_path, mlp, rules=[third_sample])
    assert probe.findings == load(tmp_path).findings == [Finding("third", "net.0", 4, "Seen.", "", {"size": 256})]
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    torch.load(tmp_path / "last.ckpt", weights_only=True)
    assert train(tmp_path / "stopped", mlp, rules=[third_sample], stop_on="third")[0].global_step == 5


def test_a_rule_may_return_one_finding_or_none(tmp_path):
    finding = Finding("second", "", 2, "Seen.")
    _, probe = train(tmp_path, mlp, steps=6, rules=[lambda samples: finding if len(samples) == 2 else None])
    assert probe.findings == [finding]


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (lambda samples: 1 / 0, "ZeroDivision"),
        (lambda samples: ["x"], "'x'.*Finding"),
        (lambda samples: True, "True.*Finding"),
        (lambda samples: [Finding("own", "a", 0, 1.5)], "message is 1.5"),
        (lambda samples: [Finding("own", None, 0, "Seen.")], "name is None"),
        (lambda samples: [Finding("own", "a", "Seen.", 0)], "step is 'Seen.'"),
        (lambda samples: [Finding("own", "a", 0, "Seen.", {"size": 1})], "fix is"),
        (lambda samples: [Finding("own", "a", 0, "Seen.", details=[1])], "details is"),
        (lambda samples: [Finding("own", "a", 0, "Seen.", details={"a": object()})], "details.*JSON"),
    ],
)
def test_a_broken_rule_costs_one_warning_and_no_finding(tmp_path, rule, cause):
    with pytest.warns(ProbeWarning, match=cause) as told:
        _, probe = train(tmp_path, dead, rules=[rule])
    assert sum(warning.category is ProbeWarning for warning in told) == 1
    assert found(probe.findings) == DEAD


def regression(lr):
    return Task(mlp(8, 4), sgd(lr), loss=lambda out, labels: F.mse_loss(out, F.one_hot(labels, 4).float()))


@pytest.mark.parametrize(("lr", "interval"), [(100, 50), (100, 1), (1e5, 50), (1e20, 50)])
def test_a_divergence_is_one_finding_that_blames_the_rate(tmp_path, lr, interval):
    _, probe = train(tmp_path, lambda: regression(lr), 30, every_n_steps=interval)
    (finding,) = probe.findings
    assert not np.isfinite(load(tmp_path).steps.grad_norm.iloc[-1])
    assert (finding.kind, finding.name, finding.details["diverged"]) == ("nonfinite", "", True)
    assert "diverged" in finding.message
    assert "Lower the learning rate" in finding.fix


def test_a_plain_loop_that_diverges_gets_one_finding(tmp_path):
    net = mlp(8, 16, 1)
    optimizer = torch.optim.SGD(net.parameters(), 10)
    with Probe(net, optimizer, log_dir=tmp_path, images=False) as probe:
        for _ in range(20):
            optimizer.zero_grad()
            F.mse_loss(net(torch.randn(32, 8)), torch.randn(32, 1)).backward()
            optimizer.step()
    assert [finding.details.get("diverged") for finding in probe.findings] == [True]


def test_a_plain_loop_gets_the_same_finding(tmp_path):
    net = dead()
    optimizer = torch.optim.Adam(net.parameters())
    with Probe(net, optimizer, log_dir=tmp_path, every_n_steps=1, images=False) as probe:
        for _ in range(12):
            optimizer.zero_grad()
            F.cross_entropy(net(torch.randn(32, 8)), torch.randint(4, (32,))).backward()
            optimizer.step()
    assert found(probe.findings) == [("dead_units", "b")]


class Drifting(Task):
    def on_train_batch_start(self, batch, batch_idx):
        self.net[2].weight.data.mul_(1 - 1e-3 * self.global_rank)


@pytest.mark.parametrize(
    ("task", "shard", "expected"),
    [
        (Task, True, []),
        (Task, False, [("duplicate_batches", "")]),
        (Drifting, True, [("ranks_diverged", "net.2")]),
    ],
)
def test_two_ranks_are_compared_and_stop_together(tmp_path, task, shard, expected):
    kinds = ["duplicate_batches", "ranks_diverged"]
    train(tmp_path, lambda: task(mlp(), shard=shard), 8, lambda: {"strategy": "ddp_fork", "devices": 2}, stop_on=kinds)
    run = load(tmp_path)
    assert found(run.findings) == expected
    assert run.steps.step.max() == (run.findings[0].step if expected else 7)
