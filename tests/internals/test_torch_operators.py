"""What the NaN trace and the attention tap rely on in torch."""

import pytest
import torch
from torch import nn

from lightning_probe.internals import torch as private


def test_foreach_norm_sums_in_the_wider_type():
    [norm] = private.foreach_norm([torch.full((4,), 60_000, dtype=torch.float16)], torch.float32)
    assert norm.item() == 120_000


def test_edits_are_counted_through_views():
    tensor = torch.zeros(3)
    before = private.edit_count(tensor)
    tensor[1:].add_(1)
    assert private.edit_count(tensor) > before
    with torch.inference_mode():
        assert private.edit_count(torch.zeros(3)) == 0


def test_the_buffer_table_is_the_modules_own():
    module, mean = nn.BatchNorm1d(2), torch.ones(2)
    private.buffer_table(module)["running_mean"] = mean
    assert module.running_mean is mean


def test_a_mode_sees_arguments_by_name_and_the_node_in_backward():
    seen = []

    def run(operator, args, kwargs):
        roles = [(name, *rest) for name, _, *rest in private.operator_arguments(operator, args, kwargs)]
        seen.append((str(operator), private.running_node(), roles))
        return operator(*args, **kwargs)

    x, out = torch.ones((), requires_grad=True), torch.ones(())
    y = x.sin()
    with private.OperatorMode(run):
        torch.neg(out.exp_(), out=out)
        y.backward()
    assert seen[0] == ("aten.exp_.default", None, [("self", True, False)])
    assert seen[1] == ("aten.neg.out", None, [("self", False, False), ("out", True, True)])
    assert ("aten.cos.default", y.grad_fn, [("self", False, False)]) in seen


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_listener_hears_a_composite_operator_until_it_is_stopped(mode):
    heard = []
    stop = private.listen_to_operator("linear", lambda *args: heard.append(len(args)))
    with mode():
        try:
            result = nn.functional.linear(torch.ones(2), torch.ones(1, 2))
        finally:
            stop()
        nn.functional.linear(torch.ones(2), torch.ones(1, 2))
    assert (heard, result.item()) == ([2], 2)
