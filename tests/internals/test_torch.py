"""Each private attribute of torch still does what the probe takes it to do.

Those for sharding and the store are tested on real processes, and those for the compiler on real graphs.
"""

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

from lightning_probe.internals import optimizers
from lightning_probe.internals import torch as private
from tests.harness import hooks


def test_unobserved_operators_pass_modes_and_autocast():
    x = torch.ones(2, 2)
    with FlopCounterMode(display=False) as counter, torch.autocast("cpu"):
        with private.unobserved():
            assert (x @ x).dtype == torch.float32
        assert counter.get_total_flops() == 0
        assert (x @ x).dtype == torch.bfloat16


def test_backward_and_transforms_are_recognised():
    seen, x = [], torch.ones(2, requires_grad=True)

    def note(value):
        seen.append((private.in_backward(), private.in_transform()))
        return value

    x.register_hook(note)
    note(x).sum().backward()
    torch.vmap(note)(x)
    assert seen == [(False, False), (True, False), (False, True)]


def test_subclasses():
    x = torch.ones(2)
    assert private.is_wrapper(TwoTensor(x, x))
    assert private.is_traceable_wrapper(TwoTensor(x, x))
    assert not private.is_wrapper(nn.Parameter(x))
    assert type(private.plain(x.as_subclass(type("Tagged", (torch.Tensor,), {})))) is torch.Tensor


def test_nodes_are_numbered_in_forward_order_and_views_know_their_base():
    x, number = torch.ones(2, requires_grad=True), private.next_sequence_nr()
    y = x * 2
    assert [private.sequence_nr(t.grad_fn) for t in (y, y[:1])] == [number, number + 1]
    assert private.view_base(y[:1]) is y


def test_the_engine_tells_backward_from_grad():
    seen, x = [], torch.ones((), requires_grad=True)
    undo = private.wrap_autograd_engine(lambda run: lambda *a, **k: seen.append(k["accumulate_grad"]) or run(*a, **k))
    x.backward()
    torch.autograd.grad(x * 2, x)
    undo()
    x.backward()
    assert seen == [True, False]


def test_someone_elses_process_wide_hook_outlives_the_stand_in_table():
    calls, before = [], hooks()
    unhook = private.add_forward_hooks(lambda *_: None, lambda *_: None)
    restore = private.outdate_hookless_graphs()
    theirs = register_module_forward_pre_hook(lambda *_: calls.append(1))
    nn.Identity()(0)
    restore()
    unhook()
    nn.Identity()(0)
    theirs.remove()
    nn.Identity()(0)
    assert calls == [1, 1]
    assert hooks() == before


def test_the_scaler_shows_its_scale_and_whether_it_has_unscaled():
    weight, scaler = nn.Parameter(torch.ones(())), torch.amp.GradScaler("cpu", init_scale=8)
    optimizer = torch.optim.SGD([weight])
    scaler.scale(weight).backward()
    assert (optimizers.loss_scale(scaler), optimizers.is_unscaled(scaler, optimizer)) == (8, False)
    scaler.unscale_(optimizer)
    assert optimizers.is_unscaled(scaler, optimizer)


def test_modules():
    layer = nn.Linear(2, 2, bias=False)
    assert private.own_parameters(layer) == list(layer.named_parameters())
    assert (private.is_loss(nn.MSELoss), private.is_loss(nn.Linear)) == (True, False)
    assert private.children(nn.Sequential(layer)) == [("0", layer)]
    with layer.register_forward_pre_hook(print):
        assert private.has_forward_hooks(layer)
    assert not private.has_forward_hooks(layer)


def test_a_functions_forward_is_told_from_no_grad():
    seen = []

    def note(value):
        seen.append(private.in_function_forward())
        return value * 2

    for context in torch.no_grad(), torch.inference_mode():
        with context:
            note(0)
    torch.utils.checkpoint.checkpoint(note, torch.ones(1, requires_grad=True), use_reentrant=True)
    assert seen == [False, False, True]


def test_clipping_is_heard_before_it_scales():
    weight, seen = nn.Parameter(torch.ones(())), []
    weight.grad = torch.tensor(4.0)
    stop = optimizers.listen_to_clipping(lambda: seen.append(weight.grad.item()))
    nn.utils.clip_grad_norm_(weight, 2)
    stop()
    nn.utils.clip_grad_norm_(weight, 1)
    assert (seen, round(weight.grad.item(), 3)) == ([4], 1)
