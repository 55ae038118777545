"""A call that records frees what it tried, recorded and checked before its graphs take their memory."""

import gc

import pytest
import torch

from networks import scene
from optimizing import is_traced, pair
from spconv_gs.inference.runner import Runner


def writes_to_its_dict(self, batch):
    batch["y"] = self.block(self.stem(batch["x"]))
    return batch


def is_recorded_twice(self, batch):
    batch["y"] = y = self.features(batch["x"]).T
    return y.contiguous() is y


def catches_its_refusal(self, batch):
    y = self.features(batch["x"])
    try:
        return y * bool(y.data_ptr())
    except Exception:
        return y


def is_refused_by_the_watcher(self, batch):
    y = self.features(batch["x"])
    torch.manual_seed(0)
    return y


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    ("forward", "traced"),
    [
        (lambda self, batch: [self.features(batch["x"])], True),
        (writes_to_its_dict, True),
        (is_recorded_twice, True),
        (lambda self, batch: (y := self.features(batch["x"]), y.data_ptr()), False),
        (lambda self, batch: (self.features(batch["x"]), object()), False),
        (catches_its_refusal, False),
        (is_refused_by_the_watcher, False),
    ],
)
def test_no_tensor_waits_for_the_collector(forward, traced, trains):
    fast, x = pair(forward)[1].train(trains), scene("native", 30)
    with torch.set_grad_enabled(trains):
        # Imports and compilers leave garbage of their own.
        pair(forward)[1].train(trains)({"x": x})
        while gc.collect():
            pass
        gc.set_debug(gc.DEBUG_SAVEALL)
        try:
            fast({"x": x})
            gc.collect()
            left = [tuple(each.shape) for each in gc.garbage if type(each) is torch.Tensor]
        finally:
            gc.set_debug(0)
            gc.garbage.clear()
    assert not left and is_traced(fast) == traced


def branches_late(self, x):
    y = self.features(x)
    return y + 1 if y.flatten().unique().numel() > 300 else y


@pytest.mark.parametrize("trains", [False, True])
def test_a_call_that_takes_another_branch_frees_its_first_try(trains, monkeypatch):
    fast, held = pair(branches_late)[1].train(trains), []
    record = Runner._record

    def count():
        return sum(type(each) is torch.Tensor and each.shape == (12, 16) for each in gc.get_objects())

    with torch.set_grad_enabled(trains):
        fast(scene("native", 90))
        monkeypatch.setattr(Runner, "_record", lambda *args: held.append(count()) or record(*args))
        gc.collect()
        before = count()
        fast(scene("native", 12))
    assert held == [before]
