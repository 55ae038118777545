"""The right answers, from dense float64 convolution. Nothing here imports the engine."""

import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F


class Window(NamedTuple):
    size: tuple
    stride: tuple
    padding: tuple
    dilation: tuple

    @property
    def taps(self):
        return list(itertools.product(*map(range, self.size)))

    def centred(self):
        padding = tuple((k - 1) // 2 * d for k, d in zip(self.size, self.dilation, strict=True))
        return Window(self.size, (1,) * len(self.size), padding, self.dilation)


def cube(size, stride=1, padding=0, dilation=1, ndim=3):
    return Window(*((value,) * ndim for value in (size, stride, padding, dilation)))


def output_shape(shape, window, transposed):
    axes = zip(shape, *window, strict=True)
    if transposed:
        return tuple((n - 1) * s - 2 * p + d * (k - 1) + 1 for n, k, s, p, d in axes)
    return tuple((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes)


def _dense_conv(x, weight, stride, dilation, groups, transposed):
    """Unpadded, on [batch, channels, *grid]. Torch stops at three axes, so a fourth is a sum over its taps."""
    ndim = x.ndim - 2
    if ndim < 4 and not transposed:
        return getattr(F, f"conv{ndim}d")(x, weight.movedim(-1, 1), None, stride, 0, dilation, groups)
    if ndim < 4:
        blocks = weight.unflatten(0, (groups, -1)).movedim(-1, 1).flatten(0, 1)
        return getattr(F, f"conv_transpose{ndim}d")(x, blocks, None, stride, 0, 0, groups, dilation)
    span, total = dilation[0] * (weight.shape[1] - 1), 0
    for tap in range(weight.shape[1]):
        y = _dense_conv(x.movedim(2, 1).flatten(0, 1), weight[:, tap], stride[1:], dilation[1:], groups, transposed)
        y, start = y.unflatten(0, (len(x), -1)).movedim(1, 2), tap * dilation[0]
        if transposed:
            spread = y.new_zeros(*y.shape[:2], (y.shape[2] - 1) * stride[0] + span + 1, *y.shape[3:])
            spread[:, :, start : start + (y.shape[2] - 1) * stride[0] + 1 : stride[0]] = y
            total = total + spread
        else:
            total = total + y[:, :, start : y.shape[2] - span + start : stride[0]]
    return total


def _dense_pass(coords, features, weight, window, groups, transposed):
    """The dense result around the voxels, and the coordinates of its first cell."""
    size, stride, padding, dilation = (torch.tensor(values) for values in window)
    low, high = coords[:, 1:].amin(0), coords[:, 1:].amax(0)
    if transposed:
        corner, out_corner, extent = low, low * stride - padding, high - low + 1
    else:
        span = (size - 1) * dilation
        out_corner = (low + padding - span) // stride
        corner = out_corner * stride - padding
        extent = high + span - corner + 1
    at = (coords[:, 0], *(coords[:, 1:] - corner).T)
    grid = features.new_zeros(int(coords[:, 0].max()) + 1, *extent.tolist(), features.shape[1])
    grid = grid.index_put(at, features, accumulate=True).movedim(-1, 1)
    result = _dense_conv(grid, weight, window.stride, window.dilation, groups, transposed)
    return result.movedim(1, -1), F.pad(out_corner, (1, 0))


def boxed(weight, window, taps):
    """A weight [out, taps, in] as the whole window's, with zeros at the other positions."""
    whole = weight.new_zeros(len(weight), *window.size, weight.shape[-1])
    whole[(slice(None), *torch.tensor(taps).T)] = weight
    return whole


def sites(coords, window, transposed=False, shape=None, taps=None):
    """The set of output sites of a regular or transposed convolution."""
    coords = coords.cpu().long()
    ones = torch.ones(len(coords), 1, dtype=torch.float64)
    taps = window.taps if taps is None else taps
    hits, corner = _dense_pass(coords, ones, boxed(ones.new_ones(1, len(taps), 1), window, taps), window, 1, transposed)
    found = (hits[..., 0] > 0).nonzero() + corner
    if shape is not None:
        inside = (found[:, 1:] >= 0) & (found[:, 1:] < torch.tensor(output_shape(shape, window, transposed)))
        found = found[inside.all(1)]
    return set(map(tuple, found.tolist()))


def conv(coords, features, weight, window, out_coords, groups=1, transposed=False):
    """The dense convolution, in which duplicates add up, read at `out_coords`."""
    coords, out_coords = coords.cpu().long(), out_coords.cpu().long()
    if not len(coords):
        return features.new_zeros(len(out_coords), len(weight)) + 0 * (features.sum() + weight.sum())
    result, corner = _dense_pass(coords, features, weight, window, groups, transposed)
    at, limit = out_coords - corner, torch.tensor(result.shape[:-1])
    inside = ((at >= 0) & (at < limit)).all(1)
    return torch.where(inside[:, None], result[tuple((at * inside[:, None]).T)], 0)


def first_rows(coords):
    seen = {}
    return torch.tensor([seen.setdefault(tuple(site), row) for row, site in enumerate(coords.tolist())])


def submanifold(coords, features, weight, window, groups=1):
    """A row is its own centre tap, and a neighbouring site is represented by its first row."""
    coords, window = coords.cpu(), window.centred()
    first = first_rows(coords) == torch.arange(len(coords))
    centre = (slice(None), *((k - 1) // 2 for k in window.size))
    ring = weight.clone()
    ring[centre] = 0
    own = F.conv1d(features[:, :, None], weight[centre][:, :, None], groups=groups)[:, :, 0]
    return own + conv(coords[first], features[first], ring, window, coords, groups)


def pairs(fine, coarse, window):
    """For each offset, the set of (fine row, coarse row), from SciPy's tree."""
    from scipy.spatial import cKDTree

    fine, coarse = fine.cpu().long(), coarse.cpu().long()
    _, stride, padding, dilation = (torch.tensor(values) for values in window)
    tree, found = cKDTree(fine.numpy()), []
    for tap in window.taps:
        wanted = torch.cat([coarse[:, :1], coarse[:, 1:] * stride - padding + torch.tensor(tap) * dilation], 1)
        hits = tree.query_ball_point(wanted.numpy(), 0.5) if len(wanted) else []
        found.append({(row, target) for target, rows in enumerate(hits) for row in rows})
    return found
