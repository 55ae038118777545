"""Starts Triton's interpreter, without the overheads that would take most of the suite's time."""

import ctypes
import dataclasses
import os
import struct
import threading

import torch


def start():
    # Triton reads it while it is imported.
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.language import core
    from triton.runtime import interpreter

    _keep_large_arguments_whole(interpreter)
    _patch_once_a_launch(interpreter.InterpretedFunction)
    _remember_types(interpreter, core)
    # These checks assert only in debug builds, and triple the cost of all index arithmetic.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def list_launches(monkeypatch):
    """A launch packs its arguments for a recording, as those of the driver do."""
    import hardware
    from spconv_gs.backends.gpu_maps.built_maps import BuiltMap
    from spconv_gs.backends.jit.launch import Launcher
    from spconv_gs.backends.launch_lists import recordings

    call, by_tensors = Launcher.__call__, Launcher.by_tensors

    def record(launcher, dtypes, programs, arguments):
        layout = "q" + "".join("d" if isinstance(each, float) else "q" for each in arguments)

        def bind(starts):
            def run():
                count, *found = struct.unpack(layout, ctypes.string_at(starts[0], struct.calcsize(layout)))
                by_tensors(launcher, torch.device("cpu"), dtypes)(count, None, *found)

            return run, None

        recordings[threading.get_ident()].add(bind, struct.pack(layout, programs, *(each or 0 for each in arguments)))

    def by_address(launcher, device, dtypes):
        launch = by_tensors(launcher, device, dtypes)
        return lambda programs, stream, *given: (
            record(launcher, dtypes, programs, given) if recordings else launch(programs, stream, *given)
        )

    def with_tensors(launcher, programs, pointers, *numbers):
        if not recordings:
            return call(launcher, programs, pointers, *numbers)
        addresses = [None if each is None else each.data_ptr() for each in pointers]
        record(launcher, [None if each is None else each.dtype for each in pointers], programs, [*addresses, *numbers])

    hardware.forget_plans()
    monkeypatch.setattr(Launcher, "by_tensors", by_address)
    monkeypatch.setattr(Launcher, "__call__", with_tensors)
    monkeypatch.setattr(BuiltMap, "can_be_listed", True)


def _keep_large_arguments_whole(interpreter):
    """It types an argument between 2^31 and 2^32 as 64 bits but holds it in 32, so a store would write half a word."""

    def convert_whole(argument, convert=interpreter._implicit_cvt):
        converted = convert(argument)
        if isinstance(argument, int) and converted.dtype.primitive_bitwidth == 64:
            converted.handle.data = converted.handle.data.astype("int64")
        return converted

    interpreter._implicit_cvt = convert_whole


def _patch_once_a_launch(function):
    """Triton patches its language again at every inner call."""
    patched, launch, call = set(), function.run, function.__call__

    def launch_afresh(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    def call_patched(self, *args, **kwargs):
        if self.fn.__module__ in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    function.run, function.__call__ = launch_afresh, call_patched


def _remember_types(interpreter, core):
    """Every operation builds its result's type and shape afresh. Each is now built once, by Triton's own code."""
    numpy_types, blocks, tensors = {}, {}, {}

    def numpy_type(kind, find=interpreter._get_np_dtype):
        name = kind.scalar.name
        return numpy_types[name] if name in numpy_types else numpy_types.setdefault(name, find(kind))

    def new_block(self, element_ty, shape, build=core.block_type.__init__):
        key = element_ty.name, *[getattr(size, "value", size) for size in shape]
        if key not in blocks:
            build(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def new_tensor(self, handle, type, build=core.tensor.__init__):
        if type.name not in tensors:
            build(self, handle, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    interpreter._get_np_dtype, core.block_type.__init__, core.tensor.__init__ = numpy_type, new_block, new_tensor
