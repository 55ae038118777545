"""Every engine test runs on each back end and dataflow: on the GPU if there is one, else in Triton's interpreter."""

import dataclasses
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import spconv_gs as sg
from helpers import DEVICE, has_cutlass
from spconv_gs.backends.triton import foresight

# They need toolchains of their own, which `make test-cuda` and `make test-ports` set up.
collect_ignore = ["cuda", "ports"]


def start_interpreter():
    """Triton patches its language again at every inner call, which takes most of the time. Once a launch will do."""
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    # It types an argument between 2^31 and 2^32 as 64 bits but holds it in 32, so a store would write half a word.
    def convert_whole(argument, convert=interpreter._implicit_cvt):
        converted = convert(argument)
        if isinstance(argument, int) and converted.dtype.primitive_bitwidth == 64:
            converted.handle.data = converted.handle.data.astype("int64")
        return converted

    interpreter._implicit_cvt = convert_whole

    # These checks assert only in debug builds, and triple the cost of all index arithmetic.
    interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)

    patched, launch, call = set(), InterpretedFunction.run, InterpretedFunction.__call__

    def launch_afresh(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    def call_patched(self, *args, **kwargs):
        if self.fn.__module__ in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    InterpretedFunction.run, InterpretedFunction.__call__ = launch_afresh, call_patched


if DEVICE.type == "cpu":
    start_interpreter()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
os.environ.pop("SPCONV_GS_BACKEND", None)


settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def nothing_foreseen():
    """So that which path a test takes does not depend on the tests before it."""
    foresight._forecasts.clear()


BACKENDS = ["reference", "cpu", "triton"] if DEVICE.type == "cpu" else ["reference", "triton"]
ENGINES = [f"{name}:{dataflow}" for name in BACKENDS for dataflow in ("fused", "per_offset")]
if has_cutlass:
    BACKENDS += ["cutlass"]
    ENGINES += ["cutlass", "cutlass:per_offset"]


@pytest.fixture(params=ENGINES)
def engine(request):
    with sg.use_backend(*request.param.split(":")):
        yield request.param


@pytest.fixture(params=BACKENDS)
def backend(request):
    """For tests that do not depend on the dataflow."""
    with sg.use_backend(request.param):
        yield request.param


@pytest.fixture
def data():
    if "SPCONV_GS_TEST_DATA" not in os.environ:
        pytest.skip("SPCONV_GS_TEST_DATA does not name a folder of real scans")
    return Path(os.environ["SPCONV_GS_TEST_DATA"])
