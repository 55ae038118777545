"""Writes the file: a header, records of 64-bit words, and data. docs/runtime.md describes the format."""

import enum
import struct
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spconv_gs.exporting.network import Network, Unexportable, level_of
from spconv_gs.inference.values import leaves
from spconv_gs.io.atomic import replacing

VERSION = 1
ALIGNMENT = 256
_MAGIC = b"SPCONVGS"
# The checksum covers the second part, and all that follows.
_IDENTITY, _SIZES = struct.Struct("<8sII"), struct.Struct("<3q")
_DTYPES = (torch.int32, torch.float32, torch.float16, torch.bfloat16)
_MOST_DIMENSIONS = 8


class Kind(enum.IntEnum):
    """As in csrc/runtime/file.h."""

    TARGET, LEVEL, INPUT, OUTPUT, MEMORY = range(1, 6)
    TAKE_COORDS, TAKE_FEATURES, VOXELIZE, REACH, MAP, CONVOLVE, SUM, MAXIMUM, COPY_CHANNELS = range(16, 25)
    GIVE_COORDS, GIVE_FEATURES, GIVE_DENSE, GIVE_POINT_ROWS = range(25, 29)
    BUFFERS, KERNEL, STREAM, PLACES, COUNTS, LAUNCH, FILL, COPY, SIGNAL, WAIT, COUNTED = range(48, 59)


class Data:
    """Pieces of bytes, each aligned and followed by a zero."""

    def __init__(self) -> None:
        self.pieces: list[Any] = []
        self.size = 0

    def add(self, piece: "bytes | Tensor | Data") -> tuple[int, int]:
        """Where it starts, and its size."""
        if isinstance(piece, Data):
            parts = piece.pieces
        else:
            parts = [piece.reshape(-1).view(torch.uint8).numpy() if isinstance(piece, Tensor) else piece]
        start, size = self.size, sum(map(len, parts))
        self.pieces += [*parts, bytes(ALIGNMENT - size % ALIGNMENT)]
        self.size += size + len(self.pieces[-1])
        return start, size


class File:
    def __init__(self, network: Network, architecture: int, working_bytes: int) -> None:
        """With the records that all targets have."""
        self._words, self._data = bytearray(), Data()
        self.add(Kind.TARGET, architecture, network.axes, network.points is not None)
        for level in network.levels:
            self.add(Kind.LEVEL, level.capacity, level.samples or 0, level.shape or [0] * network.axes)
        for kind, tensors in ((Kind.INPUT, network.inputs), (Kind.OUTPUT, network.outputs)):
            for name, value in tensors.items():
                if len(value.shape) > _MOST_DIMENSIONS:
                    raise Unexportable(f"the output `{name}` has more than {_MOST_DIMENSIONS} dimensions")
                number = -1 if value.rows is None else level_of(value).number
                self.add(kind, name.encode(), _DTYPES.index(value.dtype), number, len(value.shape), value.shape)
        self.add(Kind.MEMORY, working_bytes)

    def add(self, kind: Kind, *fields: Any) -> None:
        """Lists are flattened. Bytes and tensors go into the data, and None stands for no bytes."""
        words = b"".join(map(self._packed, leaves(fields)))
        self._words += struct.pack("<2q", kind, len(words) // 8) + words

    def _packed(self, field: Any) -> bytes:
        if isinstance(field, int | float):
            return struct.pack("<d" if isinstance(field, float) else "<q", field)
        return struct.pack("<2q", *((0, 0) if field is None else self._data.add(field)))

    def write(self, path: Path) -> None:
        records_end = _IDENTITY.size + _SIZES.size + len(self._words)
        start = records_end + -records_end % ALIGNMENT
        sizes = _SIZES.pack(start + self._data.size, len(self._words) // 8, start)
        pieces: list[Any] = [sizes, self._words, bytes(start - records_end), *self._data.pieces]
        checksum = 0
        for piece in pieces:
            checksum = zlib.crc32(piece, checksum)
        with replacing(path) as file:
            file.writelines([_IDENTITY.pack(_MAGIC, VERSION, checksum), *pieces])
