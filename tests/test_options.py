"""Bad arguments fail in the constructor, and say what to try."""

import pickle

import pytest
import torch
from torch import nn
from torchmetrics import Accuracy, MeanMetric

from lightning_probe import ActivationProbe, Statistic


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every_n_steps": 0}, "at least 1"),
        ({"every_n_steps": 2.5}, "whole number"),
        ({"images_every_n_steps": True}, "whole number"),
        ({"images": 100}, "True or False"),
        ({"record": ["activations"]}, "Did you mean 'activation'"),
        ({"record": ()}, "at least one"),
        ({"record": None}, "some of"),
        ({"stages": "validation"}, "train, val, test"),
        ({"stop_on": "non_finite"}, "Did you mean 'nonfinite'"),
        ({"ignore": "dead"}, "some of"),
        ({"ignore": "nonfinite", "stop_on": "nonfinite"}, "in both"),
        ({"max_cards": -1}, "at least 0"),
        ({"layers": []}, "is empty"),
        ({"layers": 3}, "a name or glob"),
        ({"layers": nn.ReLU()}, "an instance of ReLU"),
        ({"layers": int}, "a class such as"),
        ({"exclude": lambda name: True}, r"function of \(name, module\)"),
        ({"rules": len}, "a list of functions"),
        ({"log_dir": 3}, "a path"),
        ({"statistics": [torch.max]}, "a dict"),
        ({"statistics": {"mean": torch.mean}}, "no built-in column"),
        ({"statistics": {"a/b": torch.mean}}, "a name like"),
        ({"statistics": {"a": MeanMetric}}, "Metric instance"),
        ({"statistics": {"a": Accuracy("binary")}}, "takes one tensor"),
        ({"statistics": {"a": Statistic(torch.max, signal="input")}}, "Add it to record"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ActivationProbe(**options)


def test_a_probe_can_be_sent_to_another_process():
    probe = ActivationProbe(["a.*", nn.Linear], "a.b", 7, "weight", False)
    copy = pickle.loads(pickle.dumps(probe))
    assert (copy.layers, copy.exclude, copy.every_n_steps, copy.signals) == (["a.*", nn.Linear], "a.b", 7, ("weight",))


@pytest.mark.parametrize("signal", ["activation", "weight"])
def test_a_statistic_for_layers_that_are_not_watched_is_an_error(signal):
    model, statistics = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), {"top": Statistic(torch.max, "1", signal)}
    ActivationProbe("1", statistics=statistics).check(model)
    with pytest.raises(ValueError, match="not watched"):
        ActivationProbe("0", statistics=statistics).check(model)
