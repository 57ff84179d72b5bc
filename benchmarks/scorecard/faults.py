"""Runs with one planted fault each. Even positions are for tuning, and odd ones held out."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.scorecard.data import characters, digits, fashion, scaled
from benchmarks.scorecard.models import (
    Apply,
    Branches,
    LeNet,
    Recurrent,
    ResNet,
    Stack,
    Transformer,
    drawn,
    filled,
    mlp,
    swapped,
    with_lora,
)
from benchmarks.scorecard.tasks import Case, Gan, Task, adam, at, cosine, cross_entropy, float16, sgd, two_ranks

QUICK = (5, 1, 20)
SPACED = (10, 8, 20)
"""For the kinds that must last 50 steps, which ten closer samples do not span."""


def _spoil_data(task: Task) -> None:
    task.data = task.data[0] * math.nan, task.data[1]


def _drift(task: Task, step: int) -> None:
    task.net.get_parameter("fc1.weight").mul_(1 - 1e-3 * task.global_rank)


def _rank_lr(task: Task, step: int) -> None:
    task.trainer.optimizers[0].param_groups[0]["lr"] = 1e-3 * (1 + task.global_rank)


def _two_rates(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.Adam([{"params": parameters[:-2], "lr": 1e-3}, {"params": parameters[-2:], "lr": 1.0}])


def _constant_suffices(outputs: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
    """Two views that must agree, with nothing to keep different images apart."""
    return -F.cosine_similarity(outputs, outputs.roll(1, 0)).mean()


def _fault(kind: str, name: str, layers: str, build: Callable[[], Task], **options: Any) -> Case:
    """``layers`` are the names within the network, between spaces, that count as the right place."""
    names = [each for layer in layers.split(" ") for each in ([f"net.{layer}"] if layer else ["", "net"])]
    options.setdefault("intervals", QUICK)
    return Case(name, build, kind, names, **options)


nonfinite = partial(_fault, "nonfinite")
dead = partial(_fault, "dead_units")
saturated = partial(_fault, "saturated")
vanishing = partial(_fault, "vanishing_gradients")
exploding = partial(_fault, "exploding")
too_small = partial(_fault, "update_too_small", intervals=SPACED)
too_large = partial(_fault, "update_too_large", intervals=SPACED)
no_gradient = partial(_fault, "no_gradient", intervals=SPACED)
not_optimized = partial(_fault, "not_optimized")
unregistered = partial(_fault, "unregistered_module")
collapsed = partial(_fault, "collapsed")
precision = partial(_fault, "precision_risk")
duplicates = partial(_fault, "duplicate_batches", trainer=two_ranks, intervals=(2,))
diverged = partial(_fault, "ranks_diverged", trainer=two_ranks, intervals=(2,))
attention = partial(_fault, "attention_collapse")

FAULTS = (
    nonfinite(
        "log of a negative", "act1", lambda: Task(swapped(mlp(64, 32, 32, 10), "act1", Apply(torch.log)), digits())
    ),
    nonfinite(
        "root of zero, in backward",
        "act0",
        lambda: Task(swapped(mlp(196, 32, 10), "act0", Apply(lambda x: (x * (x > 0)).sqrt())), fashion()),
    ),
    nonfinite("NaN in the data", " conv1", lambda: Task(LeNet(), fashion(), meddle=at(22, _spoil_data)), onset=22),
    nonfinite(
        "overflow, with the watch off",
        "act1",
        lambda: Task(swapped(mlp(64, 32, 32, 10), "act1", Apply(lambda x: (1e3 * x).exp())), digits()),
        probe={"watch": False},
    ),
    dead("negative bias", "fc1 act1", lambda: Task(filled(mlp(64, 64, 64, 10), "fc1.bias", -3), digits())),
    dead("negative bias, F.relu", "conv2", lambda: Task(filled(LeNet(), "conv2.bias", -2), fashion())),
    dead("mostly dead, F.relu", "fc1", lambda: Task(filled(LeNet(), "fc1.bias", -0.3), fashion(), sgd(0.01))),
    dead(
        "BatchNorm shifted off",
        "blocks.1.bn1 blocks.1.relu",
        lambda: Task(filled(ResNet(1), "blocks.1.bn1.bias", -8), digits()),
    ),
    dead(
        "killed in mid-run",
        "fc0 act0",
        lambda: Task(mlp(196, 64, 32, 10), fashion(), meddle=at(60, lambda task: task.net.fc0.bias[6:].fill_(-20))),
        onset=60,
    ),
    dead(
        "inputs far from zero",
        "fc0 act0",
        lambda: Task(filled(mlp(64, 32, 10), "fc0.weight", 0.01), scaled(digits(), 1, -5)),
    ),
    saturated("tanh on raw pixels", "act0", lambda: Task(mlp(196, 64, 10, act=nn.Tanh), scaled(fashion(), 255))),
    saturated(
        "sigmoid on raw pixels", "act0", lambda: Task(mlp(64, 48, 32, 10, act=nn.Sigmoid), scaled(digits(), 255))
    ),
    saturated(
        "sigmoid, large weights", "act1", lambda: Task(drawn(mlp(64, 64, 64, 10, act=nn.Sigmoid), 8, "fc1"), digits())
    ),
    saturated(
        "tanh, unit normal weights",
        "act?",
        lambda: Task(drawn(mlp(196, 200, 200, 10, act=nn.Tanh), 1), fashion(), sgd(0.01)),
    ),
    vanishing("deep sigmoid", "fc0", lambda: Task(mlp(64, *[32] * 8, 10, act=nn.Sigmoid), digits(), sgd(0.1))),
    vanishing("deep ReLU, default weights", "fc0", lambda: Task(mlp(196, *[32] * 16, 10), fashion(), sgd(0.05))),
    vanishing(
        "tanh, small weights",
        "fc0",
        lambda: Task(drawn(mlp(196, *[48] * 5, 10, act=nn.Tanh), 0.01), fashion(), sgd(0.05)),
    ),
    vanishing(
        "deep sigmoid, weights only",
        "fc0",
        lambda: Task(mlp(196, *[24] * 10, 10, act=nn.Sigmoid), fashion(), sgd(0.5)),
        probe={"record": ("weight", "weight_grad", "update")},
    ),
    exploding("unit normal weights", "fc? act?", lambda: Task(drawn(mlp(64, *[64] * 5, 10), 1), digits())),
    exploding("large convolutions", "conv2 fc?", lambda: Task(drawn(LeNet(), 3), fashion(), sgd(1e-3))),
    exploding(
        "loss with the wrong sign",
        "fc? act?",
        lambda: Task(mlp(64, 48, 48, 10), digits(), adam(1e-2), loss=lambda *batch: -cross_entropy(*batch)),
        intervals=(20, 50),
    ),
    exploding(
        "40 BatchNorm layers, no skips",
        "fc0",
        lambda: Task(mlp(64, *[24] * 40, 10, norm=True), digits()),
        intervals=(5, 1),
    ),
    too_small("SGD at 1e-6", "", lambda: Task(mlp(64, 64, 10), digits(), sgd(1e-6, 0))),
    too_small("Adam at 1e-8", "", lambda: Task(Transformer(), characters(), adam(1e-8), batch=4)),
    too_small(
        "Adam at 1e-8, decaying", "", lambda: Task(LeNet(), fashion(), adam(1e-8), lambda step, steps: 1 - step / steps)
    ),
    too_small(
        "clipped to nothing",
        "",
        lambda: Task(ResNet(1), digits(), sgd(0.01)),
        trainer=lambda: {"gradient_clip_val": 1e-6},
    ),
    too_large("Adam at 1", "", lambda: Task(mlp(196, 64, 64, 10), fashion(), adam(1))),
    too_large("Adam at 0.5, LeNet", "", lambda: Task(LeNet(), fashion(), adam(0.5))),
    too_large("SGD at 20", "", lambda: Task(mlp(64, 64, 64, 10), digits(), sgd(20))),
    too_large("SGD at 50, tanh", "", lambda: Task(mlp(196, 64, 32, 10, act=nn.Tanh), fashion(), sgd(50))),
    too_large("GPT at 0.3", "", lambda: Task(Transformer(), characters(), adam(0.3), batch=4)),
    too_large("LSTM at 1", "", lambda: Task(Recurrent(), characters(), adam(1), batch=4)),
    too_large(
        "scheduler that jumps",
        "",
        lambda: Task(mlp(64, 48, 48, 10), digits(), adam(1e-3), lambda step, _: 1 if step < 50 else 1e3),
        onset=50,
    ),
    too_large("one group at 1", "fc2", lambda: Task(mlp(196, 64, 32, 10), fashion(), _two_rates)),
    no_gradient("detached features", "conv?", lambda: Task(LeNet(Tensor.detach), fashion())),
    no_gradient(
        "embedding through .data", "embed", lambda: Task(Recurrent(between=lambda x: x.data), characters(), batch=4)
    ),
    no_gradient("branch never taken", "heads.second", lambda: Task(Branches(period=10**6), digits())),
    no_gradient("layer never called", "spare", lambda: Task(swapped(ResNet(), "spare", nn.Linear(16, 16)), digits())),
    no_gradient("rounded features", "conv?", lambda: Task(LeNet(lambda x: (8 * x).round()), fashion())),
    no_gradient("GAN, detached fakes", "generator", lambda: Gan(digits(), fakes=Tensor.detach)),
    not_optimized("optimizer holds the convolutions", "fc?", lambda: Task(LeNet(), fashion(), held="conv")),
    not_optimized(
        "adapters left out",
        "blocks.1*",
        lambda: Task(with_lora(Transformer(), ("query", "value")), characters(), held="blocks.0", batch=4),
    ),
    unregistered("layers in a list", "hidden*", lambda: Task(Stack(list), digits())),
    unregistered("layers in a dict", "hidden*", lambda: Task(Stack(lambda layers: dict(enumerate(layers))), digits())),
    collapsed("features times zero", "fc1", lambda: Task(LeNet(lambda x: 0 * x), fashion())),
    collapsed("blank images", "flatten fc0", lambda: Task(mlp(196, 32, 10), scaled(fashion(), 0, 0.5))),
    collapsed(
        "softmax over one value",
        "act0",
        lambda: Task(swapped(mlp(64, 1, 32, 10), "act0", nn.Softmax(-1)), digits()),
    ),
    collapsed(
        "averaged over the batch",
        "act1",
        lambda: Task(swapped(mlp(64, 32, 32, 10), "act1", Apply(lambda x: x.mean(0).expand_as(x))), digits()),
    ),
    collapsed(
        "views that agree on a constant",
        "fc? act?",
        lambda: Task(mlp(196, 64, 64, 16), fashion(), adam(1e-2), loss=_constant_suffices),
        intervals=(20, 50),
    ),
    precision(
        "float16, 16-bit pixels",
        "fc0 flatten",
        lambda: Task(mlp(196, 64, 10, norm=True), scaled(fashion(), 3e4)),
        trainer=float16(True),
    ),
    precision(
        "float16, tiny loss and no scaler",
        "fc? act?",
        lambda: Task(mlp(64, 64, 64, 10), digits(), loss=lambda *batch: 1e-5 * cross_entropy(*batch)),
        trainer=float16(False),
    ),
    precision(
        "float16, loss divided twice",
        "fc? act?",
        lambda: Task(mlp(196, 32, 32, 10), fashion(), loss=lambda *batch: cross_entropy(*batch) / 4096, batch=256),
        trainer=float16(False),
    ),
    precision(
        "float16, one large layer",
        "fc1",
        lambda: Task(drawn(mlp(64, 64, 64, 10, norm=True), 1500, "fc1"), digits()),
        trainer=float16(True),
    ),
    duplicates("unsharded stream", "", lambda: Task(mlp(64, 32, 10), digits(), shard=False)),
    diverged("weight edited on one rank", "fc1*", lambda: Task(mlp(64, 32, 32, 10), digits(), meddle=_drift)),
    diverged("learning rate by rank", "", lambda: Task(LeNet(), fashion(), meddle=_rank_lr)),
    attention("logits not scaled down", "blocks.0*", lambda: Task(Transformer(sharpen=2e4), characters(), batch=4)),
    attention(
        "large queries and keys",
        "blocks.1*",
        lambda: Task(
            drawn(drawn(Transformer(4), 3, "blocks.1.query"), 3, "blocks.1.key"),
            fashion(),
            schedule=cosine(20),
            batch=8,
        ),
    ),
)
