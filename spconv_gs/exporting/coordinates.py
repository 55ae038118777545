"""Follows what a model does with the columns of coordinates: it may convert, reorder and multiply them."""

from typing import NamedTuple

import torch
from torch import Tensor

from spconv_gs.inference.calls import Call
from spconv_gs.inference.values import Value, Values

# On integers each of these is linear, and so known from what it makes of an identity matrix.
_LINEAR = set("int long to type clone detach contiguous unbind select getitem flip stack cat concat mul".split())  # noqa: SIM905


class View(NamedTuple):
    """Some coordinates times `matrix`."""

    base: Value
    matrix: Tensor
    # Those of the example.
    actual: Tensor

    @classmethod
    def of(cls, base: Value, actual: Tensor) -> "View":
        return cls(base, torch.eye(actual.shape[1], dtype=torch.int64, device="cpu"), actual.long().cpu())

    @property
    def is_plain(self) -> bool:
        return self.columns() == ([*range(len(self.matrix))], [1] * len(self.matrix))

    def columns(self) -> tuple[list[int], list[int]] | None:
        """For each column its source and its factor, if it has each of the base's once."""
        used = self.matrix != 0
        if used.shape != (len(used),) * 2 or (used.sum(0) != 1).any() or (used.sum(1) != 1).any():
            return None
        return used.int().argmax(0).tolist(), self.matrix.sum(0).tolist()


def followed(call: Call, views: dict[Value, View], values: Values) -> dict[Value, View] | None:
    """The views that a call gives, which has run. All else that it reads is constant."""
    read = [views[value] for value in call.reads if value in views]
    if call.name not in _LINEAR or len({view.base for view in read}) > 1 or (call.name == "mul" and len(read) > 1):
        return None
    if call.name == "getitem" and not (type(call.args[1]) is tuple and call.args[1][0] in (slice(None), ...)):
        return None
    probes = values | {
        value: views[value].matrix.to(value.device, value.dtype) for value in call.reads if value in views
    }
    try:
        call.run(probes)
    except (RuntimeError, IndexError):  # It fits only the example's rows.
        return None
    found = {out: read[0]._replace(matrix=probes[out].long().cpu()) for out in call.outs}
    for out, view in found.items():
        if out.dtype not in (torch.int32, torch.int64) or view.matrix.shape[:1] != view.actual.shape[1:]:
            return None
        if not torch.equal(torch.tensordot(view.actual, view.matrix, 1), values[out].long().cpu()):
            return None
    return found
