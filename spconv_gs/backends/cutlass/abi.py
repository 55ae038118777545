"""csrc/cuda/api.h. A struct goes as packed bytes, which costs the host a fraction of a ctypes Structure."""

import ctypes
import struct
from collections.abc import Callable
from typing import NoReturn

from spconv_gs.backends.base import Problem

Function = Callable[..., bytes | None]

ACTIVATIONS = {None: 0, "relu": 1, "leaky_relu": 2, "gelu": 3, "silu": 4}
FIELDS = {
    "SgLayer": "device offsets groups in_channels out_channels transposed",
    "SgPairs": "sources targets counts pitch",
    "SgTiles": "entries order schedule rows pitch bundle mirrored settled",
    "SgSharing": "shares least_steps finish_steps",
    "SgEpilogue": "scale bias residual wide_scale wide_bias activation gap slope",
    "SgShortcut": "features weight scale bias channels",
    "SgOperands": "features factor out scratch stream column_sums",
    "SgGemm": "a b d gather scatter m n k alpha beta device stream",
}
DOUBLES = ("slope", "alpha", "beta")


def _packer(name: str) -> Callable[..., bytes]:
    return struct.Struct("".join("d" if field in DOUBLES else "Q" for field in FIELDS[name].split())).pack


_layer, pairs, tiles, sharing, epilogue, shortcut, operands, gemm = map(_packer, FIELDS)


def layer(problem: Problem, layout: int = 0) -> bytes:
    return _layer(
        problem.device.index, problem.offsets, problem.groups, problem.in_channels, problem.out_channels, layout
    )


def function(library: ctypes.CDLL, name: str) -> Function:
    """It returns None, or a message for `fail`."""
    found = getattr(library, f"sg_{name}")
    found.restype = ctypes.c_char_p
    return found


def fail(message: bytes) -> NoReturn:
    raise RuntimeError(f"the cutlass back end could not launch a kernel: {message.decode()}")
