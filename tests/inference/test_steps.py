"""The list of steps: what fusion may fold into a convolution, and that an export can run it."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import spconv_gs as sg
from helpers import DEVICE, assert_close, cloud, has_hopper, skip_if_slow_on_a_cpu
from networks import SHAPE, NativeUNet, scene, settled
from optimizing import TOLERANCE, Small, assert_same, check, is_traced, replays
from spconv_gs.backends.gpu_shared import rows as row_kernels
from spconv_gs.inference import steps
from spconv_gs.inference.calls import Call
from spconv_gs.inference.executor import Executor
from spconv_gs.inference.padded import PaddedPass
from spconv_gs.inference.replay import Replay
from spconv_gs.inference.tracing import Trace


class Tail(nn.Module):
    def __init__(self, tail):
        super().__init__()
        self.conv, self.norm, self.tail = sg.nn.SubMConv2d(4, 4, 3), nn.BatchNorm1d(4), tail
        self.gain = nn.Parameter(torch.randn(4))

    def forward(self, x):
        return self.tail(self, self.conv(x).features, x.features)


def edited_between(self, y, x):
    x = x.cumsum(0)
    total = y + x
    x[0] = 5
    return total.relu(), x


def read_again(self, y, x):
    same = y.view(-1, 4)
    return y.relu_() + same


@pytest.mark.parametrize(
    ("tail", "norms", "residuals", "activations"),
    [
        (lambda self, y, x: (x + self.norm(y) * self.gain + 1).relu(), 2, 1, 1),
        (lambda self, y, x: nn.functional.silu(self.norm(2 * y + self.gain) + x), 3, 1, 1),
        (lambda self, y, x: nn.functional.leaky_relu(y.clone(), 0.3), 0, 0, 1),
        (lambda self, y, x: self.norm(y.relu()), 0, 0, 1),
        (lambda self, y, x: y.relu() + x, 0, 0, 1),
        (lambda self, y, x: self.norm(y + x), 0, 1, 0),
        (lambda self, y, x: y + x + x, 0, 1, 0),
        (lambda self, y, x: y + y, 0, 0, 0),
        (lambda self, y, x: (self.norm(y) * 2 + y).relu(), 1, 1, 1),
        (lambda self, y, x: (y.relu(), y), 0, 0, 0),
        (lambda self, y, x: self.norm(y) * y, 0, 0, 0),
        (lambda self, y, x: torch.add(y, x, alpha=2), 0, 0, 0),
        (lambda self, y, x: y + x.double(), 0, 0, 0),
        (lambda self, y, x: y * x[:, :1], 0, 0, 0),
        (lambda self, y, x: nn.functional.gelu(y, approximate="tanh"), 0, 0, 0),
        (lambda self, y, x: y * x.sum(0), 0, 0, 0),
        (lambda self, y, x: y * self.gain.long(), 0, 0, 0),
        (lambda self, y, x: nn.functional.linear(y, self.gain.expand(4, 4)).relu(), 0, 0, 1),
        (edited_between, 0, 1, 0),
        (read_again, 0, 0, 0),
    ],
)
def test_what_is_folded(tail, norms, residuals, activations):
    net = settled(Tail(tail))
    fast = sg.optimize(net)
    for rows in (30, 4):
        check(net, fast, scene("native", rows))
    assert is_traced(fast)
    assert f"{norms} norms or scales, {residuals} residuals, {activations} activations" in fast.report()


@pytest.mark.parametrize(
    "tail",
    [
        lambda self, y, x: y.long() * 3,
        lambda self, y, x: torch.cat([y.view(-1, 2, 2)] * 2, 2),
        lambda self, y, x: torch.cat([y, y.double()], 1),
        lambda self, y, x: nn.functional.linear(y, self.gain.expand(4, 4), self.gain[:1]),
        lambda self, y, x: (y[:, None] * x).sum(1) + x,
    ],
)
def test_what_only_resembles_a_step_stays_a_call(tail):
    net = settled(Tail(tail))
    with torch.no_grad():
        assert type(Trace(net, net.forward, ((scene("native", 9),), ())).steps[-1]) is Call


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.seen.append((operator.overloadpacket.__name__, result.ndim))
        return result


def operators_of_a_later_pass(tail, *methods):
    """With the number of axes of each result. The `methods` are what runs the steps."""
    net = settled(Tail(tail))
    fast, latest = sg.optimize(net), {}

    def watched(run):
        def watch(*args):
            with Operators() as latest[run]:
                return run(*args)

        return watch

    with contextlib.ExitStack() as patches:
        for method in methods:
            patches.enter_context(mock.patch.object(*method, watched(getattr(*method))))
        for rows in (30, 29):
            check(net, fast, scene("native", rows), tolerance=2e-3)
    seen = [each for operators in latest.values() for each in operators.seen]
    assert is_traced(fast) and seen
    return seen


@pytest.mark.parametrize(
    "tail",
    [
        lambda self, y, x: (self.norm(y).relu(), y),
        lambda self, y, x: nn.functional.gelu(y + y) * self.gain + 0.5,
        lambda self, y, x: nn.functional.silu(self.norm(y + self.gain) + y),
    ],
)
def test_steps_that_fold_into_no_layer_run_on_our_kernels(backend, tail):
    # A CUDA graph's operators show only while it is captured.
    seen = operators_of_a_later_pass(tail, (Executor, "run"), (Replay, "_finish"))
    of_torch = {"add", "mul", "relu", "gelu", "silu", "native_batch_norm"} & {name for name, axes in seen if axes == 2}
    assert bool(of_torch) == (backend == "reference")


def test_a_graph_converts_features_with_our_kernel(triton):
    seen = operators_of_a_later_pass(lambda self, y, x: y.half().relu().float(), (Replay, "_finish"))
    assert ("_to_copy", 2) not in seen


def test_a_graph_takes_no_number_from_the_host(triton):
    """That copy would end its capture."""
    seen = operators_of_a_later_pass(lambda self, y, x: (2 * y + 1).relu() * 0.5, (Replay, "_finish"))
    assert ("lift_fresh", 0) not in seen


class Joins(nn.Module):
    def __init__(self, tail):
        super().__init__()
        self.first, self.tail = sg.nn.SubMConv2d(4, 16, 3), tail
        self.second, self.third, self.norm = sg.nn.SubMConv2d(16, 8, 3), nn.Linear(16, 72), nn.BatchNorm1d(72)
        self.wide = sg.nn.SubMConv2d(72, 96, 3, bias=False)

    def forward(self, x):
        x = self.first(x)
        third = x.with_features(self.norm(self.third(x.features)).relu())
        return self.tail(self, x.features, self.second(x).features, third)


@pytest.mark.parametrize(
    ("tail", "copied"),
    [
        (lambda self, x, y, z: torch.cat([y, x], 1), [16]),
        (lambda self, x, y, z: torch.cat([x, y, z.features], 1), [16]),
        (lambda self, x, y, z: torch.cat([y, self.wide(z).features], 1), []),
        (lambda self, x, y, z: (torch.cat([y, x], 1).mul_(2), y), [8, 16]),
        (lambda self, x, y, z: torch.cat([y, y], 1), [8, 8]),
        (lambda self, x, y, z: torch.cat([y + x[:, :8], x], 1), [8, 16]),
        (lambda self, x, y, z: torch.cat([x[:, :3], y], 1), [3, 8]),
    ],
)
def test_a_layer_writes_into_the_join_that_alone_reads_it(tail, copied):
    net = settled(Joins(tail))
    with (
        sg.use_backend("cutlass" if has_hopper else "triton"),
        mock.patch.object(row_kernels, "aligned", wraps=row_kernels.aligned) as read,
    ):
        fast = sg.optimize(net)
        check(net, fast, scene("native", 30))
        assert {call.args[0].shape[1] for call in read.call_args_list} == set(copied)
    assert replays(fast) == [1]


class Residual(nn.Module):
    def __init__(self, tail, channels):
        super().__init__()
        self.first, self.second = sg.nn.SubMConv2d(4, channels, (1, 3)), sg.nn.SubMConv2d(channels, 16, (1, 3))
        self.linear, self.norm, self.tail = nn.Linear(channels, 16), nn.BatchNorm1d(16), tail

    def forward(self, x):
        return self.tail(self, self.first(x))

    def main(self, x):
        return self.second(x).features


@pytest.mark.parametrize(
    ("tail", "channels", "offered", "taken"),
    [
        (lambda self, x: (self.main(x) + self.norm(self.linear(x.features))).relu(), 16, True, True),
        (lambda self, x: self.norm(self.linear(x.features)) + self.main(x), 16, True, True),
        (lambda self, x: self.linear(x.features) + self.norm(self.main(x)), 16, True, True),
        (lambda self, x: self.main(x) + nn.functional.linear(x.features, self.linear.weight), 16, True, True),
        (lambda self, x: self.main(x) + self.linear(x.features), 5, True, False),
        (lambda self, x: nn.functional.gelu(self.main(x) + self.linear(x.features)), 16, True, False),
        (lambda self, x: self.main(x) + self.linear(x.features).relu(), 16, False, False),
        (lambda self, x: (self.main(x) + (read := self.linear(x.features)), read), 16, False, False),
    ],
)
def test_a_convolution_takes_in_a_linear_shortcut(tail, channels, offered, taken):
    dtype, tolerance = (torch.float16, 3e-3) if has_hopper else (torch.float32, TOLERANCE)
    net, x = settled(Residual(tail, channels)).to(dtype), scene("native", 30)
    with (
        sg.use_backend("cutlass" if has_hopper else "triton"),
        mock.patch.object(PaddedPass, "_with_shortcut", autospec=True, side_effect=PaddedPass._with_shortcut) as offer,
        mock.patch.object(PaddedPass, "_linear", autospec=True, side_effect=PaddedPass._linear) as linear,
    ):
        check(net, fast := sg.optimize(net), x.with_features(x.features.to(dtype)), tolerance=tolerance)
    assert (offer.called, linear.called) == (offered, not (taken and has_hopper)) and replays(fast) == [1]


class Heads(nn.Module):
    def __init__(self, inner, classes, dtype):
        super().__init__()
        self.conv, self.dtype = sg.nn.SubMConv2d(4, inner, 3), dtype
        self.first, self.last = nn.Linear(inner, 40, dtype=dtype), nn.Linear(40, classes, dtype=dtype)

    def forward(self, x):
        return self.last(self.first(self.conv(x).features.to(self.dtype)).relu())


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("inner", "classes", "dtype"), [(16, 19, torch.float32), (5, 1, torch.float32), (16, 8, torch.float64)], ids=str
)
def test_a_linear_layer_runs_on_our_kernels_where_they_take_its_dtype(backend, inner, classes, dtype, training):
    skip_if_slow_on_a_cpu(backend == "triton" and inner != 5)
    net = Heads(inner, classes, dtype).to(DEVICE)
    fast, x, seen = sg.optimize(copy.deepcopy(net), inplace=True), scene("native", 30), []
    with torch.set_grad_enabled(training):
        for _ in range(2):
            fast(x)
        with mock.patch.object(steps, "functional", wraps=nn.functional) as functional:
            for each in (fast, net):
                y = each(x)
                seen.append([y, *(torch.autograd.grad(y.square().sum(), [*each.parameters()]) if training else ())])
    assert_same(*seen, 2 * TOLERANCE)
    assert is_traced(fast)
    assert backend == "reference" or dtype is torch.float64 or not functional.linear.called


@pytest.mark.parametrize("training", [False, True])
def test_a_linear_layer_whose_weight_is_an_argument_takes_any_number_of_rows(backend, training):
    skip_if_slow_on_a_cpu(backend == "triton")

    class Scores(Small):
        def forward(self, x, queries):
            return nn.functional.linear(self.stem(x).features, queries).relu()

    net, x = Scores().to(DEVICE), scene("native", 30)
    fast = sg.optimize(copy.deepcopy(net), inplace=True)
    with torch.set_grad_enabled(training):
        for count in (8, 8, 24, 3):
            queries = torch.randn(count, 16, device=DEVICE)
            assert_close(fast(x, queries), net(x, queries), TOLERANCE)


def without_gradients(self, y, x):
    with torch.no_grad():
        y = y.relu()
    return y * self.gain


@pytest.mark.parametrize(
    ("tail", "norms", "activations"),
    [
        (lambda self, y, x: self.norm(y) * self.gain, 1, 0),
        (lambda self, y, x: self.norm(y.relu()).relu(), 0, 2),
        (lambda self, y, x: y.detach() * self.gain, 0, 0),
        (without_gradients, 0, 0),
        (lambda self, y, x: (self.norm(y), y)[1], 0, 0),
        (lambda self, y, x: [nn.functional.dropout(y) for _ in range(2)][1], 0, 0),
    ],
)
def test_what_is_folded_and_kept_in_training(tail, norms, activations):
    net, x = settled(Tail(tail)).train(), scene("native", 30)
    fast, seen = sg.optimize(copy.deepcopy(net), inplace=True), []
    for each in (fast, net):
        torch.manual_seed(1)
        (y := each(x)).sum().backward()
        seen.append([y, *each.buffers(), *(parameter.grad is None for parameter in each.parameters())])
    assert_same(*seen)
    assert is_traced(fast) and f"{norms} norms or scales, 0 residuals, {activations} activations" in sg.report(fast)


class Whole(NativeUNet):
    def forward(self, features, coords):
        y = super().forward(sg.SparseTensor(features, coords, SHAPE, 2))
        pooled = sg.nn.AvgPool2d(2)(sg.nn.MaxPool2d(2)(y))
        return pooled.with_features((pooled.features + pooled.features * 2).relu()).dense()


def test_one_list_over_the_closed_set_runs_eagerly_and_in_an_export():
    def arguments(rows):
        return torch.randn(rows, 4, device=DEVICE), cloud(rows, SHAPE, seed=rows)

    net = settled(Whole()).requires_grad_(False)
    with torch.no_grad():
        trace = Trace(net, net.forward, (arguments(60), ()))
    closed = {getattr(steps, name) for name in "Grid Map Convolution Pool Join Elementwise Dense".split()}  # noqa: SIM905
    assert {type(step) for step in trace.steps if any(value.is_tensor for value in step.writes)} | {steps.Map} == closed

    class Steps(nn.Module):
        def forward(self, *given):
            values = dict(zip(trace.signature.distinct, given, strict=True)) | trace.weights
            values |= {value.rows.count: given[0].shape[0] for value in trace.signature.distinct}
            return trace.outputs.build(steps.StepList(trace.steps, trace.outputs.reads).run(values))

    rows = torch.export.Dim("rows")
    with torch.no_grad():
        shapes = (({0: rows}, {0: rows}),)
        exported = torch.export.export(Steps(), arguments(60), dynamic_shapes=shapes, strict=False).module()
        given = arguments(45)
        for run in (Steps(), exported):
            assert_close(run(*given), net(*given), TOLERANCE)
