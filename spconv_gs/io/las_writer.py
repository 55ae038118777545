"""Writing LAS and LAZ, through laspy."""

import copy
import functools
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from spconv_gs.io import crs, fields, las_extra_bytes
from spconv_gs.io.cloud import PointCloud
from spconv_gs.io.las_extra_bytes import Descriptor, drop_records, laspy

RAW_AXES = ("X", "Y", "Z")
_MOST_STEPS = 2**31 - 1


def write(file: BinaryIO, path: Path, cloud: PointCloud, lossy: bool) -> None:
    if bad := int((~np.isfinite(cloud.xyz).all(1)).sum()):
        raise ValueError(f"LAS cannot hold the {bad} non-finite point(s); .ply, .pcd, .npz and text can")
    source, descriptors = cloud._kept.get("las"), dict(cloud._kept.get("descriptors", {}))
    coloured = all(colour in cloud.attributes for colour in fields.COLOURS)
    if coloured and (source is None or cloud.attributes["red"].dtype != np.uint16):
        cloud = cloud.with_attributes(fields.in_colour_depth(cloud.attributes, np.uint16))
    if source is None:
        header = laspy.LasHeader(version="1.4", point_format=6 + coloured + (coloured and "nir" in cloud.attributes))
    else:
        header = _copied(source, lossy)
    if cloud.crs != cloud._kept.get("crs"):
        _set_crs(header, cloud.crs)
    values = _place_fields(header, descriptors, cloud, strict=source is not None)
    points = laspy.PackedPointRecord.zeros(len(cloud), header.point_format)
    if len(cloud):
        points["return_number"] = points["number_of_returns"] = np.ones(len(cloud), np.uint8)
        for axis, name in enumerate(RAW_AXES):
            points[name] = _steps(header, cloud.xyz, axis, source is not None, lossy)
        for name, column in values.items():
            (points.array if name in descriptors else points)[name] = column
    las_extra_bytes.write(header, descriptors)
    is_laz = path.suffix.lower() == ".laz"
    # With "ignore", text that is not ASCII keeps its bytes.
    with laspy.LasWriter(file, header, is_laz, closefd=False, encoding_errors="ignore") as writer:
        writer.write_points(points)
        if header.evlrs:
            header.evlrs.write_to = functools.partial(header.evlrs.write_to, encoding_errors="ignore")
            writer.write_evlrs(header.evlrs)


def _copied(source: Any, lossy: bool) -> Any:
    header = copy.deepcopy(source)
    if header.start_of_waveform_data_packet_record and header.global_encoding.waveform_data_packets_internal:
        if not lossy:
            raise ValueError("it would lose the waveforms inside the source; pass `lossy=True` to go on without them")
        header.start_of_waveform_data_packet_record, header.global_encoding.waveform_data_packets_internal = 0, False
    # laspy writes no 1.0, which has the layout of 1.1, nor a point format that is newer than its version.
    least = next(minor for first, minor in ((6, 4), (4, 3), (2, 2), (0, 1)) if header.point_format.id >= first)
    header.version = laspy.header.Version(1, max(header.version.minor, least))
    # A COPC index describes the source's own chunks, so the copy is plain LAZ.
    drop_records(header, lambda record: record.user_id == "copc")
    return header


def _set_crs(header: Any, given: str | None) -> None:
    """As WKT. Before LAS 1.4 that record is only a convention, so a plain EPSG system goes into GeoTIFF keys there."""
    drop_records(header, lambda record: record.user_id == "LASF_Projection")
    if given is None:
        return
    system, is_wkt, is_recent = crs.parse(given), "[" in given, header.version.minor >= 4
    if system is None and not is_wkt:
        raise ValueError(f"pyproj does not know the coordinate system {given!r}")
    if system is not None and not is_recent and len(system.axis_info) == 2 and system.to_epsg():
        header.add_crs(system)
    else:
        header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr(given if is_wkt else system.to_wkt()))
        header.global_encoding.wkt = is_recent


def _steps(header: Any, xyz: np.ndarray, axis: int, keeps_scale: bool, lossy: bool) -> np.ndarray:
    """In the source's scale if that loses no digit, or else the coarsest from 0.01 down, or the finest that reaches."""
    values, scales = xyz[:, axis], [(header.scales[axis], header.offsets[axis])] * keeps_scale
    low, high = values.min(), values.max()
    for scale in (1 / 10**digits for digits in range(2, 13)):
        # An offset in the middle reaches twice as far.
        offset = np.floor(low) if high - np.floor(low) < _MOST_STEPS * scale else (low + high) / 2 // scale * scale
        scales += [(scale, offset)] * bool(high - offset < _MOST_STEPS * scale)
    exact = 4 * np.spacing(max(abs(low), abs(high)))
    for scale, offset in scales:
        steps = np.round((values - offset) / scale)
        moved = np.abs(steps * scale + offset - values).max()
        if moved <= exact and fields.fits(steps, np.int32):
            break
    else:
        if len(scales) == keeps_scale:
            raise ValueError(f"LAS cannot hold {fields.AXES[axis]} from {low:g} to {high:g}; .ply and .npz can")
        # Rounding is harmless where it is tiny beside the spread of most points, which a stray one does not widen.
        sample = np.unique(xyz[:: len(xyz) // 10_000 + 1, : max(axis + 1, 2)], axis=0)
        spread = np.median(np.abs(sample - np.median(sample, 0)), 0).max()
        if moved > max(1e-7 * spread, 1e-9 if spread < 0.1 else 1e-5) and not lossy:
            raise ValueError(
                f"{fields.AXES[axis]} runs from {low:.12g} to {high:.12g}, far beyond most points, so LAS would "
                f"round it to steps of {scale:g}. Remove the stray points, write .ply or .npz, or pass `lossy=True`"
            )
    header.scales[axis], header.offsets[axis] = scale, offset
    return steps.astype(np.int32)


def _place_fields(header: Any, descriptors: dict[str, Any], cloud: PointCloud, strict: bool) -> dict[str, np.ndarray]:
    """Each field's stored values under the name of a dimension. What has no exact place is added as extra bytes.

    With `strict`, the header is the source's own, and a field must fit the standard dimension that it came from.
    """
    dimensions = {each.name: each for each in header.point_format.dimensions if each.name not in RAW_AXES}
    left, placed = dict(cloud.attributes), {}
    for name, dimension in dimensions.items():
        found = [name] * (name in left) if strict else fields.matches(left, name)
        if not found and not strict and name == "classification" and cloud.label_field in left:
            found = [str(cloud.label_field)]
        if found and (values := _stored(dimension, left[found[0]])) is not None:
            placed[name] = values
            del left[found[0]]
        elif found and name in descriptors and las_extra_bytes.no_data(descriptors[name]) is None:
            header.point_format.remove_extra_dimension(name)  # It is added again, in another type.
            del descriptors[name]
        elif found and strict:
            span = np.sort(left[name], None)
            raise ValueError(
                f"point format {header.point_format.id} holds {name!r} as {dimension.min} to {dimension.max}, and the "
                f"values run from {span[0]} to {span[-1]}; write .ply or .npz, or use another field"
            )
    flat = fields.flattened(left.items())
    for name, values in flat.items():
        if name in (taken := [*header.point_format.dimension_names, *header.point_format.dtype().names]):
            name = fields.unused(name, [*taken, *flat])
        if len(name.encode()) > Descriptor.name.size:
            raise ValueError(f"a LAS field's name has at most 32 bytes, and {name!r} is longer")
        placed[name] = fields.stored(name, values)
        descriptors[name] = Descriptor(name.encode(), fields.NUMBER_TYPES.index(placed[name].dtype.str[1:]) + 1)
        las_extra_bytes.add(header.point_format, name, descriptors[name])
    return placed


def _stored(dimension: Any, values: np.ndarray) -> np.ndarray | None:
    """As the dimension stores them, if it can."""
    dtype = np.dtype(dimension.dtype or np.uint8)
    if values.shape[1:] != dtype.shape or (len(values) and values.dtype.kind not in "biuf"):
        return None
    if dimension.is_scaled:
        values = (values - dimension.offsets) / dimension.scales
        values = values.astype(dtype.base) if dtype.base.kind == "f" else values.round()
    fits = fields.fits(values, dtype.base) and (dimension.dtype is not None or values.max(initial=0) <= dimension.max)
    return values.astype(dtype.base) if fits else None
