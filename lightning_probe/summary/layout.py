"""Presents a tensor of any strides to the kernels as blocks of memory with no gap or overlap."""

from collections.abc import Iterator

from torch import Tensor

PIECE = 1 << 21
"""The most elements that are ever copied at once."""


def is_dense(tensor: Tensor) -> bool:
    """Whether some order of its dimensions makes the tensor contiguous, and its memory holds its very values."""
    if tensor.is_neg():
        return False
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def pieces(tensor: Tensor, whole_dim: int | None, limit: int = PIECE) -> Iterator[Tensor]:
    """Views of at most ``limit`` elements that cover the tensor, none of them cut along ``whole_dim``."""
    cuttable = [dim for dim, size in enumerate(tensor.shape) if size > 1 and dim != whole_dim]
    if tensor.numel() <= limit or not cuttable:
        yield tensor
        return
    dim = max(cuttable, key=tensor.stride)
    for part in tensor.split(max(1, limit * tensor.shape[dim] // tensor.numel()), dim):
        yield from pieces(part, whole_dim, limit)


def check_memory(tensor: Tensor) -> None:
    """Refuse a tensor whose storage was freed, as FSDP does between uses: reading it would end the process."""
    if not tensor.untyped_storage().nbytes():
        raise ValueError(f"expected a tensor with data, got one of shape {tuple(tensor.shape)} whose storage was freed")
