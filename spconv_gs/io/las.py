"""LAS and LAZ, through laspy."""

import contextlib
import io
import struct
from pathlib import Path
from typing import Any

import numpy as np

from spconv_gs.io import crs, extras, las_extra_bytes
from spconv_gs.io.cloud import OWN_KEYS, PointCloud
from spconv_gs.io.las_writer import RAW_AXES
from spconv_gs.io.las_writer import write as write

laspy, lazrs = (extras.load(name, "LAS or LAZ") for name in ("laspy", "lazrs"))
_DAMAGE = (laspy.LaspyException, lazrs.LazrsError, EOFError, struct.error, MemoryError, OverflowError)
_CHUNK, _HEADER_BYTES, _RECORD_BYTES, _WKT_RECORD = 1 << 20, 375, 54, 2112


def read(path: Path, **_: object) -> PointCloud:
    with extras.explained("it is cut short or is no LAS/LAZ file, or is damaged", *_DAMAGE):
        header, body = _read_records(io.BytesIO(path.read_bytes()))
        descriptors = las_extra_bytes.read(header)
    las = laspy.LasData(header, laspy.PackedPointRecord.from_buffer(body, header.point_format))
    attributes = {name: np.array(las[name]) for name in header.point_format.dimension_names if name not in RAW_AXES}
    system, is_translated = _crs(header)
    cloud = PointCloud(las.xyz, attributes, system, "classification" if np.any(las.classification) else None)
    marks = {name: mark for name, each in descriptors.items() if (mark := las_extra_bytes.no_data(each)) is not None}
    own = [f"the no_data value of {name!r}" for name, mark in marks.items() if (las.points.array[name] == mark).any()]
    cloud._kept = dict(las=header, descriptors=descriptors, crs=system, extras=own + [OWN_KEYS] * (not is_translated))
    return cloud


def _read_records(file: io.BytesIO) -> tuple[Any, bytearray]:
    content = file.getbuffer()
    head = bytes(content[:_HEADER_BYTES]).ljust(_HEADER_BYTES, b"\0")
    start, records = struct.unpack_from("<II", head, 96)
    first, extended = struct.unpack_from("<QI", head, 235) if head[25] >= 4 else (0, 0)
    # laspy would read as many records as the header claims, past the end of the file.
    least = max(start, (records + extended) * _RECORD_BYTES, (first + 1) * bool(extended))
    if head[:4] == b"LASF" and least > len(content):
        raise ValueError("it ends before the records that its header lists")
    content[:start] = las_extra_bytes.hidden(bytes(content[:start]))
    reader = laspy.open(file, closefd=False)
    header, count, size = reader.header, reader.header.point_count, reader.header.point_format.size
    later = (first * bool(extended), header.start_of_waveform_data_packet_record)
    body = content[start : min([len(content), *(place for place in later if place >= start)])]
    if header.are_points_compressed:
        has_more = (count or len(body) > 16) and _has_more_compressed(content, header)
    elif len(body) < count * size:
        raise ValueError(f"its header promises {count} points, but it holds {len(body) // size}")
    else:  # Zeros are padding.
        has_more = any(body[count * size : len(body) // size * size])
    if has_more:
        raise ValueError(f"its header counts {count} points, but it holds more")
    # In chunks, so that a false count fails at the end of the data and does not size an allocation.
    with extras.explained(f"its header promises {count} points", lazrs.LazrsError):
        return header, bytearray().join(chunk.array for chunk in reader.chunk_iterator(_CHUNK))


def _has_more_compressed(content: memoryview, header: Any) -> bool:
    record, start = header.vlrs[header.vlrs.index("LasZipVlr")].record_data, header.offset_to_point_data
    # A writer that could not seek puts the table's place last.
    (table,) = struct.unpack_from("<Q", content, -8 if content[start : start + 8] == b"\xff" * 8 else start)
    # lazrs sizes an allocation by the table, and a damaged one would abort the process.
    entry, vlr = content[table : table + 8], lazrs.LazVlr(record)
    if len(entry) < 8 or any(entry[:4]) or int.from_bytes(entry[4:], "little") > len(content) // 20:
        raise ValueError("the table of its compressed chunks is missing or damaged")
    chunks = lazrs.read_chunk_table_only(io.BytesIO(content[table:]), vlr)
    if vlr.uses_variable_size_chunks():
        return bool(sum(points for points, _ in chunks) > header.point_count)
    # A writer may end on a chunk without points.
    sizes = [size for _, size in chunks if size > vlr.item_size()]
    last = header.point_count - (len(sizes) - 1) * vlr.chunk_size()
    if not sizes or not 0 < last < vlr.chunk_size():
        return bool(sizes) and last <= 0
    chunk = bytes(content[start + 8 + sum(sizes[:-1]) :][: sizes[-1]])
    if header.point_format.id >= 6:  # A chunk of layers has its count after its first point.
        return bool(struct.unpack_from("<I", chunk, vlr.item_size())[0] > last)
    # Decoding all of a chunk's points takes all its bytes. Very regular ones take none, but the returns count them.
    is_outnumbered = bool(sum(header.number_of_points_by_return) > header.point_count)
    for data, count in [(chunk[:-1], last), *[(chunk, last + 1)] * is_outnumbered]:
        with contextlib.suppress(lazrs.LazrsError):
            points = bytearray(count * vlr.item_size())
            lazrs.decompress_points_with_chunk_table(data, record, points, [(count, len(data))])
            return True
    return False


def _crs(header: Any) -> tuple[str | None, bool]:
    records = [each for each in [*header.vlrs, *(header.evlrs or [])] if each.user_id == "LASF_Projection"]
    for record in records:
        if record.record_id == _WKT_RECORD and b"[" in (wkt := record.record_data_bytes()):
            return extras.decode(wkt).strip("\0 \n"), True
    keys = {key.id: key.value_offset for each in records for key in getattr(each, "geo_keys", [])}
    may_be_degrees = np.abs([header.mins[:2], header.maxs[:2]]).max() <= 360
    return crs.from_keys(keys, may_be_degrees) if keys else (None, True)
