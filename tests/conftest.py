"""Every engine test runs on each back end and dataflow: on the GPU if there is one, else in Triton's interpreter."""

import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
os.environ.pop("SPCONV_GS_BACKEND", None)

import spconv_gs as sg

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["reference:per_offset", "reference:fused", "triton:fused", "triton:per_offset"])
def engine(request):
    with sg.use_backend(*request.param.split(":")):
        yield request.param


@pytest.fixture(params=["reference", "triton"])
def backend(request):
    """For tests that do not depend on the dataflow."""
    with sg.use_backend(request.param):
        yield request.param


@pytest.fixture
def data():
    if "SPCONV_GS_TEST_DATA" not in os.environ:
        pytest.skip("SPCONV_GS_TEST_DATA does not name a folder of real scans")
    return Path(os.environ["SPCONV_GS_TEST_DATA"])
