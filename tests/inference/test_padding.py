"""Which operations may join a graph, also where rows and channels happen to be equally many in the first call."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import spconv_gs as sg
from helpers import DEVICE
from networks import scene
from optimizing import assert_same, check, is_traced, replays
from spconv_gs.inference.calls import Call
from spconv_gs.inference.segments import segments_of
from spconv_gs.inference.tracing import Trace

SIZE = 4


class Square(nn.Module):
    def __init__(self, tail):
        super().__init__()
        self.conv, self.tail = sg.nn.SubMConv2d(SIZE, SIZE, 3), tail
        self.vector, self.matrix, self.cube = (nn.Parameter(torch.randn([SIZE] * axes)) for axes in (1, 2, 3))
        self.to(DEVICE).eval()

    def forward(self, x, *others):
        return self.tail(self, self.conv(x).features, *others)


def is_all_captured(tail):
    net = Square(tail)
    with torch.no_grad():
        trace = Trace(net, net.forward, ((scene("native", SIZE),), ()))
    eager = [step for segment in segments_of(trace.steps, trace.outputs.reads) for step in segment.before]
    return not any(isinstance(step, Call) and step.reason for step in eager)


KEEP_ROWS_APART = [
    lambda self, y: y @ self.matrix,
    lambda self, y: y.view(len(y), 2, 2).sum(2).flatten(1),
    lambda self, y: y[:, :1].expand(-1, 3),
    lambda self, y: torch.stack([y, y], -1)[..., 0],
    lambda self, y: functional.layer_norm(y, (SIZE,)).softmax(-1),
    lambda self, y: torch.where(y > 0, y, self.vector) - y.mean(0),
    lambda self, y: y * self.vector.double().to(y),
]
MIX_ROWS = [
    lambda self, y: y @ self.cube,
    lambda self, y: y[:, 0] @ self.matrix,
    lambda self, y: self.matrix @ y,
    lambda self, y: y[:, 0].expand(len(y), -1),
    lambda self, y: y[:, 0] * y,
    lambda self, y: y * self.matrix,
    lambda self, y: y.view(SIZE, -1),
    lambda self, y: y.view(-1, 2),
    lambda self, y: y.view(-1, len(y)),
    lambda self, y: y.T,
    lambda self, y: y.new_ones(()),
    lambda self, y: y[:SIZE],
    lambda self, y: y[:, 0][..., :SIZE],
    lambda self, y: y[:, [1, 0]],
    lambda self, y: y[:, : len(y)],
    lambda self, y: y.softmax(-2),
    lambda self, y: y.cumsum(0),
    lambda self, y: torch.stack([y] * SIZE),
    lambda self, y: functional.layer_norm(y[:, 0], (SIZE,)),
    lambda self, y: functional.batch_norm(y, None, None, training=True),
    lambda self, y: (y > 0).sum(0),
    lambda self, y: y.sum(0) / len(y),
    lambda self, y: y.sum().item(),
    lambda self, y: y @ torch.ones(SIZE, SIZE, device=DEVICE),
    lambda self, y: y[:, self.vector > 0],
]


@pytest.mark.parametrize("tail", KEEP_ROWS_APART + MIX_ROWS)
def test_what_joins_the_graph(tail):
    assert is_all_captured(tail) == (tail in KEEP_ROWS_APART)


def edits_what_comes_from_a_weight(self, y):
    gain = self.vector * 2
    before = gain + 1
    gain[0] = 5
    return y * gain + before


def edits_through_a_view(self, y):
    left, right = y.chunk(2, 1)
    left.zero_()
    return y + 1, right


@pytest.mark.parametrize("tail", [edits_what_comes_from_a_weight, edits_through_a_view])
def test_an_edit_in_place_keeps_its_turn(triton, tail):
    fast = sg.optimize(net := Square(tail))
    check(net, fast, scene("native", 6))
    assert is_traced(fast) and replays(fast) == [1]


@pytest.mark.parametrize(
    "tail",
    [
        lambda self, y: (y, y[:, 1:], y.detach()),
        lambda self, y: (y[:, :3], y[:, 2:]),
        lambda self, y: (y, same := y.view(-1, 2, 2), same * 2),
    ],
)
def test_results_that_share_memory_still_do(triton, tail):
    fast = sg.optimize(net := Square(tail))
    for rows in (6, 5):
        got, want = fast(x := scene("native", rows)), net(x)
        got[0].zero_(), want[0].detach().zero_()
        assert_same(got, want)
    assert is_traced(fast) and replays(fast) == [2]


def test_an_operand_whose_size_was_taken_as_fixed_may_change(triton):
    fast = sg.optimize(net := Square(lambda self, y, gains: y[:, :1] * gains))
    for shape in [(3,), (5,), (6, 2), (1, 2)]:
        check(net, fast, scene("native", 6), torch.randn(shape, device=DEVICE))
    assert is_traced(fast)
    with pytest.raises(RuntimeError, match="must match"):
        fast(scene("native", 6), torch.randn(5, 2, device=DEVICE))


def test_one_channel_does_not_pass_for_all(triton):
    fast = sg.optimize(net := Square(lambda self, y, gains: y[:, :1] * gains))
    for channels in (2, 1):
        check(net, fast, scene("native", 6), torch.randn(6, channels, device=DEVICE))
