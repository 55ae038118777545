"""`optimize(model, inplace=True)`: the same object, with the unfused model's gradients and statistics."""

import copy
import inspect
import io
import pickle
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import spconv_gs as sg
from helpers import DEVICE, assert_close, cloud, needs_gpu, skip_if_slow_on_a_cpu
from networks import U_NETS, CompatUNet, NativeUNet, scene, settled
from optimizing import Small, assert_same, check, is_traced, native, replays
from spconv_gs.backends.triton.norm import TritonNorm
from spconv_gs.inference.replay import Replay


def pair(net):
    net = settled(net).train()
    return net, sg.optimize(copy.deepcopy(net), inplace=True)


def loss_of(result):
    features = getattr(result, "features", result).float()
    return (features * torch.linspace(1, 2, features.numel(), device=DEVICE).view_as(features)).sin().sum()


def assert_trained_alike(net, fast, train, tolerance=2e-4):
    torch.manual_seed(1)
    with sg.use_backend("reference"):
        want = train(net)
    torch.manual_seed(1)
    assert_close(train(fast), want, tolerance, "the loss")
    gradients = [[p.grad.flatten() for p in each.parameters() if p.grad is not None] for each in (fast, net)]
    assert_close(*map(torch.cat, gradients), tolerance, "the gradient")
    assert_same(list(fast.buffers()), list(net.buffers()), tolerance)


def step_on(*xs, **others):
    """All forward passes come before the backward one."""

    def train(net):
        loss = sum(loss_of(net(x, **others)) for x in xs)
        loss.backward()
        return loss

    return train


@pytest.mark.parametrize("api", U_NETS)
def test_gradients_accumulate_as_the_unfused_models_do(backend, api):
    skip_if_slow_on_a_cpu((backend, api) == ("triton", "native"))
    net, fast = pair(U_NETS[api]())
    for rows in (60, 45):
        assert_trained_alike(net, fast, step_on(scene(api, rows)))
    assert is_traced(fast) and replays(fast) == [2] * (backend in ("triton", "cutlass"))


@pytest.mark.parametrize(
    "tail",
    [lambda y: torch.stack(y.unbind()), lambda y: torch.cat(y.split(20)), lambda y: y[29:].squeeze()],
    ids=["unbind", "split", "squeeze"],
)
def test_statistics_move_once_where_a_later_result_takes_another_form(tail):
    net, fast = pair(type("Model", (Small,), {"forward": lambda self, x: tail(self.features(x))})())
    for rows in (45, 30):
        assert_trained_alike(net, fast, step_on(scene("native", rows)))
    assert sg.report(fast).count("convolutions") == 2


def refills(convert):
    def gain():
        first = convert(array := np.ones(1, np.float32)).sum()
        array[0] = 5
        return first + 1

    return gain


def in_double():
    torch.set_default_dtype(torch.float64)
    try:
        return ((torch.ones(()) + 1e-10 - 1) * 1e10).float()
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("gain", "cause"),
    [
        (refills(torch.from_numpy), "changes a NumPy array"),
        (refills(torch.tensor), "changes a NumPy array"),
        (lambda: torch.rand((), generator=torch.Generator()), "a generator of its own"),
        (lambda: torch.default_generator.manual_seed(3) and torch.rand(()), "seeds a generator"),
        (in_double, "a setting of torch"),
    ],
)
def test_what_no_first_result_would_show_is_refused(gain, cause):
    net, fast = pair(type("Model", (Small,), {"forward": lambda self, x: self.features(x) * gain()})())
    assert_trained_alike(net, fast, step_on(scene("native", 30)))
    assert cause in sg.report(fast)


def takes_an_unseen_branch(self, x):
    features = self.features(x)
    match len(features):
        case torch.SymInt():
            return nn.functional.dropout(features)
    return nn.functional.dropout(self.odd(features))


def test_a_recording_that_takes_another_branch_is_not_used():
    net = type("Model", (Small,), {"forward": takes_an_unseen_branch})()
    net.odd = nn.BatchNorm1d(16)
    net, fast = pair(net)
    for rows in (30, 25, 20):
        assert_trained_alike(net, fast, step_on(scene("native", rows)))
    assert "another result than its own code" in sg.report(fast)


@pytest.mark.parametrize("same", [lambda first, second: first is second, lambda first, second: id(first) == id(second)])
def test_contiguous_gives_the_tensor_itself_if_it_can(same):
    def forward(self, x, gain):
        y, made = self.features(x), gain.contiguous()
        return y * (y.detach() if same(made, gain) else y) * made[0, 1]

    (net, fast), gains = pair(type("Model", (Small,), {"forward": forward})()), torch.rand(3, 2, device=DEVICE)
    for gain in (gains.t(), gains) * 2:
        assert_trained_alike(net, fast, step_on(scene("native", 30), gain=gain))
    assert is_traced(fast)


@pytest.mark.parametrize(
    ("asks", "traced"),
    [
        (lambda y: isinstance(len(y), torch.SymInt), True),
        (lambda y: isinstance(y.sum().item(), torch.SymFloat | str), True),
        (lambda y: torch.overrides.has_torch_function((y,)), False),
        (lambda y: torch.overrides.has_torch_function_unary(y), False),
    ],
)
def test_a_test_for_a_tracer_changes_no_gradient(asks, traced):
    def forward(self, x):
        y = self.features(x)
        return y * (y.detach() if asks(y) else y)

    net, fast = pair(type("Model", (Small,), {"forward": forward})())
    assert_trained_alike(net, fast, step_on(scene("native", 30)))
    assert is_traced(fast) == traced


def test_a_layer_with_a_bias_its_norm_residual_and_activation_are_one_step(triton):
    net, fast = pair(Small())
    net.block.second.bias, fast.block.second.bias = (nn.Parameter(torch.ones(16, device=DEVICE)) for _ in range(2))
    y = fast(scene("native", 30))
    assert "2 fused blocks in 1 chains" in sg.report(fast) and type(y.grad_fn).__name__ == "_ChainedBackward"
    fast.load_state_dict(net.state_dict())
    for each in (net, fast):
        each.block.second_norm.eval()
    for rows in (30, 20):
        assert_trained_alike(net, fast, step_on(scene("native", rows)))
    assert fast.block.second.bias.grad.abs().min() > 0


class Residual(nn.Module):
    """A linear shortcut, a level down and up, a join, and a result half way."""

    def __init__(self, smooth=False):
        super().__init__()
        # In half precision, other rounding would tip some ReLUs.
        block, activation = sg.nn.FusedBlock, sg.nn.SiLU if smooth else sg.nn.ReLU
        self.stem = block(sg.nn.SubMConv1d(4, 16, 3), sg.nn.BatchNorm(16), activation())
        self.last = block(sg.nn.SubMConv1d(32, 5, 3), sg.nn.BatchNorm(5))
        self.down = block(sg.nn.Conv1d(16, 16, 3, 2, 1, bias=False), sg.nn.BatchNorm(16), sg.nn.GELU())
        self.up = block(sg.nn.InverseConv1d(16, 16, 3, 2, 1), sg.nn.BatchNorm(16), activation())
        self.short = block(sg.nn.Linear(16, 16, bias=False), sg.nn.BatchNorm(16))

    def forward(self, x):
        x = self.stem(x)
        return self.last(sg.cat([self.up(self.down(x), self.short(x)), x])).features, x.features


def line(rows, duplicates=0):
    return native(cloud(rows, (max(rows, 60),), seed=rows, duplicates=duplicates))


@pytest.fixture
def graphs(triton, monkeypatch):
    """On a CPU too, each pass of a replay leaves its tables and counts in the same memory, as a graph does."""
    run = Replay._pass

    def in_place(replay, *arguments):
        first = {value: replay._values[value] for value in replay._lent if replay._values}
        run(replay, *arguments)
        for value, lend in first.items():
            old, new = (each(replay.capacities).memory.gathers for each in (lend, replay._values[value]))
            for target, source in zip(old, new, strict=True):
                target.table.entries.copy_(source.table.entries)
                if target.duplicates is not None:
                    vars(target.duplicates).update(vars(source.duplicates))
        replay._values.update(first)

    if DEVICE.type == "cpu":
        monkeypatch.setattr(Replay, "_pass", in_place)


@pytest.mark.parametrize("amp", [False, True])
def test_later_steps_replay_on_other_sizes(graphs, amp):
    skip_if_slow_on_a_cpu(amp)
    net, fast = pair(Residual(smooth=amp))

    def train(net):
        with torch.autocast(DEVICE.type, torch.float16, enabled=amp):
            y, half_way = net(x)
        half_way.retain_grad()
        if again:
            loss_of(y).backward(retain_graph=True)
        (loss_of(y) + half_way.sum()).backward()
        return half_way.grad

    for rows, again in [(140, False), (150, False), (12, False), (20, True)]:  # noqa: B007
        x = line(rows)
        assert_trained_alike(net, fast, train, 0.02 if amp else 2e-4)
    assert "5 fused blocks in 2 chains" in sg.report(fast) and "for 3 calls" in sg.report(fast)


def test_only_one_result_that_was_made_again_is_held_at_a_time(triton, monkeypatch):
    blocks = [sg.nn.FusedBlock(sg.nn.SubMConv2d(4, 4, 3), sg.nn.BatchNorm(4), sg.nn.ReLU()) for _ in range(4)]
    fast, made, repeat = pair(nn.Sequential(*blocks))[1], [], TritonNorm.repeat

    def watched(*operands):
        assert not any(result() is not None for result in made)
        made.append(weakref.ref(result := repeat(*operands)))
        return result

    step_on(scene("native", 9))(fast)  # A kernel's first launch may hold on to its arguments.
    monkeypatch.setattr(TritonNorm, "repeat", watched)
    step_on(scene("native", 9))(fast)
    assert len(made) == 3


def test_inner_results_without_a_residual_are_made_again_for_weights_that_train(triton):
    net, fast = pair(Residual())
    tensors = fast(x := line(30))[0].grad_fn.held[-1]
    # Of the coarse level, only the result of `down`'s convolution is left.
    coarse = net.down.get_submodule("0")(net.stem(x)).features.shape
    assert sum(each is not None and each.shape == coarse for each in tensors) == 1
    fast.load_state_dict(net.state_dict())
    for trains in (True, False):
        for each in (net, fast):
            each.up.requires_grad_(trains).zero_grad()
        with mock.patch.object(TritonNorm, "repeat", autospec=True, side_effect=TritonNorm.repeat) as repeat:
            sg.optimize(sg.unoptimize(fast), inplace=True)
            assert_trained_alike(net, fast, lambda each: (loss := loss_of(each(x)[0])).backward() or loss)
        assert repeat.call_count == trains


def test_results_and_gradients_are_the_callers_to_keep(graphs):
    fast, kept = pair(Residual())[1], []
    for rows in (20, 30, 25):
        features = (x := line(rows)).features.requires_grad_()
        found = [*(y := fast(x)), *torch.autograd.grad(loss_of(y[0]), [features, *fast.parameters()])]
        kept.append((found, [each.detach().clone() for each in found]))
    assert_same(*zip(*kept, strict=True), 0)
    assert "for 2 calls" in sg.report(fast)


def test_a_weight_may_move_or_go_before_the_backward_pass(graphs):
    net, fast = pair(Small())
    assert_trained_alike(net, fast, step_on(x := scene("native", 20)))

    def moving(net):
        loss, weight = loss_of(net(x)), net.block.second.weight
        old, weight.data = weight.data, weight.data.clone()
        old.zero_()
        loss.backward()
        weight.data = old.copy_(weight.data)
        return loss

    assert_trained_alike(net, fast, lambda each: moving(each) if each is fast else step_on(x)(each))
    loss = loss_of(fast(x))
    fast.block.second_norm.weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has no memory"):
        loss.backward()
    assert "for 2 calls" in sg.report(fast)


def test_maps_and_activations_outlast_later_forward_passes(graphs):
    net, fast = pair(Small())
    assert_trained_alike(net, fast, step_on(scene("native", 22)))
    assert_trained_alike(net, fast, step_on(*(scene("native", rows) for rows in (30, 20, 25))))
    assert "in 3 calls, after 2 captures" in sg.report(fast) and "await their backward pass" in sg.report(fast)


def test_clouds_may_grow_shrink_and_repeat_voxels(triton):
    net, fast = pair(nn.Sequential(sg.nn.Conv1d(4, 16, 2, 1), sg.nn.BatchNorm(16), sg.nn.MaxPool1d(2)))
    for rows, duplicates in [(30, 0), (140, 0), (20, 0), (30, 4), (25, 0), (20, 140)]:
        assert_trained_alike(net, fast, step_on(line(rows, duplicates)))
    assert "in 5 calls, after 3 captures" in sg.report(fast) and "very many duplicate" in sg.report(fast)


@pytest.mark.parametrize("amp", [False, True])
def test_duplicates_train_in_the_graphs(graphs, amp):
    skip_if_slow_on_a_cpu(amp)
    net, fast = pair(Residual(smooth=amp))

    def train(net):
        with torch.autocast(DEVICE.type, torch.float16, enabled=amp):
            y, _ = net(x)
        loss_of(y).backward()
        return y

    for rows, duplicates in [(60, 9), (50, 20), (40, 0)]:
        x = line(rows, duplicates)
        assert_trained_alike(net, fast, train, 0.02 if amp else 2e-4)
    assert "for 2 calls" in sg.report(fast) and replays(fast) == [3]


def test_a_large_pool_lists_its_pairs_in_a_graph(triton):
    net, fast = pair(nn.Sequential(sg.nn.SubMConv1d(4, 4, 3), sg.nn.AvgPool1d(128), sg.nn.Unpool1d(128)))
    for rows in (40, 30):
        assert_trained_alike(net, fast, step_on(x := line(rows, rows % 4)))
        check(net, fast, x)
    assert replays(fast) == [2, 2]


def test_the_input_gets_its_gradient_and_a_second_derivative_is_right(triton):
    net, fast = pair(Small())
    x = scene("native", 40)

    def penalised(net):
        features = x.features.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(loss_of(net(x.with_features(features))), features, create_graph=True)
        gradient.square().sum().backward()
        return gradient

    for _ in range(2):
        assert_trained_alike(net, fast, penalised, 1e-3)
    assert is_traced(fast)


def test_autocast_and_gradient_scaling():
    net, fast = pair(CompatUNet())
    dtype = torch.float16 if DEVICE.type == "cuda" else torch.bfloat16

    def train(net):
        scaler, optimizer = torch.amp.GradScaler(DEVICE.type, 4), torch.optim.SGD(net.parameters(), 1e-4)
        with torch.autocast(DEVICE.type, dtype):
            y = net(scene("compat", 200))
        assert y.features.dtype is dtype
        scaler.scale(loss := y.features.float().square().sum()).backward()
        scaler.step(optimizer)
        return loss

    assert_trained_alike(net, fast, train, 0.05)
    assert is_traced(fast)


class Checkpointing(Small):
    def forward(self, x):
        x = self.stem(x)
        return checkpoint(lambda y: self.block(x.with_features(y)).features, x.features, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_within_the_model(reentrant):
    (net := Checkpointing()).reentrant = reentrant
    net, fast = pair(net)
    for rows in (40, 30, 35):
        assert_trained_alike(net, fast, step_on(scene("native", rows)))
    assert "block: 2 convolutions; folded in: 2 norms" in sg.report(fast) and "a checkpoint" in sg.report(fast)


class Branching(Small):
    def forward(self, x):
        y = nn.functional.dropout(self.features(x), 0.3)
        return y if y.shape[0] % 2 and y.sum() != 0 else -y if y.sum() + x.features.sum() * 1e6 > 0 else y * 2


@pytest.mark.parametrize("make", [Small, Branching])
def test_a_checkpoint_around_the_model(make):
    net, fast = pair(make())
    for rows in (40, 30, 36):
        x = scene("native", rows)
        assert_trained_alike(net, fast, lambda net, x=x: step_on(x)(lambda x: checkpoint(net, x, use_reentrant=False)))


def test_a_branch_after_the_norms_moves_their_statistics_and_the_generator_once():
    net, fast = pair(Branching())
    x = scene("native", 40)
    for sign in (1, -1, 1, -1):
        assert_trained_alike(net, fast, step_on(x.with_features(x.features * sign)))
    assert is_traced(fast) and sg.report(fast).count("3 convolutions") == 2


def test_a_change_of_the_model_moves_no_statistic_twice(triton):
    net, fast = pair(Small())
    for momentum in (0.1, 0.5):
        net.block.second_norm.momentum = fast.block.second_norm.momentum = momentum
        assert_trained_alike(net, fast, step_on(scene("native", 20)))


def test_hooks_see_all_that_a_chain_saves(triton):
    fast, sizes = pair(Small())[1], []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: sizes.append(each.shape) or each, lambda each: each):
        fast(scene("native", 30))
    # Each block's input and product, and the last one's result.
    assert sizes.count((30, 16)) == 5 and is_traced(fast)


class Guarded(Small):
    def __init__(self):
        super().__init__()
        self.down = sg.nn.Conv2d(16, 16, 4, stride=4)

    def forward(self, x):
        y = self.block(self.stem(x))
        return self.down(y) if min(x.shape) >= 4 else y


def test_maps_ahead_raise_no_error_for_a_layer_that_the_model_passes_over(triton):
    net, fast = pair(Guarded())
    for shape in ((9, 9), (3, 20)):
        assert_trained_alike(net, fast, step_on(scene("native", 20, shape)))
    assert is_traced(fast)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def hooked(y):
    y.register_hook(lambda gradient: gradient * 3)
    return y


def frozen(y):
    with torch.no_grad():
        scale = y.abs().mean()
    return y * scale + y.detach()


@pytest.mark.parametrize("tail", [Reversed.apply, hooked, frozen])
def test_what_changes_gradients_alone_is_kept(tail):
    net, fast = pair(type("Model", (Small,), {"forward": lambda self, x: tail(self.features(x))})())
    for rows in (40, 30):
        assert_trained_alike(net, fast, step_on(scene("native", rows)))
    assert is_traced(fast) == (tail is frozen)


@pytest.mark.parametrize("tail", [lambda y: nn.functional.dropout(y[21:]), lambda y: y[20:].sum_to_size(1, 16)])
def test_an_operation_that_had_nothing_to_do_in_the_first_call(tail):
    net, fast = pair(
        type("Model", (Small,), {"forward": lambda self, x: torch.cat([y := self.features(x), tail(y)])})()
    )
    for rows in (21, 30):
        assert_trained_alike(net, fast, step_on(scene("native", rows)))
    assert is_traced(fast)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    "tail",
    [
        lambda self, y: y * self.stem.bias[self.level],
        lambda self, y: y * self.stem.bias[None].expand(self.level, 16).sum(0),
        lambda self, y: y.split(self.level, 1)[0],
    ],
)
def test_a_buffer_may_hold_an_index_or_a_size(tail, trains):
    net = type("Model", (Small,), {"forward": lambda self, x: tail(self, self.features(x))})()
    net.register_buffer("level", torch.tensor(1))
    (net, fast), x = pair(net), scene("native", 30)
    for level in (1, 2):
        with torch.set_grad_enabled(trains):
            got, want = ((each.level.fill_(level), each.train(trains)(x), *each.buffers()) for each in (fast, net))
        assert_same(got, want, 2e-4)
    assert is_traced(fast)


def test_a_norm_that_runs_twice_moves_its_statistics_in_turn():
    def forward(self, x):
        first, second = (self.block.second_norm(self.stem(each).features) for each in (x, x * 5))
        return first + second

    net, fast = pair(type("Model", (Small,), {"forward": forward})())
    assert_trained_alike(net, fast, step_on(scene("native", 30)))
    assert is_traced(fast)


def test_a_residual_and_a_joined_part_may_be_edited_afterwards(triton):
    def forward(self, x):
        skip = x.features.repeat(1, 4) * self.stem.bias
        y = nn.functional.silu(self.block.second_norm(self.stem(x).features) + skip)
        joined = self.last(x.with_features(torch.cat([y, skip], 1))).features
        skip[3:].mul_(2)
        return joined + skip

    net = type("Model", (Small,), {"forward": forward})()
    net.last = sg.nn.FusedBlock(sg.nn.SubMConv2d(32, 16, 1), sg.nn.BatchNorm(16))
    net, fast = pair(net)
    assert_trained_alike(net, fast, step_on(scene("native", 20)))
    assert is_traced(fast)


def tries(attempt):
    def forward(self, x):
        y = self.features(x)
        try:
            attempt(y)
        except (RuntimeError, IndexError, ZeroDivisionError):
            return nn.functional.dropout(y)
        return y * 2

    return forward


@pytest.mark.parametrize("sizes", [(30, 21), (21, 30)])
@pytest.mark.parametrize("attempt", [lambda y: y.view(2, -1, 16), lambda y: y[25], lambda y: 1 / (len(y) - 21)])
def test_an_error_that_the_model_catches_in_some_calls(attempt, sizes):
    net, fast = pair(type("Model", (Small,), {"forward": tries(attempt)})())
    for rows in sizes:
        assert_trained_alike(net, fast, step_on(scene("native", rows)))


@pytest.mark.parametrize(
    "gain", [lambda: 1 + torch.is_grad_enabled(), lambda: torch.ones(16, device=DEVICE, requires_grad=True)]
)
def test_a_frozen_model_sees_whether_gradients_are_on(gain):
    net, fast = pair(type("Model", (Small,), {"forward": lambda self, x: self.features(x) * gain()})())
    x = scene("native", 30)
    for enabled in (True, False, True):
        with torch.set_grad_enabled(enabled):
            got, want = (each.eval().requires_grad_(False)(x) for each in (fast, net))
        assert_same((got, got.requires_grad), (want, want.requires_grad))
    assert is_traced(fast)


def test_what_a_model_turns_gradients_on_for_gets_them(triton):
    def forward(self, x, gain):
        y = self.stem(x)
        with torch.enable_grad():
            return self.block.second_norm(y.features), y.features * gain

    fast = pair(type("Model", (Small,), {"forward": forward})())[1].eval()
    x, gain = scene("native", 20), torch.ones(16, device=DEVICE, requires_grad=True)
    for thawed in (False, True):
        with torch.no_grad():
            assert [y.requires_grad for y in fast.requires_grad_(thawed)(x, gain)] == [thawed, True]
        assert replays(fast) == [1]


@pytest.mark.parametrize("norm", [{"momentum": None}, {"affine": False}, {"track_running_stats": False}])
def test_every_kind_of_batch_norm(norm):
    net = Small().to(DEVICE)
    net.block.second_norm = nn.BatchNorm1d(16, **norm, device=DEVICE)
    fast = sg.optimize(copy.deepcopy(net), inplace=True)
    for rows in (40, 30):
        assert_trained_alike(net, fast, step_on(scene("native", rows)))
    with torch.no_grad():
        assert_same(fast(x := scene("native", 20)), net(x), 1e-4)
    assert_same(list(fast.buffers()), list(net.buffers()), 1e-4)


def test_it_stays_the_same_object_among_torchs_tools():
    net, x = settled(NativeUNet()), scene("native", 50)
    fast = copy.deepcopy(net)
    parameters, seen = list(fast.parameters()), []
    assert sg.optimize(fast, inplace=True) is fast is sg.optimize(fast, inplace=True) and type(fast) is NativeUNet
    assert list(map(id, fast.parameters())) == list(map(id, parameters))
    assert list(fast.state_dict()) == list(net.state_dict()) and list(inspect.signature(fast.forward).parameters) == [
        "x"
    ]
    fast.register_forward_hook(lambda *_: seen.append(1)).remove()
    average = torch.optim.swa_utils.AveragedModel(fast, use_buffers=True)
    check(net, fast, x)
    optimizer = torch.optim.AdamW(fast.parameters(), 0.01, fused=True)
    step_on(x)(fast.train())
    optimizer.step()
    net.load_state_dict(fast.state_dict())
    average.update_parameters(fast)
    torch.save(fast.eval(), stored := io.BytesIO())
    loaded = torch.load(io.BytesIO(stored.getvalue()), weights_only=False)
    for each in (fast, average.module, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), loaded):
        check(net, each, x)
        assert is_traced(each)
    fast.register_forward_hook(lambda *_: seen.append(1))
    check(net.double(), fast.double(), x.to(torch.float64), tolerance=1e-12)
    assert seen == [1] and is_traced(fast)
    assert sg.unoptimize(fast) is fast and not any("forward" in vars(module) for module in fast.modules())
    assert sg.report(fast) == "not optimized"


def test_a_graph_reads_the_weights_of_the_moment(triton):
    net, x = settled(Small()), scene("native", 30)
    fast = sg.optimize(copy.deepcopy(net), inplace=True)
    for _ in range(2):
        with torch.autocast(DEVICE.type, torch.float16):
            check(net, fast, x, tolerance=5e-3)
        for tensor in (*net.state_dict().values(), *fast.state_dict().values()):
            tensor.data *= 2
    assert "in 2 calls, after 1 captures" in sg.report(fast)


@needs_gpu
def test_memory_is_flat_over_a_thousand_clouds():
    _, fast = pair(CompatUNet())
    scenes, reserved = [scene("compat", 3000 - 15 * (37 * n % 100), (70, 70)) for n in range(100)], []
    for call in range(1000):
        step_on(scenes[call % 100])(fast)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[200] == reserved[-1] and "in 1000 calls, after 1 captures" in sg.report(fast)


@needs_gpu
def test_the_graphs_of_all_passes_share_a_few_segments_of_memory():
    fast, x = pair(Residual())[1], line(300_000)
    for _ in range(3):
        y, half_way = fast(x)
        (y.sum() + half_way.sum()).backward()
    pool = fast(x)[0].grad_fn.held[2].replay._graph.pool()
    segments = [each for each in torch.cuda.memory_snapshot() if tuple(each["segment_pool_id"]) == tuple(pool)]
    assert 2 <= sum(each["segment_type"] == "large" for each in segments) <= 4
