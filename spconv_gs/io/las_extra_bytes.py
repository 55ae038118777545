"""The records that describe a LAS file's extra bytes.

laspy reads only the first and only in UTF-8, drops `no_data`, and writes a false range. So they are hidden from it.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from spconv_gs.io import extras, fields

laspy = extras.load("laspy", "LAS or LAZ")
Descriptor = laspy.vlrs.known.ExtraBytesStruct
_HIDDEN, _USER, _RECORD = "LASF_spec", "LASF_Spec", 4


def hidden(head: bytes) -> bytes:
    return re.sub(rb"(?s)LASF_Spec(?=\0.{6}\x04\0)", _HIDDEN.encode(), head)


def _is_ours(record: Any) -> bool:
    return record.user_id in (_HIDDEN, _USER) and record.record_id == _RECORD


def add(point_format: Any, name: str, descriptor: Any) -> None:
    # Type 0 is plain bytes, whose number stands in place of the options.
    is_scaled, count = descriptor.data_type and (descriptor.scale or descriptor.offset), descriptor.num_elements()
    scaling = dict(scales=descriptor.scale or [1] * count, offsets=descriptor.offset or [0] * count)
    point_format.add_extra_dimension(laspy.ExtraBytesParams(name, descriptor.dtype(), **scaling if is_scaled else {}))


def read(header: Any) -> dict[str, Any]:
    """Gives the point format every described field, and one of plain bytes for what is left."""
    joined, records = laspy.vlrs.known.ExtraBytesVlr(), filter(_is_ours, [*header.vlrs, *(header.evlrs or [])])
    joined.parse_record_data(b"".join(record.record_data_bytes() for record in records))
    point_format, size, descriptors = header.point_format, header.point_format.size, dict[str, Any]()
    point_format.dimensions, rest = list(point_format.standard_dimensions), iter(joined.extra_bytes_structs)
    while (left := size - point_format.size) > 0:
        each = next(rest, Descriptor(b"ExtraBytes", (0, min(left, 255))))
        name = extras.decode(each.name) or "unnamed"
        if name not in descriptors or descriptors[name].data_type != each.data_type or not each.data_type:
            name = fields.unused(name, list(point_format.dimension_names))
            add(point_format, name, descriptors.setdefault(name, each))
    if left:
        raise ValueError("its points are smaller than the extra fields that it lists")
    return descriptors


def no_data(descriptor: Any) -> np.ndarray | None:
    return descriptor.no_data if descriptor.data_type else None


def write(header: Any, descriptors: dict[str, Any]) -> None:
    """Puts one record into `header`. It states no ranges, since the values may have changed."""
    table = np.frombuffer(bytearray().join(descriptors.values()), "V2, u1, u1, V60, (6,)u8, V80")
    _, types, options, _, ranges, _ = (table[name] for name in table.dtype.names or ())
    options[types > 0] &= 0xFF ^ Descriptor.MIN_BIT_MASK ^ Descriptor.MAX_BIT_MASK
    ranges[:] = 0
    place = next((index for index, record in enumerate(header.vlrs) if _is_ours(record)), len(header.vlrs))
    drop_records(header, _is_ours)
    if descriptors:
        header.vlrs.insert(place, laspy.VLR(_USER, _RECORD, "Extra Bytes Record", table.tobytes()))


def drop_records(header: Any, is_dropped: Callable[[Any], bool]) -> None:
    for records in (header.vlrs, header.evlrs or []):
        records[:] = [record for record in records if not is_dropped(record)]
