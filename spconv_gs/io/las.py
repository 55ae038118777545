"""LAS and LAZ, through laspy."""

import copy
import struct
import warnings
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from spconv_gs.io import extras, fields
from spconv_gs.io.cloud import PointCloud
from spconv_gs.io.options import Options

_CHUNK = 1 << 20
_RAW_AXES = ("X", "Y", "Z")
_EXTRA_TYPES = ("u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8")
_HEADER_BYTES, _RECORD_BYTES = 375, 54
_LONGEST_NAME = 32
_MOST_STEPS = 2**31 - 1


class _Source(NamedTuple):
    header: Any
    crs: str | None


def read(path: Path, options: Options) -> PointCloud:
    laspy, lazrs = (extras.load(name, "LAS or LAZ") for name in ("laspy", "lazrs"))
    try:
        with _open(laspy, path) as reader:
            header = reader.header
            _check_length(path, header)
            # In chunks, so that a false count fails at the end of the data and does not size an allocation.
            chunks = [chunk.array for chunk in reader.chunk_iterator(_CHUNK)]
    except lazrs.LazrsError as error:
        raise ValueError(
            f"it is cut short or is no LAS/LAZ file, or its header promises more points than it holds ({error})"
        ) from error
    except (laspy.LaspyException, EOFError, ValueError, struct.error) as error:
        raise ValueError(f"it is cut short or is no LAS/LAZ file: {error}") from error
    array = np.concatenate(chunks) if chunks else np.zeros(0, header.point_format.dtype())
    del chunks
    las = laspy.LasData(header, laspy.PackedPointRecord(array, header.point_format))
    attributes = {name: np.array(las[name]) for name in las.point_format.dimension_names if name not in _RAW_AXES}
    # Every LAS file has a classification, used or not.
    cloud = PointCloud(
        las.xyz, attributes, _crs(header), "classification" if attributes["classification"].any() else None
    )
    cloud._kept = {"las": _Source(header, cloud.crs)}
    return cloud


def _open(laspy: Any, path: Path) -> Any:
    _check_record_counts(path)
    try:
        return laspy.open(path)
    except (MemoryError, OverflowError) as error:
        raise EOFError("one of its records claims an impossible length") from error


def _check_length(path: Path, header: Any) -> None:
    size, count = path.stat().st_size, header.point_count
    if header.start_of_first_evlr * bool(header.number_of_evlrs) >= size:
        raise EOFError("it ends before the records that its header lists")
    if header.are_points_compressed:
        if count:
            _check_chunks(path, header)
        return
    later = [header.start_of_first_evlr * bool(header.number_of_evlrs), header.start_of_waveform_data_packet_record]
    end = min([size, *(start for start in later if start >= header.offset_to_point_data)])
    held = (end - header.offset_to_point_data) // header.point_format.size
    if held < count:
        raise EOFError(f"its header promises {count} points, but it holds {held}")
    if held > count:
        warnings.warn(f"{path} has room for {held} points, but only the {count} in its header are read", stacklevel=4)


def _check_record_counts(path: Path) -> None:
    """laspy would read as many records as the header claims, past the end of the file."""
    with path.open("rb") as file:
        head = file.read(_HEADER_BYTES).ljust(_HEADER_BYTES, b"\0")
    start, records = struct.unpack_from("<II", head, 96)
    (extended,) = struct.unpack_from("<I", head, 243) if head[25] >= 4 else (0,)
    if head.startswith(b"LASF") and max(start, (records + extended) * _RECORD_BYTES) > path.stat().st_size:
        raise EOFError("it ends before the records that its header lists")


def _check_chunks(path: Path, header: Any) -> None:
    """lazrs sizes an allocation by the table of chunks, and a damaged one would abort the process."""
    size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(header.offset_to_point_data)
        (table,) = struct.unpack("<q", file.read(8))
        if table == -1:  # A writer that could not seek puts it last.
            file.seek(-8, 2)
            (table,) = struct.unpack("<q", file.read(8))
        file.seek(min(max(table, 0), size))
        entry = file.read(8)
    if len(entry) < 8 or entry[:4] != bytes(4) or int.from_bytes(entry[4:], "little") > size // 20:
        raise EOFError("the table of its compressed chunks is missing or damaged")


def _crs_records(header: Any) -> list[Any]:
    return [record for record in [*header.vlrs, *(header.evlrs or [])] if record.user_id == "LASF_Projection"]


def _crs(header: Any) -> str | None:
    records = _crs_records(header)
    if not records:
        return None
    if wkt := next((record.string for record in records if "[" in getattr(record, "string", "")), None):
        return str(wkt).strip("\0 \n")
    pyproj = extras.load("pyproj", "A coordinate system in GeoTIFF keys")
    try:
        parsed = header.parse_crs()
    except pyproj.exceptions.CRSError:
        return None
    # For a projection that has no EPSG code, laspy gives the geographic system beneath it.
    if parsed is None or (parsed.is_geographic and np.abs([header.mins[:2], header.maxs[:2]]).max() > 360):
        return None
    return str(parsed.to_wkt())


def has_untranslated_crs(cloud: PointCloud) -> bool:
    """Whether its coordinate system is in GeoTIFF keys that only another LAS file can carry."""
    source = cloud._kept.get("las")
    return source is not None and cloud.crs is None and source.crs is None and bool(_crs_records(source.header))


def write(file: BinaryIO, path: Path, cloud: PointCloud) -> None:
    laspy = extras.load("laspy", "LAS or LAZ")
    if bad := int((~np.isfinite(cloud.xyz).all(1)).sum()):
        raise ValueError(f"LAS cannot hold the {bad} non-finite point(s); .ply, .pcd, .npz and text can")
    source = cloud._kept.get("las")
    header = _new_header(laspy, cloud) if source is None else copy.deepcopy(source.header)
    # A COPC index describes the source's own chunks, so the copy is plain LAZ.
    _drop_records(header, "copc")
    if cloud.crs != (source and source.crs):
        _drop_records(header, "LASF_Projection")
        if cloud.crs is not None:
            _add_crs(laspy, header, cloud.crs)
    values = _place_fields(laspy, header, cloud, strict=source is not None)
    las = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(len(cloud), header=header))
    for axis, name in enumerate(_RAW_AXES):
        steps = np.round((cloud.xyz[:, axis] - header.offsets[axis]) / header.scales[axis])
        if not fields.fits(steps, np.int32):
            raise ValueError(f"{name} is beyond the 2^31 steps of {header.scales[axis]:g} that its LAS header allows")
        las[name] = steps.astype(np.int32)
    if len(cloud):
        for name, column in ({"return_number": 1, "number_of_returns": 1} | values).items():
            las[name] = np.broadcast_to(column, len(cloud)) if np.isscalar(column) else column
    las.write(file, do_compress=path.suffix.lower() == ".laz")


def _drop_records(header: Any, user_id: str) -> None:
    for records in (header.vlrs, header.evlrs or []):
        records[:] = [record for record in records if record.user_id != user_id]


def _add_crs(laspy: Any, header: Any, crs: str) -> None:
    """As it is, if it is WKT. Before LAS 1.4 that record is only a convention, so GeoTIFF keys come first there."""
    is_wkt, is_recent = "[" in crs, header.version.minor >= 4
    if not (is_wkt and is_recent):
        pyproj = extras.load("pyproj", "Translating a coordinate system")
        try:
            header.add_crs(pyproj.CRS.from_user_input(crs))
            return
        except RuntimeError as error:
            if not is_wkt:
                raise ValueError(f"LAS {header.version} cannot hold the coordinate system {crs!r}: {error}") from error
    header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr(crs))
    header.global_encoding.wkt = is_recent


def _new_header(laspy: Any, cloud: PointCloud) -> Any:
    coloured = all(colour in cloud.attributes for colour in fields.COLOURS)
    header = laspy.LasHeader(version="1.4", point_format=6 + coloured + (coloured and "nir" in cloud.attributes))
    if len(cloud):
        header.offsets = np.floor(cloud.xyz.min(0))
        header.scales = np.array([_scale(column) for column in (cloud.xyz - header.offsets).T])
    return header


def _scale(distances: np.ndarray) -> float:
    """The coarsest power of ten from 0.01 down that loses no digit, or else the finest that reaches every point."""
    for digits in range(2, 10):
        steps = distances * 10**digits
        if steps.max() * 10 > _MOST_STEPS or np.abs(steps - steps.round()).max() < 2e-9 * 10**digits:
            break
    return 1 / 10**digits


def _place_fields(laspy: Any, header: Any, cloud: PointCloud, strict: bool) -> dict[str, Any]:
    """Each field's values under the name of a dimension. What has no exact place is added to `header` as extra bytes.

    With `strict`, the header is the source's own, and a field must fit the dimension that it came from.
    """
    dimensions = {each.name: each for each in header.point_format.dimensions if each.name not in _RAW_AXES}
    left, placed = dict(cloud.attributes), {}
    for name, dimension in dimensions.items():
        found = [name] * (name in left) if strict else fields.matches(left, name)
        if not found and not strict and name == "classification" and cloud.label_field in left:
            found = [str(cloud.label_field)]
        if found and _holds(dimension, left[found[0]]):
            values = left.pop(found[0])
            placed[name] = values if dimension.is_scaled else values.astype(np.dtype(dimension.dtype or np.uint8).base)
        elif found and strict:
            raise ValueError(
                f"point format {header.point_format.id} holds {name!r} as {dimension.min} to {dimension.max}, and the "
                f"values run from {left[name].min()} to {left[name].max()}; write .ply or .npz, or use another field"
            )
    for name, values in fields.flattened(left.items()).items():
        name = f"source_{name}" if name in (*dimensions, *_RAW_AXES) else name
        if len(name.encode(errors="replace")) > _LONGEST_NAME:
            raise ValueError(f"a LAS field's name has at most {_LONGEST_NAME} bytes, and {name!r} is longer")
        placed[name] = fields.stored(name, values, _EXTRA_TYPES)
        header.add_extra_dim(laspy.ExtraBytesParams(name, placed[name].dtype.str[1:]))
    return placed


def _holds(dimension: Any, values: np.ndarray) -> bool:
    if dimension.is_scaled or not len(values):
        return values.dtype.kind in "biuf"
    dtype = np.dtype(dimension.dtype or np.uint8)
    if values.shape[1:] != dtype.shape or not fields.fits(values, dtype.base):
        return False
    return dimension.dtype is not None or bool(values.max() <= dimension.max)
