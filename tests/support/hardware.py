"""Lets the test device pass for other hardware."""

import contextlib
from unittest import mock

import torch

from spconv_gs import backends, planning
from spconv_gs.backends import vendors
from spconv_gs.nn import fused


def forget_plans():
    planning.cache.clear()
    for cache in (
        fused._kernels,
        backends.resolve,
        backends._warn_once,
        vendors.target_of,
    ):
        cache.cache_clear()


@contextlib.contextmanager
def unchecked():
    """For tests that tamper with kernels, whose self-check would fail and be remembered."""
    forget_plans()
    with mock.patch.object(vendors.Target, "proven", True):
        try:
            yield
        finally:
            forget_plans()


@contextlib.contextmanager
def pretending(target, proven=True):
    with (
        mock.patch.object(vendors, "_identify", lambda device: target),
        mock.patch.object(vendors.Target, "proven", proven),
    ):
        forget_plans()
        try:
            yield
        finally:
            forget_plans()


@contextlib.contextmanager
def nvidia_gpu(major, minor=0):
    """As far as choosing goes, a GPU on which Triton runs. Nothing can be launched on it."""
    architecture = f"sm_{major}{minor}"
    with (
        mock.patch.object(torch.cuda, "get_device_capability", lambda device: (major, minor)),
        mock.patch.object(torch.version, "hip", None),
        mock.patch("spconv_gs.backends.triton.backend.Triton.refusal", lambda *_: None),
        pretending(vendors.Target(vendors.gpu_vendor(architecture), architecture, 132)),
    ):
        yield
