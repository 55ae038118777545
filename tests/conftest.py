"""Every engine test runs on each back end and dataflow: on the GPU if there is one, else in Triton's interpreter."""

import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import interpreter
import spconv_gs as sg
from helpers import DEVICE, has_cutlass
from spconv_gs.backends.gpu_maps import map_history

# They need toolchains of their own, which `make test-cuda` and `make test-ports` set up.
collect_ignore = ["cuda", "ports"]

if DEVICE.type == "cpu":
    interpreter.start()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
os.environ.pop("SPCONV_GS_BACKEND", None)


settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_collection_finish():
    """Spares the collector the millions of objects that imports leave."""
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_map_history():
    """So that which path a test takes does not depend on the tests before it."""
    map_history._predictions.clear()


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
