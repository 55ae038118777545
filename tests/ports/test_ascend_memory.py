"""Ascend's own compiler fits every kernel into the chip's memory. Run after other tests, it takes theirs too."""

import os
from concurrent.futures import ThreadPoolExecutor

import ascend_planning
import emulated_cann
import pytest
import torch
import workloads

import spconv_gs as sg
from hardware import pretending
from helpers import cloud, make_layer, sparse
from oracle import cube
from spconv_gs.backends import vendors


def describe(source):
    types = [None if name in source.constants else kind for name, kind in source.signature.items()]
    return source.name, types, source.constants


def describe_tile(source):
    """The 950's compiler takes seconds for a kernel, so it gets one of each name, and each tile of a product."""
    name, types, constants = describe(source)
    kept = ("PRECISION", "LAYOUT", "BM", "BN", "BK") if "PRECISION" in constants else ()
    return name, types[:1], {key: constants.get(key) for key in kept}


@pytest.fixture(scope="module")
def kernels():
    with pretending(vendors.Target(vendors.ASCEND, "any", 20)):
        workloads.launch_all()
    ours = [source for source in emulated_cann.kernels if source.fn.module.startswith("spconv_gs")]
    return workloads.one_of_each_kind(ours, describe)


@pytest.mark.parametrize("chip", ascend_planning.CHIPS)
def test_every_kernel_fits(kernels, chip):
    def fault_of(source):
        try:
            plan = ascend_planning.plan(source, chip)
        except ascend_planning.Unplanned as error:
            return str(error)
        if not 0 < max(plan.peaks.values()) <= 1 or plan.uses_cube != ("PRECISION" in source.constants):
            return f"{describe(source)}: {plan}"
        return None

    assert {"fused_conv", "offset_conv", "_partial_sums", "normalise"} < {source.name for source in kernels}
    if chip != "Ascend910B3" and not workloads.EVERYTHING:
        kernels = workloads.one_of_each_kind(kernels, describe_tile)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        assert list(filter(None, pool.map(fault_of, kernels))) == []


def test_an_oversized_tile_is_noticed(monkeypatch):
    monkeypatch.setattr(emulated_cann, "kernels", [])
    vendor = vendors.ASCEND._replace(conv=vendors.Tile(128, 512, 512, 1, 1))
    with pretending(vendors.Target(vendor, "any", 20)), sg.use_backend("triton"):
        make_layer("SubMConv", 512, 512, cube(1))(sparse(cloud(2), 512, torch.float32))
    with pytest.raises(ascend_planning.Unplanned, match="overflow"):
        ascend_planning.plan(emulated_cann.kernels[-1], "Ascend910B3")
