"""Three forms of one contract, ``Fold``: plain PyTorch, Numba for the CPU and Triton for CUDA."""

from collections.abc import Sequence

from lightning_probe.summary.kernels import plain
from lightning_probe.summary.tally import Fold


def fold(jobs: Sequence[Fold]) -> None:
    """Do jobs of one device and dtype, no two of which share a buffer."""
    plain.fold(jobs)
