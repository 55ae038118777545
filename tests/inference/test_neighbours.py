"""Graphs among other threads, streams and graphs."""

import gc
import threading

import pytest
import torch

import spconv_gs as sg
from helpers import needs_gpu
from networks import CompatUNet, NativeUNet, scene, settled
from optimizing import assert_same, check, replays
from spconv_gs.inference.padded import PaddedPass

pytestmark = needs_gpu


@pytest.fixture
def during_capture(monkeypatch):
    """Runs what a test appends, once, in the middle of a capture."""
    jobs, convolve = [], PaddedPass._convolve

    def interrupted(*arguments):
        convolve(*arguments)
        if jobs and torch.cuda.is_current_stream_capturing():
            jobs.pop()()

    monkeypatch.setattr(PaddedPass, "_convolve", interrupted)
    yield jobs
    assert not jobs


def on_a_thread(job):
    errors = []

    def run():
        try:
            job()
        except Exception as error:
            errors.append(error)

    (thread := threading.Thread(target=run)).start()
    thread.join()
    assert not errors


def test_a_call_waits_for_the_one_before_it_on_another_stream(monkeypatch):
    net = settled(NativeUNet())
    fast, xs = sg.optimize(net), [scene("native", rows) for rows in (300, 280)]
    want, replay, results = [net(x) for x in xs], torch.cuda.CUDAGraph.replay, []
    fast(xs[0])

    def slow(graph):
        replay(graph)
        # The next call starts while this one's result still lies in the graph's buffer.
        if not results:
            torch.cuda._sleep(200_000_000)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", slow)
    streams, finished = [torch.cuda.Stream() for _ in xs], []
    torch.cuda.synchronize()
    for x, stream in zip(xs, streams, strict=True):
        with torch.cuda.stream(stream):
            results.append(fast(x))
            finished.append(stream.query())
    torch.cuda.synchronize()
    assert_same(results, want)
    assert replays(fast) == [3] and (not finished[0] or torch.__version__ < "2.8")


def test_two_models_capture_on_two_threads():
    nets, barrier, results = [settled(NativeUNet()) for _ in range(2)], threading.Barrier(2), {}
    xs = [scene("native", rows, (90, 90)) for rows in (200, 400, 900, 2000, 5000)]

    def work(net):
        fast = sg.optimize(net)
        barrier.wait()
        results[net] = [fast(x) for x in xs], replays(fast)

    threads = [threading.Thread(target=work, args=[net]) for net in nets]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    for net in nets:
        assert_same(results[net], ([net(x) for x in xs], [5]))


def test_a_loader_pins_copies_and_draws_during_a_capture(during_capture):
    def load():
        sizes = [torch.ones(2**power) for power in range(18, 23)]
        for batch in torch.utils.data.DataLoader(sizes, pin_memory=True):
            assert batch.cuda(non_blocking=True).mean().item() == 1
        assert torch.rand(9, device="cuda").max() < 1

    net = settled(NativeUNet())
    fast = sg.optimize(net)
    during_capture.append(lambda: on_a_thread(load))
    check(net, fast, scene("native", 300))
    assert replays(fast) == [1]


@pytest.mark.parametrize("how", ["by the collector", "on another thread"])
def test_a_model_is_dropped_during_another_ones_capture(during_capture, how):
    net, dropped = settled(NativeUNet()), [sg.optimize(settled(CompatUNet()), inplace=True)]
    with torch.no_grad():
        dropped[0](scene("compat", 300))

    def drop():
        dropped.clear()
        if how == "on another thread":
            on_a_thread(gc.collect)
        else:
            assert len([[] for _ in range(10**6)])  # So many new objects start a full collection.

    fast = sg.optimize(net)
    during_capture.append(drop)
    for rows in (300, 280):
        check(net, fast, scene("native", rows))
    assert replays(fast) == [2]


def test_a_failed_capture_leaves_the_exact_steps_and_a_working_gpu(during_capture, caplog):
    net = settled(NativeUNet())
    fast = sg.optimize(net)
    during_capture.append(lambda: torch.ones(1, device="cuda").item())
    for rows in (300, 280):
        check(net, fast, scene("native", rows))
    assert caplog.text.count("its capture failed") == 1 and replays(fast) == [0]
    check(net, other := sg.optimize(net), scene("native", 300))
    assert replays(other) == [1] and torch.randn(3, device="cuda").isfinite().all()
