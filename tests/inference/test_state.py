"""Each way in which Python keeps a value. A model reads 1 there, and after an edit it must read 3."""

import builtins
import os
import sys
import threading
import types

import pytest
import torch

import spconv_gs as sg
from networks import scene
from optimizing import assert_same, is_traced
from spconv_gs.inference import runner
from spconv_gs.inference.tracing import Refused, Trace

PRELUDE = """
import array, builtins, collections, contextvars, dataclasses, enum, functools, multiprocessing, operator, os, sys
import argparse, threading, types, weakref
import numpy as np, torch
from os import getenv
class Base:
    def get(self): return 1
    def __call__(self): return 1
class Plain(Base): pass
box, entries = Plain(), {"gain": 1}
box.gain = 1
"""
CACHED = "@functools.lru_cache\ndef held(): return {}\nheld()"
# Each has its setup, what the model reads, and the edit.
FOLLOWED = {
    "a cached object": (CACHED.format("types.SimpleNamespace(gain=1)"), "held().gain", "held().gain = 3"),
    "a cache filled anew": (CACHED.format("box.gain"), "held()", "box.gain = 3; held.cache_clear(); held()"),
    "a read-only dict": ("held = types.MappingProxyType(entries)", "held['gain']", "entries['gain'] = 3"),
    "a view of a dict": ("held = entries.values()", "sum(held)", "entries['gain'] = 3"),
    "a method in C": ("held = entries.get", "held('gain')", "entries['gain'] = 3"),
    "an operator in C": ("held = [1]; get = held.__add__", "get([])[0]", "held[0] = 3"),
    "a weak dict": ("held = weakref.WeakValueDictionary(a=box)", "held['a'].gain", "box.gain = 3"),
    "a getter": ("held = operator.attrgetter('gain')", "held(box)", "box.gain = 3"),
    "a format": ("", "int('{0.gain}'.format(box))", "box.gain = 3"),
    "a dataclass as a dict": (
        "held = dataclasses.make_dataclass('Held', ['gain'])(1)",
        "sum(dataclasses.asdict(held).values())",
        "held.gain = 3",
    ),
    **{
        f"a {kind} that is {use}": (f"held, other = {kind}(odd=1), {kind}(odd=1)", read, "held.odd = 3")
        for kind in ("types.SimpleNamespace", "argparse.Namespace")
        for use, read in (("compared", "3 - 2 * (held == other)"), ("printed", "int(str(held)[-2])"))
    },
    "a key": ("held = {box: 0}", "next(iter(held)).gain", "box.gain = 3"),
    "a member of a set": ("held = {box}", "next(iter(held)).gain", "box.gain = 3"),
    "an array of objects": ("held = np.array([box])", "held[0].gain", "box.gain = 3"),
    "the order of a dict": ("held = dict(a=1, b=3)", "next(iter(held.values()))", "held['a'] = held.pop('a')"),
    "one attribute for another": ("", "getattr(box, 'other', 1)", "del box.gain; box.other = 3"),
    "all attributes at once": ("", "box.gain", "box.__dict__ = {'gain': 3}"),
    "a private slot": (
        "class Held:\n __slots__ = '__a'\n def get(self): return self.__a\nheld = Held(); held._Held__a = 1",
        "held.get()",
        "held._Held__a = 3",
    ),
    "a field in C": ("held = Exception(1)", "held.args[0]", "held.args = (3,)"),
    "an attribute of a tuple": ("class Held(tuple): gain = 1\nheld = Held()", "held.gain", "held.gain = 3"),
    "an attribute of an enum": ("held = enum.Enum('Held', 'A').A; held.gain = 1", "held.gain", "held.gain = 3"),
    "an attribute of a weight": ("", "getattr(self.layer.weight, 'gain', 1)", "model.layer.weight.gain = 3"),
    "an attribute of a function": ("held = lambda: 0; held.gain = 1", "held.gain", "held.gain = 3"),
    "reloaded code": ("held = lambda: 1", "held()", "held.__code__ = (lambda: 3).__code__"),
    "a closure that was empty": (
        "def make():\n get = lambda: gain if 'gain' in locals() else 1\n return get\n gain = 0\nheld = make()",
        "held()",
        "held.__closure__[0].cell_contents = 3",
    ),
    "an equal string": (
        "class Held(str): gain = 1\nheld = Held()",
        "held.gain",
        "held = Held(); held.gain = 3",
    ),
    "a default": ("held = lambda gain=1: gain", "held()", "held.__defaults__ = (3,)"),
    "another class": ("class Other(Base): get = lambda self: 3", "box.get()", "box.__class__ = Other"),
    "a new method": ("", "box.get()", "Plain.get = lambda self: 3"),
    "a special method": ("", "box()", "Base.__call__ = lambda self: 3"),
    "what a special method holds": ("Base.__call__ = lambda _, a=entries: a['gain']", "box()", "entries['gain'] = 3"),
    "a metaclass": ("class Meta(type): gain = 1\nclass Held(metaclass=Meta): pass", "Held.gain", "Meta.gain = 3"),
    "a private global": ("__C = box", "__C.gain", "box.gain = 3"),
    "a new global": ("", "globals().get('GAIN', 1)", "GAIN = 3"),
    "one of another module": ("held = types.ModuleType('held')", "getattr(held, 'gain', 1)", "held.gain = 3"),
    "one that hides a builtin": ("", "abs(1)", "abs = lambda _: 3"),
    "a builtin": ("", "GAIN", "builtins.GAIN = 3"),
    "a function of a library": ("", "np.sign(1)", "np.sign = lambda _: 3"),
    "what one in its place holds": ("np.sign = lambda _, a=entries: a['gain']", "np.sign(1)", "entries['gain'] = 3"),
    "a class of a library": ("held = lambda: 0", "3 - 2 * isinstance(held, types.FunctionType)", "held = 0"),
    "the environment": ("", "int(getenv('GAIN'))", "os.environ['GAIN'] = '3'"),
    "the environment by its name": ("", "int(os.environ['GAIN'])", "os.environ['GAIN'] = '3'"),
    "the command line": ("", "len(sys.argv)", "sys.argv += 'ab'"),
    "a transposed tensor": ("held = torch.tensor([[1, 1], [3, 1]])", "held[0, 1]", "held.data = held.data.t()"),
    "a shorter tensor": ("held = torch.ones(3)", "3 / len(held)", "held.data = held.data[:1]"),
    "a tensor's version": ("held = torch.ones(1)", "1 + held._version", "held.add_(0).add_(0)"),
    "a negative zero": ("held = 0.0", "2 - np.copysign(1, held)", "held = -0.0"),
    "a flag of torch": ("", "1 + 2 * torch.backends.cudnn.benchmark", "torch.backends.cudnn.benchmark = True"),
    "a mode of torch": ("", "1 + 2 * torch.is_anomaly_enabled()", "torch.set_anomaly_enabled(True)"),
    "the default dtype": ("", "torch.ones(1).element_size() // 2 - 1", "torch.set_default_dtype(torch.float64)"),
}
REFUSED = {
    "type array": ("held = array.array('i', [1])", "held[0]", "held[0] = 3"),
    "type c_int": ("held = multiprocessing.RawValue('i', 1)", "held.value", "held.value = 3"),
    "type cKDTree": (
        "from scipy.spatial import cKDTree; points = np.ones((1, 1)); held = cKDTree(points)",
        "held.data[0, 0]",
        "points.fill(3)",
    ),
    "type cython_function": (
        "from scipy.special.cython_special import round as held",
        "held(box.gain)",
        "box.gain = 3",
    ),
    "ContextVar.get": ("held = contextvars.ContextVar('held', default=1)", "held.get()", "held.set(3)"),
    "lock.locked": ("held = threading.Lock()", "1 + 2 * held.locked()", "held.acquire()"),
    "__subclasses__": ("", "len(Base.__subclasses__())", "held = [type(name, (Base,), {}) for name in 'AB']"),
}


@pytest.fixture
def program(monkeypatch):
    """Makes a script whose model multiplies by what it reads, and undoes what the script does to the process."""
    monkeypatch.setattr(builtins, "GAIN", 1, raising=False)
    monkeypatch.setattr("numpy.sign", abs)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(sys, "argv", ["script"])
    monkeypatch.setitem(os.environ, "GAIN", "1")
    monkeypatch.setitem(sys.modules, "script", script := types.ModuleType("script"))
    x = scene("native", 30)

    def make(setup, read, trains=True):
        exec(f"{PRELUDE}{setup}\ndef forward(self, x): return self.layer(x).features * float({read})", vars(script))
        script.model = type("Model", (torch.nn.Module,), {"forward": script.forward})()
        script.model.layer = sg.nn.SubMConv2d(4, 4, 3).to(x.features.device).requires_grad_(trains)
        return vars(script), sg.optimize(script.model, inplace=True), x

    yield make
    torch.set_default_dtype(torch.float32)
    torch.set_anomaly_enabled(False)


def assert_follows(scope, model, x, edit):
    plain = model.layer(x).features
    for _ in range(2):
        assert_same(model(x), plain)
    exec(edit, scope)
    assert_same(model(x), plain * 3)


@pytest.mark.parametrize("name", FOLLOWED)
def test_it_is_followed(name, program):
    setup, read, edit = FOLLOWED[name]
    scope, model, x = program(setup, read)
    assert_follows(scope, model, x, edit)
    assert is_traced(model)


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_followed_runs_eagerly(cause, program):
    setup, read, edit = REFUSED[cause]
    scope, model, x = program(setup, read)
    assert_follows(scope, model, x, edit)
    assert cause in sg.report(model)


def test_a_cache_that_the_model_fills_is_followed_from_its_second_call(program, caplog):
    scope, model, x = program("held = functools.cache(lambda: Plain())", "getattr(held(), 'gain', 1)")
    assert_follows(scope, model, x, "held().gain = 3")
    assert "convolutions" in sg.report(model) and not caplog.messages


def test_each_thread_reads_its_own_value(program):
    scope, model, x = program("held = threading.local()", "getattr(held, 'gain', 3)")
    scope["held"].gain, results = 1, []
    first = model(x)
    (thread := threading.Thread(target=lambda: results.append(model(x)))).start()
    thread.join()
    assert_same(results, [first * 3])


def test_inference_mode_is_told_from_no_grad(program):
    _, model, x = program("", "1 + 2 * torch.is_inference_mode_enabled()", trains=False)
    first = model(x)
    with torch.inference_mode():
        assert_same(model(x), first * 3)


@pytest.mark.parametrize(
    ("write", "unchanged"),
    [
        ("setattr(Plain, 'gain', 3)", "'gain' not in vars(Plain)"),
        ("setattr(Base, 'get', 3)", "box.get() == 1"),
        ("setattr(self.layer.weight, 'gain', 3)", "not vars(model.layer.weight)"),
        ("setattr(box, '__class__', Base)", "type(box) is Plain"),
        ("held.move_to_end('a')", "list(held) == ['a', 'b']"),
        ("held.update(c=held.pop('a'))", "list(held.items()) == [('a', 1), ('b', 2)]"),
    ],
)
def test_a_write_is_refused_and_undone(write, unchanged, program):
    scope, model, x = program("held = collections.OrderedDict(a=1, b=2)", f"{write} or 1")
    with pytest.raises(Refused, match="it changes"):
        Trace(model, model.forward.__wrapped__, ((x,), ()))
    assert eval(unchanged, scope)


def test_what_the_model_never_names_keeps_its_trace(program, monkeypatch):
    scope, model, x = program("held = functools.cache(lambda number: 1); held(0)", "box.gain * box() * held(0)")
    model(x)
    monkeypatch.setattr(runner, "Trace", None)
    for number in range(3):
        exec(f"step_{number} = Plain.step_{number} = model.layer.weight.step_{number} = held({number})", scope)
        model(x)
    assert is_traced(model)
