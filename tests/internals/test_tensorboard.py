from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter

from lightning_probe.internals.tensorboard import add_summary


def test_a_summary_is_written_even_after_the_logger_closed_its_writer(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.close()
        add_summary(writer, Summary(value=[Summary.Value(tag="a", simple_value=2)]), 7)
    assert [(event.step, event.value) for event in EventAccumulator(str(tmp_path)).Reload().Scalars("a")] == [(7, 2)]
