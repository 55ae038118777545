"""Lookups and kernels with chosen taps in a whole network, under each tool that traces one."""

import copy
import gc
import time

import pytest
import torch
from torch import nn

import spconv_gs as sg
from helpers import DEVICE, assert_close
from networks import scene
from optimizing import check, is_traced, replays


class Crosses(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = sg.nn.SubMConv2d(4, 8, 3, taps=[(1, 1), (0, 1), (2, 2)])
        self.down, self.unpool = sg.nn.Conv2d(8, 8, 3, 2, 1, floor=True, taps="cross"), sg.nn.Unpool2d(2, reduce="sum")

    def forward(self, x):
        x = self.first(x)
        return 1 - x * self.unpool(self.down(x), onto=x)


class Generative(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = sg.nn.Conv2d(4, 4, 2, 2), sg.nn.ConvTranspose2d(4, 4, 3, 2, 1, taps="cross")

    def forward(self, x):
        y = self.down(x)
        y = self.up(y * sg.coarsen(x, y.stride), output_size=(12, 12))
        return sg.cat([y[sg.isin(y, x)], sg.take(y, x)[:, :2]], union=True)


def clouds():
    return [scene("native", rows, (12, 12), duplicates=duplicates) for rows, duplicates in ((30, 0), (24, 3))]


def gradients(model, x, run=None):
    features = (run or model)(x).features
    found = torch.autograd.grad(features.square().sum(), list(model.parameters()))
    return torch.cat([part.flatten() for part in (features, *found)])


def test_crosses_stay_in_one_graph():
    net, x = Crosses().to(DEVICE), clouds()[0]
    fast = sg.optimize(copy.deepcopy(net), inplace=True)
    want = gradients(net, x)
    with sg.use_backend("triton"):
        assert_close(gradients(fast, x), want, 1e-4)
        check(net.eval(), fast.eval(), x)
    assert is_traced(fast) and replays(fast) == [1, 1] and "eagerly" not in sg.report(fast)


def test_optimize_reports_what_reads_back():
    net, x = Generative().to(DEVICE).eval(), clouds()[1]
    with sg.use_backend("triton"):
        check(net, fast := sg.optimize(net), x)
    assert is_traced(fast)
    assert all(
        f"`{name}` runs eagerly: it needs a read-back" in sg.report(fast) for name in ("lookup", "generate_by_taps")
    )


def test_the_garbage_collector_is_not_taken_for_the_model():
    fast, thresholds = sg.optimize(net := Crosses().to(DEVICE).eval()), gc.get_threshold()
    gc.callbacks.append(lambda *_: time.perf_counter())
    gc.set_threshold(20, 10**6, 10**6)
    try:
        check(net, fast, clouds()[0])
    finally:
        gc.callbacks.pop()
        gc.set_threshold(*thresholds)
    assert is_traced(fast) and gc.isenabled()


@pytest.mark.skipif(torch.__version__ < "2.11", reason="an older torch needs settings for sizes from the data")
def test_it_compiles():
    net = nn.Sequential(Generative(), sg.nn.SubMConv2d(6, 2, 3, taps="cross")).to(DEVICE)
    run = torch.compile(net, fullgraph=True, dynamic=True, backend="eager")
    for x in clouds():
        assert_close(gradients(net, x, run), gradients(net, x), 1e-5)


def test_splitting_by_sample_breaks_a_compiled_graph_and_is_not_exported():
    class First(nn.Module):
        def forward(self, x):
            return x.unbind()[0]

    x = clouds()[0]
    assert torch.equal(torch.compile(First(), backend="eager")(x).features, First()(x).features)
    with pytest.raises(RuntimeError, match="cannot split a tensor by sample"):
        torch.export.export(First(), (x,), strict=False)
