"""In training, work on coordinates goes ahead of the layers, wherever that changes no result."""

import pytest
import torch
from torch import nn

import spconv_gs as sg
from helpers import DEVICE
from networks import scene
from optimizing import Small, is_traced
from spconv_gs.inference.chains import Chain
from spconv_gs.inference.training import MapsAhead
from trained import assert_trained_alike, features_on, pair


class Then(Small):
    def __init__(self, tail):
        super().__init__()
        self.tail, self.last, self.norm = tail, sg.nn.SubMConv2d(16, 4, 3), nn.BatchNorm1d(16)

    def forward(self, x):
        return self.tail(self, self.block(self.stem(x)))


def merged(self, y):
    coords = y.coords.clone()
    coords[:, 1:] //= 2
    sites, site_of_row = torch.unique(coords, dim=0, return_inverse=True)
    features = y.features.new_zeros(sites.shape[0], 16).index_add_(0, site_of_row, y.features)
    return self.last(sg.SparseTensor(features, sites))


def test_the_host_waits_for_all_maps_before_it_launches_a_chain(triton, monkeypatch):
    net, fast, order = *pair(Then(merged)), []
    for kind in (MapsAhead, Chain):
        monkeypatch.setattr(kind, "run", lambda *args, run=kind.run: order.append(type(args[0])) or run(*args))
    for rows in (30, 25):
        order.clear()
        assert_trained_alike(net, fast, features_on(scene("native", rows)))
        assert order == [MapsAhead, MapsAhead, Chain]


def edited_after_use(self, y):
    column = y.coords[:, 1].clone()
    z = y.features + column[:, None]
    column += 3
    return z + column[:, None]


def edited_through_what_may_be_a_view(self, y):
    """The slice is contiguous only in a cloud of at most 25 rows."""
    columns = y.coords.T.clone(memory_format=torch.contiguous_format)
    maybe_a_view = columns[:, :25].reshape(-1)
    z = y.features + maybe_a_view[:16]
    columns += 3
    return z + maybe_a_view[:16]


def edited_by_a_result(self, y):
    column = y.coords[:, 1].long()
    before = column[:, None]
    column += y.features.detach().new_ones(1, dtype=torch.int64)
    return y.features + before * 2


def counted(self, y):
    return self.norm(y.features) + self.norm.num_batches_tracked // 2


def drawn(self, y):
    z = y.features * torch.rand(16, device=DEVICE)
    return z + torch.randint(9, (16,), device=DEVICE)


def guarded(self, y):
    if y.features.ne(1234).any(1).sum() > 27:
        return y.features + y.coords[27, 1]
    return y.features


@pytest.mark.parametrize(
    "tail", [edited_after_use, edited_through_what_may_be_a_view, edited_by_a_result, counted, drawn, guarded]
)
def test_what_must_follow_a_layer_stays_behind_it(triton, tail):
    net, fast = pair(Then(tail))
    for rows in (30, 25):
        assert_trained_alike(net, fast, features_on(scene("native", rows)))
    assert is_traced(fast)
