"""Runs a case of minkowski_cases.py, and reduces its results to what is recorded."""

import numpy as np
import torch


class Bench:
    """Makes inputs in float64, with values that depend on no version of torch."""

    def __init__(self, me, device="cpu"):
        self.me, self.device, self.random, self.leaves = me, device, np.random.RandomState(0), []

    def values(self, *shape):
        return torch.from_numpy(self.random.randn(*shape)).to(self.device)

    def leaf(self, *shape):
        self.leaves.append(self.values(*shape).requires_grad_())
        return self.leaves[-1]

    def coords(self, rows=60, axes=3, stride=1, samples=(0, 1), low=-4):
        """Some of them repeat."""
        positions = self.random.randint(low, low + (40, 11, 7, 4)[axes - 1], (rows, axes)) * stride
        return torch.from_numpy(np.c_[np.resize(samples, rows), positions]).int().contiguous().to(self.device)

    def points(self, rows=60, axes=3):
        coords = self.coords(rows, axes).double()
        coords[:, 1:] = (coords[:, 1:] / 2 + self.values(rows, axes)).float()
        return coords

    def tensor(self, rows=60, axes=3, stride=1, samples=(0, 1), low=-4, **options):
        coords, options = self.coords(rows, axes, stride, samples, low), {"tensor_stride": stride} | options
        return self.me.SparseTensor(self.leaf(rows, 3), coords, **options)

    def field(self, **options):
        return self.me.TensorField(self.leaf(60, 3), self.points(), **options)

    def layer(self, name, *args, **kwargs):
        return self.filled(getattr(self.me, f"Minkowski{name}")(*args, **kwargs))

    def filled(self, module):
        module.to(self.device, torch.float64)
        for _, parameter in sorted(module.named_parameters()):
            parameter.data.copy_(self.values(*parameter.shape))
            self.leaves.append(parameter)
        return module

    def cross(self, *window, axes=3):
        return self.me.KernelGenerator(*window, region_type=self.me.RegionType.HYPER_CROSS, dimension=axes)

    def arrays(self, result):
        """With the rows of a sparse tensor in the order of their coordinates."""
        if isinstance(result, self.me.SparseTensor):
            order = np.lexsort(result.C.cpu().numpy().T[::-1]).copy()
            return [result.F[order], result.C[order], torch.tensor(result.tensor_stride)]
        if isinstance(result, self.me.TensorField):
            return [result.F, result.C]
        if isinstance(result, list | tuple):
            return [array for part in result for array in self.arrays(part)]
        return [torch.as_tensor(result)]

    def run(self, case):
        """A case's results, and then their gradients by every leaf."""
        results = self.arrays(case(self))
        losses = [(each * pattern(each)).sum() for each in results if each.requires_grad]
        gradients = torch.autograd.grad(sum(losses), self.leaves, materialize_grads=True) if losses else ()
        return [each.detach().cpu().double() for each in (*results, *gradients)]


def pattern(like):
    return (
        torch.arange(1, like.numel() + 1, dtype=torch.float64, device=like.device).sqrt().mul(97).cos().view(like.shape)
    )


def digest(arrays):
    """The sizes, and one number in which every entry has a weight of its own."""
    weighted = sum(float((each * pattern(each)).sum()) * (1 + place) ** 0.5 for place, each in enumerate(arrays))
    return [" ".join("x".join(map(str, each.shape)) for each in arrays), weighted]
