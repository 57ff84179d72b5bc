"""The models and batches that are timed. The kernels were tuned on the first three only."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import lightning.pytorch as pl
import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional as F

Built = tuple[nn.Module, Tensor, Tensor]
"""A network, its input and the target classes."""


@dataclass(frozen=True)
class Workload:
    """``hooks_share`` is the most that a sample may cost, as a share of the ``add_histogram`` hooks."""

    title: str
    build: Callable[[], Built]
    hooks_share: float = 1 / 25
    precision: Literal["32-true", "bf16-mixed"] = "32-true"
    channels_last: bool = False
    compiled: bool = False
    ranks: int = 1
    cuda_only: bool = False

    def prepare(self, device: str) -> Built:
        """Build it on ``device``, the same each time."""
        torch.manual_seed(0)
        network, inputs, targets = self.build()
        network, inputs, targets = network.to(device), inputs.to(device), targets.to(device)
        if self.channels_last:
            network.to(memory_format=torch.channels_last)
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        return network, inputs, targets


class Task(pl.LightningModule):
    """Trains a copy of a network that shares the original's weights, so that all rivals use the same memory."""

    def __init__(self, network: nn.Module, compiled: bool = False) -> None:
        super().__init__()
        self.network = copy.deepcopy(network, {id(p): nn.Parameter(p.detach()) for p in network.parameters()})
        if compiled:
            self.network.compile()

    def training_step(self, batch: tuple[Tensor, Tensor], _: int) -> Tensor:
        output = self.network(batch[0])
        return F.cross_entropy(getattr(output, "logits", output).flatten(0, -2), batch[1].flatten())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-3)

    def on_train_batch_end(self, *_: Any) -> None:
        self.zero_grad()  # Otherwise every waiting rival would hold a set of gradients.


class _Recurrent(nn.Module):
    def __init__(self, words: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True)
        self.head = nn.Linear(width, words)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(self.lstm(self.embedding(tokens))[0])
        return logits


def _images(network: nn.Module, batch: int, side: int) -> Built:
    return network, torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))


def _tokens(network: nn.Module, words: int, batch: int, length: int) -> Built:
    return network, torch.randint(words, (batch, length)), torch.randint(words, (batch, length))


def _resnet18() -> Built:
    return _images(torchvision.models.resnet18(), 32, 96)


def _gpt2(layers: int = 4, width: int = 256, words: int = 8192, batch: int = 8, length: int = 128) -> Built:
    from transformers import GPT2Config, GPT2LMHeadModel  # Slow to import, and most parts do without it.

    sizes = {"n_layer": layers, "n_embd": width, "n_head": width // 64, "vocab_size": words, "n_positions": length}
    config = GPT2Config.from_dict(sizes | {"use_cache": False, "bos_token_id": 0, "eos_token_id": 0})
    return _tokens(GPT2LMHeadModel(config), words, batch, length)


def mlp(modules: int = 300) -> Built:
    """Linear layers and ReLUs in turn, initialised so that the signal reaches the end."""
    layers: list[nn.Module] = []
    for _ in range(modules // 2):
        linear = nn.Linear(64, 64)
        nn.init.orthogonal_(linear.weight, gain=2**0.5)
        layers += linear, nn.ReLU()
    return nn.Sequential(*layers), torch.randn(64, 64), torch.randint(64, (64,))


WORKLOADS = {
    "resnet18": Workload("ResNet-18, 32x3x96x96", _resnet18),
    "gpt2": Workload("GPT-2, 4 layers x 256, 8x128 tokens", _gpt2),
    "mlp": Workload("MLP, 300 modules x 64", mlp, hooks_share=1 / 12),
    "vit": Workload(
        "ViT, 6 layers x 384, 8x3x96x96",
        lambda: _images(torchvision.models.VisionTransformer(96, 16, 6, 6, 384, 1536), 8, 96),
    ),
    "lstm": Workload("LSTM, 2 layers x 512, 16x32 tokens", lambda: _tokens(_Recurrent(4096, 512), 4096, 16, 32)),
    "decoder": Workload("Decoder, 110M parameters, 1x64 tokens", partial(_gpt2, 12, 768, 32_768, 1, 64)),
    "bf16": Workload("GPT-2 as above, bf16-mixed", _gpt2, precision="bf16-mixed"),
    "channels_last": Workload("ResNet-18 as above, channels-last", _resnet18, channels_last=True),
    "compiled": Workload("GPT-2 as above, compiled", _gpt2, compiled=True),
    "ddp": Workload("GPT-2, 4x128 tokens on each of 2 DDP ranks", partial(_gpt2, batch=4), ranks=2),
    "resnet50": Workload(
        "ResNet-50, 64x3x224x224", lambda: _images(torchvision.models.resnet50(), 64, 224), cuda_only=True
    ),
    "gpt2_small": Workload("GPT-2 small, 4x1024 tokens", partial(_gpt2, 12, 768, 50_257, 4, 1024), cuda_only=True),
}
