"""The records that describe a LAS file's extra bytes.

laspy reads only the first and only in UTF-8, drops `no_data`, and writes a false range. So they are hidden from it.
"""

import re
from typing import Any

import numpy as np

from spconv_gs.io import extras, fields

_HIDDEN, _USER, _RECORD = "LASF_spec", "LASF_Spec", 4
_DESCRIPTOR = np.dtype("<u2, u1, u1, S32, <u4, (3,)<u8, (6,)<u8, (3,)<f8, (3,)<f8, S32")
_DESCRIPTOR.names = ("reserved", "type", "options", "name", "unused", "no_data", "range", "scale", "offset", "text")
_NO_DATA, _RANGE, _SCALE, _OFFSET = 1, 6, 8, 16
Descriptors = dict[str, Any]


def hidden(head: bytes) -> bytes:
    return re.sub(rb"(?s)LASF_Spec(?=\0.{6}\x04\0)", _HIDDEN.encode(), head)


def _is_ours(record: Any) -> bool:
    return record.user_id in (_HIDDEN, _USER) and record.record_id == _RECORD


def new(name: str, code: int, options: int = 0) -> Any:
    if len(name.encode()) > _DESCRIPTOR["name"].itemsize:
        raise ValueError(f"a LAS field's name has at most 32 bytes, and {name!r} is longer")
    descriptor = np.zeros(1, _DESCRIPTOR)[0]
    descriptor["name"], descriptor["type"], descriptor["options"] = name.encode(), code, options
    return descriptor


def add(laspy: Any, point_format: Any, name: str, descriptor: Any) -> None:
    code, options = int(descriptor["type"]), int(descriptor["options"])
    # Type 0 is plain bytes, whose number stands in place of the options.
    count, dtype = ((code + 9) // 10, fields.NUMBER_TYPES[(code - 1) % 10]) if code else (options, "u1")
    scales = offsets = None
    if code and options & (_SCALE | _OFFSET):
        scales = descriptor["scale"][:count] if options & _SCALE else np.ones(count)
        offsets = descriptor["offset"][:count] if options & _OFFSET else np.zeros(count)
    dtype = dtype if count == 1 else f"{count}{dtype}"
    point_format.add_extra_dimension(laspy.ExtraBytesParams(name, dtype, scales=scales, offsets=offsets))


def read(laspy: Any, header: Any) -> tuple[Any, Descriptors]:
    """The point format with every described field, and one of plain bytes for what is left."""
    records = filter(_is_ours, [*header.vlrs, *(header.evlrs or [])])
    listed = np.frombuffer(bytearray().join(record.record_data_bytes() for record in records), _DESCRIPTOR)
    point_format, descriptors, rest = laspy.PointFormat(header.point_format.id), Descriptors(), iter(listed)
    while (left := header.point_format.size - point_format.size) > 0:
        descriptor = next(rest, new("ExtraBytes", 0, min(left, 255)))
        name = extras.decode(descriptor["name"].partition(b"\0")[0]) or "unnamed"
        if name not in descriptors or descriptors[name]["type"] != descriptor["type"] or not descriptor["type"]:
            name = fields.unused(name, list(point_format.dimension_names))
            add(laspy, point_format, name, descriptors.setdefault(name, descriptor))
    if left:
        raise EOFError("its points are smaller than the extra fields that it lists")
    return point_format, descriptors


def has_no_data(descriptor: Any) -> bool:
    return bool(descriptor["type"] and descriptor["options"] & _NO_DATA)


def uses_no_data(descriptor: Any, raw: np.ndarray) -> bool:
    if not has_no_data(descriptor):
        return False
    marks = descriptor["no_data"].view(f"<{raw.dtype.kind}8")[: raw[:1].size or 1]
    return bool((raw == (marks.astype(raw.dtype) if raw.dtype.kind == "f" else marks)).any())


def write(laspy: Any, header: Any, descriptors: Descriptors) -> None:
    """Puts one record into `header`. It states no ranges, since the values may have changed."""
    table = np.array(list(descriptors.values()), _DESCRIPTOR)
    table["options"][table["type"] > 0] &= 0xFF ^ _RANGE
    table["range"] = 0
    place = next((index for index, record in enumerate(header.vlrs) if _is_ours(record)), len(header.vlrs))
    for records in (header.vlrs, header.evlrs or []):
        records[:] = [record for record in records if not _is_ours(record)]
    if descriptors:
        header.vlrs.insert(place, laspy.VLR(_USER, _RECORD, "Extra Bytes Record", table.tobytes()))
