"""Small models of the common families."""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.scorecard.data import VOCABULARY


def mlp(*widths: int, act: Callable[[], nn.Module] = nn.ReLU, norm: bool = False) -> nn.Sequential:
    """Layers named fc0, norm0, act0, fc1 and so on."""
    net = nn.Sequential()
    net.add_module("flatten", nn.Flatten())
    for index, (before, after) in enumerate(pairwise(widths)):
        net.add_module(f"fc{index}", nn.Linear(before, after))
        if index < len(widths) - 2:
            if norm:
                net.add_module(f"norm{index}", nn.BatchNorm1d(after))
            net.add_module(f"act{index}", act())
    return net


class LeNet(nn.Module):
    """A beginner's network for 14x14 images, with F.relu. ``between`` is applied to the convolutions' result."""

    def __init__(self, between: Callable[[Tensor], Tensor] = lambda x: x) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 8, 3), nn.Conv2d(8, 16, 3)
        self.fc1, self.fc2 = nn.Linear(64, 48), nn.Linear(48, 10)
        self.between = between

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        x = F.max_pool2d(F.relu(self.conv2(x)), 2)
        return self.fc2(F.relu(self.fc1(self.between(x.flatten(1)))))


class Residual(nn.Module):
    """A ResNet block. Its convolutions keep their biases, which have no true gradient before BatchNorm."""

    def __init__(self, width: int, gain: float) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)
        nn.init.constant_(self.bn2.weight, gain)

    def forward(self, x: Tensor) -> Tensor:
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += x
        return self.relu(out)


class ResNet(nn.Module):
    """Three residual blocks, whose branches start at ``gain``."""

    def __init__(self, gain: float = 0.0) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 16, 3, 2), nn.BatchNorm2d(16), nn.ReLU(inplace=True))
        self.blocks = nn.Sequential(*(Residual(16, gain) for _ in range(3)))
        self.head = nn.Linear(16, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(x)).mean((2, 3)))


class Experts(nn.Module):
    """Each token goes to one expert. With no balancing loss, some are never chosen."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, count)
        self.experts = nn.ModuleList(mlp(width, 2 * width, width) for _ in range(count))

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        weight, choice = self.router(tokens).softmax(-1).max(-1)
        out = torch.zeros_like(tokens)
        for index in choice.unique().tolist():
            chosen = choice == index
            out[chosen] = self.experts[index](tokens[chosen]) * weight[chosen, None]
        return out.view_as(x)


class Block(nn.Module):
    """A pre-norm transformer block. ``sharpen`` multiplies the attention logits, and ``gain`` both branches."""

    def __init__(self, width: int, causal: bool, experts: int, sharpen: float, gain: float | None) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        dense = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
        self.mlp = Experts(width, experts) if experts else dense
        self.gain = 1.0 if gain is None else nn.Parameter(torch.full((width,), gain))
        self.causal, self.sharpen = causal, sharpen

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm1(x)
        q, k, v = (part(normed).unflatten(-1, (4, -1)).transpose(1, 2) for part in (self.query, self.key, self.value))
        mixed = F.scaled_dot_product_attention(q * self.sharpen, k, v, is_causal=self.causal)
        x = x + self.gain * self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.gain * self.mlp(self.norm2(x))


class Transformer(nn.Module):
    """A GPT over characters, or with ``patch`` a ViT."""

    def __init__(self, patch: int = 0, experts: int = 0, sharpen: float = 1.0, gain: float | None = None) -> None:
        super().__init__()
        width = 32
        self.embed = nn.Conv2d(1, width, patch, patch) if patch else nn.Embedding(128, width)
        self.position = nn.Parameter(0.02 * torch.randn(24, width))
        self.blocks = nn.Sequential(*(Block(width, not patch, experts, sharpen, gain) for _ in range(2)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 10 if patch else 128)
        self.patch = patch
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)

    def forward(self, x: Tensor) -> Tensor:
        x = self.embed(x).flatten(2).mT if self.patch else self.embed(x)
        x = self.norm(self.blocks(x + self.position[: x.shape[1]]))
        return self.head(x.mean(1) if self.patch else x)


class Recurrent(nn.Module):
    """A character model. ``between`` is applied to the embeddings."""

    def __init__(
        self, cell: Callable[..., nn.Module] = nn.LSTM, between: Callable[[Tensor], Tensor] = lambda x: x
    ) -> None:
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(128, 24), cell(24, 48, batch_first=True), nn.Linear(48, 128)
        self.between = between

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.rnn(self.between(self.embed(x)))[0])


def bag_of_words() -> nn.Sequential:
    """A sparse embedding table under a small classifier."""
    return nn.Sequential(nn.EmbeddingBag(VOCABULARY, 16, sparse=True), nn.Tanh(), nn.Linear(16, VOCABULARY))


class Gated(nn.Module):
    """A hidden layer under a hard gate, which saturates by design."""

    def __init__(self) -> None:
        super().__init__()
        self.value, self.selector, self.gate = nn.Linear(64, 64), nn.Linear(64, 64), nn.Sigmoid()
        self.head = nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.value(x.flatten(1)) * self.gate(200 * self.selector(x.flatten(1))))


class Branches(nn.Module):
    """A trunk with two heads, which take turns for ``period`` calls each."""

    def __init__(self, period: int) -> None:
        super().__init__()
        self.trunk, self.heads = (
            mlp(64, 48, 48),
            nn.ModuleDict({"first": nn.Linear(48, 10), "second": nn.Linear(48, 10)}),
        )
        self.period, self.calls = period, -1

    def forward(self, x: Tensor) -> Tensor:
        self.calls += 1
        return self.heads["second" if self.calls // self.period % 2 else "first"](self.trunk(x))


class Stack(nn.Module):
    """Hidden layers in whatever container ``hold`` makes."""

    def __init__(
        self, hold: Callable[[list[nn.Module]], list[nn.Module] | dict[int, nn.Module] | nn.ModuleList]
    ) -> None:
        super().__init__()
        self.hidden, self.head = hold([nn.Linear(64, 64), nn.Linear(64, 64)]), nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(F.relu(self.hidden[1](F.relu(self.hidden[0](x.flatten(1))))))


class Apply(nn.Module):
    """A function as a layer."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class Adapter(nn.Module):
    """LoRA: a frozen layer plus a low-rank branch that starts at zero."""

    def __init__(self, base: nn.Module, before: int, after: int) -> None:
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(before, 4, bias=False), nn.Linear(4, after, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


def with_lora(net: nn.Module, suffixes: tuple[str, ...]) -> nn.Module:
    """Freeze ``net``, and adapt the layers whose names end so."""
    net.requires_grad_(False)
    for name, module in list(net.named_modules()):
        if name.endswith(suffixes):
            shape = module.get_parameter("weight").shape
            before, after = shape[::-1] if isinstance(module, nn.Linear) else shape
            net.set_submodule(name, Adapter(module, before, after))
    return net


def filled(net: nn.Module, name: str, value: float) -> nn.Module:
    """``net`` with one parameter set to a constant."""
    nn.init.constant_(net.get_parameter(name), value)
    return net


def drawn(net: nn.Module, std: float, under: str = "") -> nn.Module:
    """``net`` with the matrices under a name drawn from a normal distribution."""
    for name, parameter in net.named_parameters():
        if parameter.ndim > 1 and name.startswith(under):
            nn.init.normal_(parameter, std=std)
    return net


def swapped(net: nn.Module, name: str, module: nn.Module) -> nn.Module:
    """``net`` with a module replaced or added."""
    net.set_submodule(name, module)
    return net


def frozen(net: nn.Module, *, but: tuple[str, ...]) -> nn.Module:
    """``net`` with only some parameters trainable."""
    for name, parameter in net.named_parameters():
        parameter.requires_grad_(name.startswith(but))
    return net
