"""One of two gloo ranks. It compares its gradients under DistributedDataParallel with those of the joined batch.

python two_ranks.py RANK FOLDER DEVICE NORMS
"""

import contextlib
import copy
import datetime
import itertools
import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import spconv_gs as sg
import spconv_gs.compat.pytorch as spconv
from spconv_gs.segmentation import training
from spconv_gs.segmentation.classes import SCHEMES
from spconv_gs.segmentation.crops import Crop
from spconv_gs.segmentation.network import Segmenter
from spconv_gs.segmentation.ranks import Ranks

WIDTH, SHAPE = 16, (8, 8, 4)
# Voxels on each rank.
SPLITS = {"even": (90, 60), "second empty": (90, 0), "first empty": (0, 60), "one voxel": (90, 1)}


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        subm, down, up = convolutions()
        self.first = sg.nn.FusedBlock(subm, sg.nn.BatchNorm(WIDTH), sg.nn.SiLU())
        self.down = sg.nn.FusedBlock(down, nn.BatchNorm1d(WIDTH), nn.SiLU())
        self.up = sg.nn.FusedBlock(up, sg.nn.BatchNorm(WIDTH))

    def forward(self, x):
        x = self.first(x)
        return self.up(self.down(x), x)


def convolutions():
    halving = dict(kernel_size=2, stride=2, bias=False)
    subm = sg.nn.SubMConv3d(WIDTH, WIDTH, 3, bias=False)
    return subm, sg.nn.Conv3d(WIDTH, WIDTH, **halving), sg.nn.InverseConv3d(WIDTH, WIDTH, **halving)


def native():
    return nn.Sequential(*(nn.Sequential(conv, sg.nn.BatchNorm(WIDTH), sg.nn.SiLU()) for conv in convolutions()))


class OwnNorm(spconv.SparseModule):
    """A block that calls its norm itself, on the features or on the tensor."""

    def __init__(self, on_features):
        super().__init__()
        self.on_features, self.norm = on_features, (nn.BatchNorm1d if on_features else spconv.SparseBatchNorm)(WIDTH)

    def forward(self, x):
        return x.replace_feature(self.norm(x.features)) if self.on_features else self.norm(x)


def compat():
    layers = [
        spconv.SubMConv3d(WIDTH, WIDTH, 3, bias=False),
        spconv.SparseConv3d(WIDTH, WIDTH, 2, 2, bias=False, indice_key="half"),
        spconv.SparseInverseConv3d(WIDTH, WIDTH, 2, bias=False, indice_key="half"),
    ]
    norms = nn.BatchNorm1d(WIDTH), OwnNorm(True), OwnNorm(False)
    return spconv.SparseSequential(*itertools.chain(*zip(layers, norms, [nn.SiLU()] * 3, strict=True)))


MODELS = {"native": native, "fused": Fused, "compat": compat, "optimized": compat}


class Loss(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name, self.net = name, MODELS[name]()

    def forward(self, coords, features, weights):
        kind = spconv.SparseConvTensor if MODELS[self.name] is compat else sg.SparseTensor
        return (self.net(kind(features, coords, SHAPE, 2)).features * weights).sum()


def sample(index, rows):
    cells = torch.stack(torch.unravel_index(torch.randperm(256)[:rows], SHAPE), 1)
    return nn.functional.pad(cells, (1, 0), value=index).int(), torch.randn(rows, WIDTH), torch.randn(rows, WIDTH)


def worst_error(rank, device, name, rows, synced, autocast):
    """Over gradients and running statistics. DDP regroups its buckets after one step, and `optimize` settles in two."""
    torch.manual_seed(0)
    model = Loss(name).train(synced)
    alone = copy.deepcopy(model).double()
    model = (nn.SyncBatchNorm.convert_sync_batchnorm(model) if synced else model).to(device)
    assert sum(type(module) is nn.SyncBatchNorm for module in model.modules()) == 3 * synced
    shared = nn.parallel.DistributedDataParallel(sg.optimize(model, inplace=True) if name == "optimized" else model)
    errors = []
    for _ in range(2 + (name == "optimized")):
        samples = [sample(index, count) for index, count in enumerate(rows)]
        model.zero_grad(), alone.zero_grad()
        # The rounding is beside the point there, so no more kernels are compiled for it.
        with sg.use_backend("reference") if autocast else contextlib.nullcontext():
            with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
                loss = shared(*(part.to(device) for part in samples[rank]))
            # DDP averages over the ranks.
            (2 * loss).backward()
        coords, features, weights = map(torch.cat, zip(*samples, strict=True))
        alone(coords, features.double(), weights.double()).backward()
        errors += differences(model, alone)
    if name == "optimized" and min(rows) > 1:
        assert ("SyncBatchNorm" if synced else "3 norms") in sg.report(model), sg.report(model)
    return float(torch.stack(errors).max())


def differences(model, alone):
    got, want = ([*(p.grad for p in each.parameters()), *each.buffers()] for each in (model, alone))
    return [(a.cpu() - b).double().norm() / b.double().norm().clamp(1e-9) for a, b in zip(got, want, strict=True)]


def error_of_the_example(rank, device, synced):
    """Its own wrapping and loss, with unequal numbers of labels. In float64, so that no ReLU flips."""
    torch.manual_seed(0)
    os.environ["TORCHELASTIC_RUN_ID"] = "two ranks"
    model, ranks = Segmenter(SCHEMES["asprs"], 0.5).double().train(synced), Ranks(device, rank, 2)
    alone = copy.deepcopy(model)
    crops = [
        Crop(torch.rand(rows, 3).double() * 20, torch.rand(rows, 6).double(), torch.randint(-1, 3, (rows,)))
        for rows in (300, 100)
    ]
    shared = ranks.share(model.to(device))
    training.loss_of(shared, [crops[rank]], ranks).backward()
    xyz, described, labels = map(torch.cat, zip(*crops, strict=True))
    logits = alone(xyz, described, (torch.arange(400) >= 300).long())
    nn.functional.cross_entropy(logits, labels, ignore_index=-1).backward()
    return float(torch.stack(differences(model, alone)).max())


def stand_in_for_the_gpu():
    """Torch's SyncBatchNorm lacks only these five kernels on a CPU. Its own Python and collectives run as they are."""

    def stats(x, eps):
        variance, mean = torch.var_mean(x.float(), 0, correction=0)
        return mean, (variance + eps).rsqrt()

    def gather(x, means, inverses, running_mean, running_variance, momentum, eps, counts):
        shares, total = counts[:, None] / counts.sum(), counts.sum()
        mean = (shares * means).sum(0)
        variance = (shares * (inverses**-2 - eps + (means - mean) ** 2)).sum(0)
        running_mean.lerp_(mean, momentum)
        running_variance.lerp_(variance * total / (total - 1), momentum)
        return mean, (variance + eps).rsqrt()

    def normalize(x, weight, bias, mean, inverse, eps):
        return ((x - mean) * inverse * weight + bias).to(x.dtype)

    def reduce(gradient, x, mean, inverse, *_):
        total, moment = gradient.float().sum(0), (gradient * (x - mean)).sum(0)
        return total, moment, moment * inverse, total.clone()

    def spread(gradient, x, mean, inverse, weight, total, moment, counts):
        return ((gradient - (total + (x - mean) * inverse**2 * moment) / counts.sum()) * inverse * weight).to(x.dtype)

    torch.batch_norm_stats, torch.batch_norm_gather_stats_with_counts = stats, gather
    torch.batch_norm_elemt, torch.batch_norm_backward_reduce, torch.batch_norm_backward_elemt = (
        normalize,
        reduce,
        spread,
    )
    # The layer and DDP both check the device.
    nn.parallel.DistributedDataParallel._passing_sync_batchnorm_handle = lambda *_: None
    nn.SyncBatchNorm.forward = mock.patch("torch._C._get_privateuse1_backend_name", lambda: "cpu")(
        nn.SyncBatchNorm.forward
    )


def main(rank, folder, device, norms):
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False  # The bound is that of whole fp32.
    rank, device, synced = int(rank), torch.device(device), norms == "synced"
    store = Path(folder, "store").as_uri()
    dist.init_process_group("gloo", store, datetime.timedelta(seconds=120), world_size=2, rank=rank)
    if synced and device.type == "cpu":
        stand_in_for_the_gpu()
    errors = {}
    for name, (split, rows) in itertools.product(MODELS, SPLITS.items()):
        for autocast in (False, True)[: 1 + (synced and split == "second empty")]:
            case = f"{name}, {split}" + ", autocast" * autocast
            print(case, flush=True)
            errors[case] = worst_error(rank, device, name, rows, synced, autocast)
    if synced == (device.type == "cuda"):
        errors["example"] = error_of_the_example(rank, device, synced)
    Path(folder, f"{rank}.json").write_text(json.dumps(errors))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
