"""What the ports have to run: MinkUNet as a user trains it and infers with it, and the layers that it lacks."""

import contextlib
import itertools

import torch

import spconv_gs as sg
from epilogues import with_epilogue
from helpers import DEVICE, EVERYTHING, cloud, sparse
from spconv_gs.backends.base import Activation, Epilogue, NormProblem, Running
from spconv_gs.backends.gpu_shared import points, rows
from spconv_gs.backends.triton import channelwise
from spconv_gs.backends.triton.norm import TritonNorm

# The constants that only say how many channels a kernel steps over.
_SIZES = ("IN_CHANNELS", "OUT_CHANNELS", "CHANNELS")
DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def minkunet():
    """It has every layer of 34C, with fewer repeats."""
    torch.manual_seed(0)
    return sg.models.MinkUNet(4, 20, "14").to(DEVICE)


def scan(count=100):
    torch.manual_seed(1)
    return sparse(cloud(count, (24, 24, 2)), 4)


def _autocast(x, dtype):
    return torch.autocast(x.device.type, dtype) if dtype.itemsize == 2 else contextlib.nullcontext()


def train(model, x, dtype):
    """The logits, and every gradient."""
    with _autocast(x, dtype):
        logits = model.train()(x).features
    return logits, *torch.autograd.grad(logits.float().square().sum(), list(model.parameters()))


@torch.no_grad()
def infer(model, x, dtype):
    """Eagerly, and through `optimize`."""
    with _autocast(x, dtype):
        return model.eval()(x).features, sg.optimize(model)(x).features


def launch_all(dtypes=DTYPES):
    """Unless `EVERYTHING` is asked for, two layers stand for the rest in the other dtypes than fp16."""
    for dtype in dtypes:
        models = [minkunet(), other_layers()] if EVERYTHING or dtype == torch.float16 else [_first_and_widest()]
        for model in models:
            for dataflow in ("per_offset", "fused"):
                with sg.use_backend("triton", dataflow):
                    train(model, scan(), dtype)
        with sg.use_backend("triton"):
            for model in models:
                infer(model, scan(), dtype)


def launch_products(dtypes):
    """The fused kernels at a network's widths, and the widest tile's whole epilogue."""
    widths = [8, 32, 64, 96, 256, 128]
    model = torch.nn.Sequential(*(sg.nn.SubMConv3d(*pair, 3) for pair in itertools.pairwise(widths))).to(DEVICE)
    for dtype in dtypes:
        with sg.use_backend("triton"):
            train(model, sparse(cloud(9), 8), dtype)
            with_epilogue(cloud(9), (128, 128), dtype)


def launch_for_export():
    """What a file for a GPU holds beside a network's kernels."""
    x, cloud_points = scan(), torch.rand(100, 4)
    count = torch.tensor([100])
    rows.reorder(x.coords, (0, 3, 2, 1), (1, 2, 2, 2))
    rows.dense(x.features, x.coords, count, (2, 24, 24, 2))
    channelwise.elementwise(x.features, Epilogue(*x.features[:2], x.features, Activation("gelu")))
    rows.clamp_count(count, count, 100)
    points.cells(cloud_points, [(axis, 0, 0.1, 10) for axis in range(3)], crops=True)
    points.means(cloud_points, x.coords[:, 1].contiguous(), (24, 4), torch.float16, 5)


def launch_after_cutlass():
    """A norm that starts from the column sums that CUTLASS's convolution leaves."""
    bn, terms = torch.nn.BatchNorm1d(32), (*[torch.float32] * 4, torch.int64)
    norm = TritonNorm(NormProblem(DEVICE, 32, None, torch.float16, terms, True, False))
    running, sums = Running(*bn.buffers(), bn.momentum), torch.ones(4, 2, 32)
    norm.forward(torch.ones(100, 32).half(), bn.weight, bn.bias, None, running, bn.eps, None, sums)


def _first_and_widest():
    return torch.nn.Sequential(sg.nn.SubMConv3d(4, 256, 5, bias=False), sg.nn.SubMConv3d(256, 256, 3)).to(DEVICE)


def other_layers():
    torch.manual_seed(0)
    return torch.nn.Sequential(
        sg.nn.FusedBlock(sg.nn.SubMConv3d(4, 40, 3, groups=2), sg.nn.BatchNorm(40), sg.nn.GELU()),
        sg.nn.SubMConv3d(40, 40, 3, groups=40),
        sg.nn.MaxPool3d((2, 2, 1)),
        sg.nn.AvgPool3d((3, 3, 1), (2, 2, 1)),
    ).to(DEVICE)


def one_of_each_kind(kernels, describe):
    """Of the kernels that differ only in how many channels they step over, the widest. `EVERYTHING` keeps them all.

    `describe` gives a kernel's name, the types of its pointers and its constants. Types count for products alone.
    """
    widest = {}
    for kernel in sorted(kernels, key=lambda kernel: [describe(kernel)[2].get(name, 0) for name in _SIZES]):
        name, types, constants = describe(kernel)
        if not EVERYTHING:
            types = types if "PRECISION" in constants else [kind is None for kind in types]
            constants = {name: value for name, value in constants.items() if name not in _SIZES}
        widest[repr((name, types, constants))] = kernel
    return list(widest.values())
