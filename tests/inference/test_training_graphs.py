"""The chains of fused blocks that a model trains through, and their graphs."""

import copy
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import spconv_gs as sg
from helpers import DEVICE, assert_close, cloud, needs_gpu, skip_if_slow_on_a_cpu
from networks import CompatUNet, scene, settled
from optimizing import Small, assert_same, check, native, replays
from spconv_gs.backends.triton.norm import TritonNorm
from spconv_gs.inference.replay import Replay
from trained import assert_trained_alike, loss_of, pair, step_on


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


def test_each_parameters_gradient_is_that_of_float64(graphs):
    """The norm of all gradients together would hide a small one's error."""
    net, fast = pair(Residual(smooth=True))
    net.double()
    for rows in (40, 30, 35):
        x = line(rows)
        with sg.use_backend("reference"):
            wanted = torch.autograd.grad(loss_of(net(x.with_features(x.features.double()))[0]), [*net.parameters()])
        found = torch.autograd.grad(loss_of(fast(x)[0]), [*fast.parameters()])
        for (name, _), got, want in zip(net.named_parameters(), found, wanted, strict=True):
            if name.endswith(".0.bias"):  # The batch's mean takes it away again.
                assert not got.any()
            else:
                assert_close(got, want, 2e-4, name)
    assert "for 2 calls" in sg.report(fast)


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


def test_a_gradient_may_be_zeros_without_memory(graphs):
    fast = pair(Residual())[1]
    for rows in (20, 25):
        found = torch.autograd.grad(fast(line(rows))[0].sgn().sum(), [*fast.parameters()])
        assert not any(each.any() for each in found)
    assert "for 1 calls" in sg.report(fast)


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
