"""What a recording cannot see directly: state behind indirections, work outside torch's functions, and other tools."""

import copy
import sys
import threading
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import dlpack

import spconv_gs as sg
from helpers import DEVICE, needs_torchscript
from networks import NativeUNet, scene, settled
from optimizing import Small, assert_same, check, is_traced, pair
from processes import finish
from spconv_gs import _torch
from spconv_gs.inference.tracing import Refused, Trace


def module_of(source, monkeypatch, name="settings"):
    monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
    exec(source, vars(module))
    return module


SETTINGS = """
import sys
GAIN = gain_0 = 1.0
def from_its_module(): return sys.modules[__name__].GAIN
def from_its_function(): return gain.__globals__["GAIN"]
def evaluated(): return eval("GAIN")
def gain(): return GAIN * len("a")
def numbered(number): return globals()[f"gain_{number}"]
"""


def imports(self):
    from settings import GAIN

    return GAIN


def after_vars(self):
    return len(vars(self.stem)) and self.read()


@pytest.mark.parametrize(
    ("read", "key"),
    [
        (imports, "GAIN"),
        (after_vars, "GAIN"),
        (lambda self: self.read() and (lambda: self.settings.GAIN)(), "GAIN"),
        (lambda self: getattr(self.settings, f"gain_{self.training:d}"), "gain_0"),
        (lambda self: self.settings.numbered(0), "gain_0"),
        (lambda self: self.weak().GAIN, "GAIN"),
        (lambda self: self.entries.held.GAIN, "GAIN"),
        (lambda self: self.static(), "GAIN"),
        (lambda self: sys.modules["settings"].GAIN, "GAIN"),
        (lambda self: self.functions[0](), "GAIN"),
        (lambda self: self.functions[1](), "GAIN"),
        (lambda self: self.functions[2](), "GAIN"),
        (lambda self: self.read() and self.scope["gain_0"], "gain_0"),
    ],
)
def test_state_is_followed_through(read, key, monkeypatch):
    settings, entries = module_of(SETTINGS, monkeypatch), type("Entries", (dict,), {})()
    _, fast = pair(lambda self, x: self.features(x) * read(self))
    entries.held, type(fast).static = settings, staticmethod(lambda: settings.GAIN)
    vars(fast).update(
        settings=settings, read=settings.gain, weak=weakref.ref(settings), entries=entries, scope=vars(settings)
    )
    fast.functions = settings.from_its_module, settings.from_its_function, settings.evaluated
    first = fast(x := scene("native", 30))
    setattr(settings, key, 3.0)
    assert_same(fast(x), first * 3)
    assert is_traced(fast) and "len" not in vars(settings)


SCRIPT = """
def forward(self, x):
    return self.features(x) * x.features.data.sum() * len(x.coords)
"""


def test_a_scripts_own_variables_do_not_count(monkeypatch):
    script = module_of(SCRIPT, monkeypatch, "script")
    net, fast = pair(script.forward)
    for script.step in range(5):
        script.x = x = scene("native", 30 + script.step)
        script.features, script.coords, script.data = x.features, x.coords, [x]
        check(net, fast, x)
    assert is_traced(fast) and sg.report(fast).count("convolutions") == 1


def test_all_attributes_are_followed_once_they_are_listed():
    _, fast = pair(lambda self, x: self.features(x) * sum(vars(self.gains).values()), gains=types.SimpleNamespace(a1=1))
    first = fast(x := scene("native", 30))
    fast.gains.a1 = 3
    assert_same(fast(x), first * 3)


def test_a_computed_name_is_set_once_in_each_call():
    _, fast = pair(lambda self, x: setattr(self, f"calls_{self.training:d}", len(x.features)), calls_0=0)
    for rows in (30, 20, 25):
        fast(scene("native", rows))
        assert type(fast.calls_0) is int and fast.calls_0 == rows


def test_a_recording_sends_nothing_to_other_ranks():
    net, _ = pair(lambda self, x: torch.distributed.all_reduce(self.features(x)))
    with pytest.raises(Refused, match="all_reduce"):
        Trace(net, net.forward, ((scene("native", 30),), ()))


def test_a_write_that_no_name_shows_is_refused():
    _, fast = pair(lambda self, x: self.table(x.coords[:, 0]))
    fast.table = nn.Embedding(2, 8, max_norm=0.1, device=DEVICE)
    fast(scene("native", 30))
    assert "one of its own tensors in place" in sg.report(fast)


@pytest.mark.filterwarnings("ignore:torch.sparse", "ignore:Sparse invariant")
@pytest.mark.parametrize(
    ("tail", "advice"),
    [
        (lambda y: torch.FloatTensor([len(y)]), "use `tensor` or `empty`"),
        (lambda y: torch.sparse.FloatTensor(torch.arange(len(y))[None], y.cpu()).to_dense(), "`sparse_coo_tensor`"),
    ],
)
def test_torchs_old_constructors_are_left_to_the_models_own_code(tail, advice):
    net, fast = pair(lambda self, x: tail(self.features(x)))
    for rows in (30, 20):
        check(net, fast, scene("native", rows))
    assert advice in sg.report(fast) and f"{__file__}:" in sg.report(fast)


def test_a_computed_name_brings_no_other_state_along():
    _, fast = pair(lambda self, x: getattr(self, "feat" + "ures" * self.steady)(x), steady=1)
    for fast.step in range(5):
        fast(scene("native", 30))
    assert is_traced(fast) and sg.report(fast).count("convolutions") == 1


def test_what_keeps_changing_is_named(caplog):
    _, fast = pair(lambda self, x: self.features(x) * self.gain)
    for fast.gain in range(6):
        fast(scene("native", 30))
    (warning,) = caplog.messages
    assert f"{__file__}:" in warning and "'gain', which keeps changing" in warning


def swish(y):
    return y * y.sigmoid()


def scripted():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.script(swish)


def tagged(y):
    y.tag = 1
    return y


def in_a_thread(y):
    results = []
    (thread := threading.Thread(target=lambda: results.append(-y))).start()
    thread.join()
    return results[0]


def needs_a_true_int(y):
    return y * torch.FloatTensor([len(y)]).item()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        pytest.param(scripted, "TorchScript", marks=needs_torchscript),
        (lambda: torch.autograd.Variable, "it wraps a tensor anew"),
        (lambda: lambda y: dlpack.from_dlpack(dlpack.to_dlpack(y.detach())), "_to_dlpack"),
        (lambda: torch.vmap(torch.sin), "torch.func"),
        (lambda: lambda y: y.tolist(), "values of a tensor into Python"),
        (lambda: tagged, "a tensor that has attributes"),
        (lambda: in_a_thread, "_thread"),
        (lambda: needs_a_true_int, f"{needs_a_true_int.__code__.co_firstlineno + 1}: its trace raised"),
    ],
)
def test_work_that_a_trace_would_miss_runs_eagerly(make, cause, caplog):
    tail = make()
    net, fast = pair(lambda self, x: tail(self.features(x)))
    for rows in (30, 30, 20):
        assert_same(fast(x := scene("native", rows)), net(x))
    (warning,) = caplog.messages
    assert cause in warning and f"{__file__}:" in warning


@pytest.mark.parametrize(
    "tail",
    [
        lambda y, x: y * int(x.coords[:, 0].max()) * float(x.coords[:, 0].min() + 2),
        lambda y, x: [y, -y][x.coords[:, 0].max()],
        lambda y, x: y * torch.from_numpy(np.array(x.shape) * 0.5)[0].item() * divmod(x.shape[0], 4)[1],
        lambda y, x: (y, len(y) * 2, len(y) * 2.0),
        lambda y, x: y * (2 if type(len(y)) is int and isinstance(int, type) else 3),
        lambda y, x: (y, y[y[:, 0] < -1].tolist()),
        lambda y, x: (y, (z := sg.nn.MaxPool2d(2)(x).features.double().type_as(y)) * 2, len(z), len(y)),
    ],
)
def test_numbers_are_right_in_training_where_no_first_result_is_checked(tail):
    net, fast = pair(lambda self, x: tail(self.features(x), x))
    for rows in (30, 24, 20, 26):
        assert_same(fast(x := scene("native", rows)), net(x))
    assert is_traced(fast) and sg.report(fast).count("convolutions") == 1


def test_a_cache_that_the_first_call_fills_draws_no_warning(caplog):
    def forward(self, x):
        self.gain = self.gain or 2
        return self.features(x) * self.gain

    net, fast = pair(forward, gain=None)
    for rows in (30, 20):
        check(net, fast, scene("native", rows))
    assert not caplog.messages and "Model: 3 convolutions" in sg.report(fast)


def test_a_cause_in_a_part_is_told_once(caplog):
    _, fast = pair(Small.forward)
    fast.block.second_norm.register_forward_hook(lambda *_: print(end=""))
    for _ in range(3):
        fast(scene("native", 30))
    assert len(caplog.messages) == 1 and sg.report(fast).count("it calls print") == 2


def test_a_tensor_that_is_no_parameter_gets_its_gradient():
    gain = torch.ones(16, device=DEVICE, requires_grad=True)
    net, fast = pair(lambda self, x: self.features(x) * gain)
    fast.requires_grad_(False)
    for rows in (30, 20):
        x = scene("native", rows)
        assert_same(*(torch.autograd.grad(each(x).sum(), gain) for each in (fast, net)))
    assert is_traced(fast)


def test_a_replica_runs_its_own_layers(caplog):
    net, fast = pair(Small.forward)
    replica, x = getattr(copy.deepcopy(fast), _torch.REPLICATE)(), scene("native", 30)
    replica.block = nn.Identity()
    assert_same(replica(x), net.stem(x).features)
    assert "DataParallel" in caplog.text and vars(sg.unoptimize(fast)).keys() == vars(net).keys()


def test_a_wrapper_is_never_recorded():
    wrapper = nn.DataParallel(settled(Small()), [0] if DEVICE.type == "cuda" else None)
    outer = sg.optimize(nn.Sequential(wrapper), inplace=True)
    outer(scene("native", 30))
    assert "forward" not in vars(wrapper) and "DDP or FSDP has wrapped" in sg.report(outer)
    assert is_traced(wrapper.module)


def test_a_model_that_was_optimized_in_place_exports():
    net, x = settled(NativeUNet().stem), scene("native", 30)
    program = torch.export.export(sg.optimize(copy.deepcopy(net), inplace=True), (x,), strict=False)
    assert_same(program.module()(x).features, net(x).features)


def test_recordings_take_turns():
    (entered := threading.Lock()).acquire()

    def slow(self, x):
        rows = len(x.features)
        if entered.locked():
            entered.release()
        threading.Event().wait(0.05)
        return self.features(x) / rows

    def quick(self, x):
        threading.Event().wait(0.1)
        return self.features(x) / len(x.features)

    (_, first), (net, second) = pair(slow), pair(quick)
    (thread := threading.Thread(target=first, args=[scene("native", 30)])).start()
    entered.acquire()
    for rows in (30, 20):
        assert_same(second(x := scene("native", rows)), net(x))
    thread.join()
    assert sg.report(second).count("convolutions") == 1 and "len" not in globals()


def test_results_that_fade_below_the_least_normal_number_are_no_mismatch():
    net = nn.Sequential(sg.nn.SubMConv2d(4, 4, 3, bias=False), sg.nn.BatchNorm(4)).to(DEVICE).eval().half()
    net[1].running_var.fill_(0.01)
    fast, x = sg.optimize(net), scene("native", 90)
    largest = fast(x.with_features((x.features * 3e-7).half())).features.abs().max()
    assert 0 < largest < torch.finfo(torch.half).smallest_normal and is_traced(fast)


def test_a_function_mode_sees_every_call():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return result * 2 if function is nn.functional.batch_norm else result

    (net, fast), x = pair(Small.forward), scene("native", 30)
    plain = check(net, fast, x)
    with Doubling():
        assert not torch.allclose(check(net, fast, x), plain)


def test_the_default_device_is_followed():
    _, fast = pair(lambda self, x: (self.features(x), torch.ones(1).device))
    x = scene("native", 30)
    for device in ("cpu", "meta", "cpu"):
        with torch.device(device):
            assert fast(x)[1].type == device


def test_a_cached_parametrization_is_not_kept():
    (net, fast), x = pair(Small.forward), scene("native", 30)
    for each in (net, fast):
        nn.utils.parametrize.register_parametrization(each.stem, "weight", nn.Tanh())
    for _ in range(3):
        for each in (net, fast):
            each.stem.parametrizations.weight.original.data.mul_(2)
        with nn.utils.parametrize.cached():
            assert_same(fast.stem.weight, net.stem.weight)
            assert_same(fast(x), net(x))


def test_its_weights_can_be_swapped():
    (net, fast), x = pair(Small.forward), scene("native", 30)
    check(net, fast, x)
    for each in (net, fast):
        torch.utils.swap_tensors(each.stem.weight, nn.Parameter(each.stem.weight.detach() * 2))
    check(net, fast, x)
    assert is_traced(fast)


FIRST_CALL = """
import sys, torch, spconv_gs as sg
fast = sg.optimize(sg.nn.SubMConv2d(4, 4, 3))
fast(sg.SparseTensor(torch.ones(2, 4), torch.tensor([[0, 0, 0], [0, 1, 0]])))
print("1 convolutions" in fast.report(), "torch._dynamo" in sys.modules)
"""


@pytest.mark.skipif(torch.__version__ < "2.7", reason="there the package imports Dynamo, to keep itself out of it")
def test_a_first_call_does_not_import_dynamo(tmp_path):
    assert finish("-c", FIRST_CALL, log=tmp_path / "log").endswith("True False\n")
