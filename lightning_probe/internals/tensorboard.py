"""Private attributes of TensorBoard and of torch's writer for it."""

from typing import Any

from tensorboard.compat.proto.summary_pb2 import Summary


def add_summary(writer: Any, summary: Summary, step: int) -> None:
    """Write many values as one event. A ``SummaryWriter``'s public methods make a costly event of each."""
    writer._get_file_writer().add_summary(summary, step)
