"""Has the libraries of csrc/cuda hand over their launches, and finds the kernels' code in them."""

import ctypes
import functools
import re
import struct
from collections.abc import Iterator
from ctypes import CFUNCTYPE, POINTER, c_int, c_int64, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import torch

from spconv_gs.backends.cutlass import libraries
from spconv_gs.backends.jit import build, expected
from spconv_gs.exporting.gpu.commands import Launch, Recording, TensorMap
from spconv_gs.exporting.gpu.tensors import Tensors
from spconv_gs.exporting.network import Unexportable

_Launch = CFUNCTYPE(None, c_void_p, c_void_p, POINTER(c_void_p), POINTER(c_int64), c_int64)
_Encode = CFUNCTYPE(
    c_int, c_void_p, c_int, c_uint32, c_void_p, *[POINTER(c_uint64)] * 2, *[POINTER(c_uint32)] * 2, *[c_int] * 4
)
# cudaLaunchConfig_t and cudaLaunchAttribute.
_CONFIG, _ATTRIBUTE = struct.Struct("6INPPI"), struct.Struct("i4xqq48x")
# What stands for a tensor map in a kernel's parameters. Its number follows.
_TENSOR_MAP, _TENSOR_MAP_BYTES = b"a tensor map at:", 128
_SECTION, _SYMBOL = struct.Struct("<IIQQQQIIQQ"), struct.Struct("<IBBHQQ")


class Libraries:
    def __init__(self, recording: Recording, tensors: Tensors) -> None:
        self._recording, self._tensors = recording, tensors
        self._tensor_maps: list[TensorMap] = []
        self._callbacks: list[object] = []

    def library(self, unit: libraries.Unit, dtype: torch.dtype, device: torch.device) -> ctypes.CDLL:
        """In the place of `libraries.library`."""
        try:
            expected.compile_all()
            (path,) = libraries.built([libraries.library_of(unit, dtype, libraries.HOPPER)])
            library = build.load(path)
        except build.BuildError as error:
            raise unbuilt(error) from None
        anchor = ctypes.cast(library.sg_record, c_void_p).value or 0
        self._callbacks += [_Launch(functools.partial(self._launch, path, anchor)), _Encode(self._encode)]
        library.sg_record(*self._callbacks[-2:])
        return library

    def _encode(self, out: int, dtype: int, rank: int, address: int, *others: Any) -> int:
        sizes, strides, box, steps, *settings = others
        axes = list(zip(sizes[:rank], [0, *strides[: rank - 1]], box[:rank], steps[:rank], strict=True))
        mark = _TENSOR_MAP + struct.pack("q", len(self._tensor_maps))
        ctypes.memmove(out, mark.ljust(_TENSOR_MAP_BYTES, b"\0"), _TENSOR_MAP_BYTES)
        self._tensor_maps.append(TensorMap(address, [dtype, *settings], axes))
        return 0

    def _launch(self, path: Path, anchor: int, config: int, kernel: int, *arguments: Any) -> None:
        """An exception could not pass through the library, so whatever may fail waits for `made`."""
        *sizes, stream, listed, count = _CONFIG.unpack(ctypes.string_at(config, _CONFIG.size))
        attributes = list(_ATTRIBUTE.iter_unpack(ctypes.string_at(listed, count * _ATTRIBUTE.size)))
        parameters, starts, (places, lengths, given) = b"", [], arguments
        for place, length in zip(places[:given], lengths[:given], strict=True):
            starts.append(len(parameters))
            parameters += ctypes.string_at(place, length) + bytes(-length % _TENSOR_MAP_BYTES)
        words = struct.unpack(f"{len(parameters) // 8}Q", parameters)
        addresses = {8 * at: word for at, word in enumerate(words) if self._tensors.owner_of(word)}
        marks = re.finditer(_TENSOR_MAP, parameters)
        maps = {mark.start(): self._tensor_maps[words[mark.end() // 8]] for mark in marks}

        def made() -> Launch:
            return Launch(*_kernel_at(path, kernel - anchor), sizes, attributes, parameters, starts, addresses, maps)

        self._recording.launch(stream, made, [*addresses.values(), *(each.address for each in maps.values())])


def unbuilt(cause: object) -> Unexportable:
    return Unexportable(f"the cutlass back end cannot be built: {cause}. Under use_backend('triton') it is not needed")


@functools.cache
def _kernel_at(path: Path, distance: int) -> tuple[bytes, str]:
    """The cubin and the name of the kernel whose function on the host lies so far after `sg_record`."""
    sections = dict(_sections(path.read_bytes()))
    symbols = [
        (_text(sections[".strtab"], name), value) for name, *_, value, _ in _SYMBOL.iter_unpack(sections[".symtab"])
    ]
    on_host = {_unmarked(name) for name, value in symbols if value == dict(symbols)["sg_record"] + distance}
    for cubin in _cubins(sections[".nv_fatbin"]):
        for section, _ in _sections(cubin):
            if section.startswith(".text.") and _unmarked(name := section.removeprefix(".text.")) in on_host:
                return cubin, name
    raise RuntimeError(f"{path} holds no uncompressed code for {on_host}")


def _unmarked(name: str) -> str:
    """On the host, nvcc may mark a kernel's name as local."""
    return re.sub(r"L(?=\d)", "", name)


def _text(table: bytes, start: int) -> str:
    return table[start : table.index(0, start)].decode()


def _sections(elf: bytes) -> Iterator[tuple[str, bytes]]:
    (start,), (count, of_names) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<HH", elf, 0x3C)
    headers = list(_SECTION.iter_unpack(elf[start : start + count * _SECTION.size]))
    for name, _, _, _, offset, size, *_ in headers:
        yield _text(elf, headers[of_names][4] + name), elf[offset : offset + size]


def _cubins(fat: bytes) -> Iterator[bytes]:
    """The section is a row of containers, and a container a row of entries. Each starts with its two sizes."""
    while len(fat) >= 16:
        header, size = struct.unpack_from("<6xHQ", fat)
        entries, fat = fat[header : header + size], fat[max(header + size, 8) :]
        while entries:
            header, size = struct.unpack_from("<4xIQ", entries)
            code, entries = entries[header : header + size], entries[header + size :]
            if code.startswith(b"\x7fELF"):
                yield code
