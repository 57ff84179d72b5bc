"""Real data that needs no download."""

import gzip
import os
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_diabetes, load_digits
from torch import Tensor

Data = tuple[Tensor, Tensor]
FASHION_MNIST = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
PROSE = " ".join(" ".join(topics.values()).split())
VOCABULARY = 2000


@cache
def digits() -> Data:
    """8x8 handwritten digits, from 0 to 1."""
    images, labels = load_digits(return_X_y=True)
    return torch.tensor(images / 16, dtype=torch.float32).view(-1, 1, 8, 8), torch.tensor(labels)


@cache
def fashion() -> Data:
    """10,000 Fashion-MNIST images at 14x14, from 0 to 1."""

    def read(name: str, header: int) -> Tensor:
        return torch.tensor(
            np.frombuffer(gzip.decompress((FASHION_MNIST / name).read_bytes()), np.uint8, offset=header)
        )

    images = read("t10k-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28) / 255
    return F.avg_pool2d(images, 2), read("t10k-labels-idx1-ubyte.gz", 8).long()


def colour_fashion() -> Data:
    """The same at 32x32 in three channels, for backbones that were trained on photographs."""
    images, labels = fashion()
    return F.interpolate(images[:2000] * 3 - 1, 32).expand(-1, 3, -1, -1), labels[:2000]


def scaled(data: Data, factor: float, shift: float = 0.0) -> Data:
    """The data with its inputs on another scale."""
    return data[0] * factor + shift, data[1]


def diabetes(factor: float = 1.0) -> Data:
    """A regression whose targets lie between 25 and 346, times ``factor``."""
    features, targets = load_diabetes(return_X_y=True)
    return torch.tensor(features * 20, dtype=torch.float32), torch.tensor(targets * factor, dtype=torch.float32)[
        :, None
    ]


def next_tokens(tokens: Tensor, length: int) -> Data:
    """Windows of the text, and each one shifted by a token."""
    windows = tokens.unfold(0, length + 1, length)
    return windows[:, :-1], windows[:, 1:]


@cache
def characters() -> Data:
    """Python's language reference, as 128 ASCII codes."""
    return next_tokens(torch.tensor(list(PROSE.encode("ascii", "ignore"))), 24)


@cache
def words() -> Data:
    """Four words of that text and the next. Most of the vocabulary is rare."""
    _, ids, counts = np.unique(PROSE.lower().split(), return_inverse=True, return_counts=True)
    ranks = np.argsort(np.argsort(-counts, kind="stable"))
    context, following = next_tokens(torch.tensor(np.minimum(ranks[ids], VOCABULARY - 1)), 4)
    return context, following[:, -1]
