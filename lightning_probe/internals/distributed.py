"""Private attributes of ``torch.distributed``."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset


def is_joined(replicator: nn.parallel.DistributedDataParallel) -> bool:
    """Whether ``join()`` lets the ranks take different numbers of steps."""
    return replicator._join_config.enable


def shard_offsets(tensor: DTensor) -> tuple[int, ...]:
    """Where this rank's shard starts along each dimension."""
    return compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1]


def flat_shards(model: nn.Module) -> Iterator[tuple[Tensor, torch.Size, bool, Any]]:
    """Each parameter under ``FullyShardedDataParallel``: its shape, whether it is split, and its replicas' group."""
    for wrapper in model.modules():
        if isinstance(wrapper, FullyShardedDataParallel) and (flat := wrapper._flat_param) is not None:
            sharded = wrapper.sharding_strategy is not ShardingStrategy.NO_SHARD
            parts = (
                zip(flat._params, flat._shapes, strict=True)
                if flat._params
                else [(flat, flat._unpadded_unsharded_size)]
            )
            for parameter, shape in parts:
                yield parameter, shape, sharded, getattr(wrapper, "_inter_node_pg", None)


def default_store() -> torch.distributed.Store:
    """The key-value store behind the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()
