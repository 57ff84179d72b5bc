"""Held-out cases that were written after the rules, and have influenced none. One that does must move to tuning."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.scorecard import faults
from benchmarks.scorecard.data import characters, diabetes, digits, fashion, scaled, words
from benchmarks.scorecard.models import (
    Apply,
    LeNet,
    Recurrent,
    ResNet,
    Transformer,
    bag_of_words,
    drawn,
    filled,
    frozen,
    mlp,
    swapped,
)
from benchmarks.scorecard.tasks import Case, Optimize, Task, adam, at, cosine, reconstruction, sgd, squared_error


def _solved(optimize: Optimize) -> Task:
    """A linear regression that starts at its answer, on so few examples that the fit is exact."""
    inputs, targets = (part[:8] for part in diabetes())
    net = mlp(10, 1)
    with torch.no_grad():
        net.get_parameter("fc0.weight").copy_((torch.linalg.pinv(inputs) @ targets).T)
        net.get_parameter("fc0.bias").zero_()
    return Task(net, (inputs, targets), optimize, loss=squared_error)


def _even_or_odd(outputs: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
    return F.binary_cross_entropy(outputs[:, 0], (targets % 2).float())


def _smoothed(outputs: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(outputs, targets, label_smoothing=0.3)


FAULTS = (
    faults.nonfinite(
        "regression that diverges",
        "",
        lambda: Task(mlp(10, 32, 1, act=nn.GELU), diabetes(), sgd(0.5, 0), loss=squared_error),
    ),
    faults.nonfinite(
        "arcsine out of its domain",
        "act0",
        lambda: Task(swapped(mlp(196, 32, 10), "act0", Apply(lambda x: (20 * x).asin())), fashion()),
    ),
    faults.dead("stem shifted off", "stem.1 stem.2", lambda: Task(filled(ResNet(1), "stem.1.bias", -9), fashion())),
    faults.dead(
        "killed in mid-run, F.relu",
        "fc1",
        lambda: Task(LeNet(), fashion(), meddle=at(40, lambda task: task.net.fc1.bias[4:].fill_(-30))),
        onset=40,
    ),
    faults.saturated(
        "tanh on unscaled features",
        "act0",
        lambda: Task(mlp(10, 32, 1, act=nn.Tanh), scaled(diabetes(0.01), 100), loss=squared_error),
    ),
    faults.vanishing(
        "deep GELU, small weights",
        "fc0",
        lambda: Task(drawn(mlp(64, *[40] * 7, 10, act=nn.GELU), 0.02), digits(), sgd(0.1)),
    ),
    faults.exploding(
        "leaky ReLU, weights of 2",
        "fc? act?",
        lambda: Task(drawn(mlp(196, *[48] * 4, 10, act=nn.LeakyReLU), 2), fashion()),
    ),
    faults.too_small("ViT, Adam at 1e-7", "", lambda: Task(Transformer(4), fashion(), adam(1e-7), batch=8)),
    faults.too_small("GRU, SGD at 1e-5", "", lambda: Task(Recurrent(nn.GRU), characters(), sgd(1e-5, 0), batch=4)),
    faults.too_small(
        "StepLR at every batch",
        "",
        lambda: Task(LeNet(), fashion(), schedule=lambda step, _: 0.1 ** (step // 5)),
        intervals=(50, 25),
    ),
    faults.too_large("ViT, Adam at 1", "", lambda: Task(Transformer(4), fashion(), adam(1), batch=8)),
    faults.too_large(
        "RMSprop at 0.5", "", lambda: Task(mlp(64, 48, 48, 10), digits(), partial(torch.optim.RMSprop, lr=0.5))
    ),
    faults.no_gradient(
        "softmax over one logit",
        "fc1 softmax",
        lambda: Task(swapped(mlp(64, 32, 1), "softmax", nn.Softmax(-1)), digits(), loss=_even_or_odd),
    ),
    faults.no_gradient(
        "sign of the embedding", "embed", lambda: Task(Recurrent(between=torch.sign), characters(), batch=4)
    ),
    faults.not_optimized(
        "optimizer holds the head", "embed rnn", lambda: Task(Recurrent(), characters(), held="head", batch=4)
    ),
    faults.collapsed("first image for all", "fc1", lambda: Task(LeNet(lambda x: x[:1].expand_as(x)), fashion())),
)

HEALTHY = (
    Case("regression, already solved", lambda: _solved(sgd(0.01, 0))),
    Case(
        "ViT, linear probe",
        lambda: Task(frozen(Transformer(4), but=("head",)), fashion(), adam(1e-2), batch=16),
        steps=150,
    ),
    Case("mlp, RMSprop", lambda: Task(mlp(196, 64, 64, 10), fashion(), partial(torch.optim.RMSprop, lr=1e-3))),
    Case("mlp, Adadelta", lambda: Task(mlp(64, 64, 10, act=nn.SiLU), digits(), torch.optim.Adadelta)),
    Case(
        "LeNet, three tenfold drops",
        lambda: Task(LeNet(), fashion(), sgd(0.05), lambda step, _: 0.1 ** (step // 150)),
        steps=600,
    ),
    Case("plain RNN", lambda: Task(Recurrent(nn.RNN), characters(), adam(3e-3), cosine(10), batch=8), steps=150),
    Case(
        "binary classifier, sigmoid",
        lambda: Task(mlp(64, 32, 1).append(nn.Sigmoid()), digits(), adam(1e-2), loss=_even_or_odd),
    ),
    Case("ResNet, label smoothing", lambda: Task(ResNet(1), digits(), sgd(0.1), cosine(10), loss=_smoothed), steps=150),
    Case(
        "autoencoder, narrow code", lambda: Task(mlp(196, 64, 4, 64, 196, act=nn.ELU), fashion(), loss=reconstruction)
    ),
    Case("sparse embeddings, warm-up", lambda: Task(bag_of_words(), words(), sgd(1.0, 0), cosine(60)), steps=150),
)
