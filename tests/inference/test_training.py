"""`optimize(model, inplace=True)`: the same object, with the unfused model's gradients and statistics."""

import copy
import inspect
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import spconv_gs as sg
from helpers import DEVICE, skip_if_slow_on_a_cpu
from networks import U_NETS, CompatUNet, NativeUNet, scene, settled
from optimizing import Small, assert_same, check, is_traced, replays
from trained import assert_trained_alike, loss_of, pair, step_on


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
