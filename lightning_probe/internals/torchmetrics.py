"""Private attributes of torchmetrics, whose own merge takes three collectives a state and hangs if a rank lacks one."""

from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_min, dim_zero_sum

State = dict[str, Any]


def unsynced_copy(metric: Any) -> Metric:
    """An empty copy of ``metric`` that never talks to other ranks."""
    copy: Metric = metric.clone()
    copy.sync_on_compute = copy.dist_sync_on_step = False
    copy.reset()
    copy._to_sync = False
    return copy


def state_of(metric: Metric) -> State:
    """The metric's states, on the host."""
    return apply_to_collection(metric.metric_state, Tensor, Tensor.cpu)


def merge_states(metric: Any, states: list[State]) -> list[State]:
    """``states`` as one if they may be combined in any grouping, which a mean may not."""
    grouping_free = (dim_zero_sum, dim_zero_max, dim_zero_min, dim_zero_cat)
    return [_reduced(metric, states)] if all(how in grouping_free for how in metric._reductions.values()) else states


def compute_from(metric: Any, states: list[State]) -> Any:
    """What ``metric`` would compute if ranks with these states had synchronised."""
    copy = unsynced_copy(metric).cpu()
    for name, value in (states[0] if len(states) == 1 else _reduced(metric, states)).items():
        setattr(copy, name, value)
    copy._update_count = 1
    return copy.compute()


def _reduced(metric: Metric, states: list[State]) -> State:
    merged: State = {}
    for name, how in metric._reductions.items():
        values = [state[name] for state in states]
        if isinstance(values[0], list):
            merged[name] = [item for value in values for item in value]
        elif how is dim_zero_cat:
            merged[name] = dim_zero_cat(values)
        else:
            merged[name] = how(torch.stack(values)) if callable(how) else torch.stack(values)
    return merged
