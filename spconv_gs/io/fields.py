"""A cloud's fields, and the names that programs give to the usual ones."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike

AXES = ("x", "y", "z")
COLOURS = ("red", "green", "blue")
# In the order of their codes in LAS.
NUMBER_TYPES = ("u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8")
# Each usual name with its other spellings, the likeliest first.
_SPELLINGS = {
    "x": "easting east longitude lon long points0 posx positionx xcoord coordx",
    "y": "northing north latitude lat points1 posy positiony ycoord coordy",
    "z": "elevation elev altitude alt height points2 posz positionz zcoord coordz",
    "label": "labels semanticlabel semanticlabels semantic semclass class classid classification classes segment",
    "intensity": "intensities remission reflectance reflectivity strength i",
    "returnnumber": "returnnum returnno",
    "numberofreturns": "numreturns returncount",
    "red": "r diffusered",
    "green": "g diffusegreen",
    "blue": "b diffuseblue",
}
_ALIASES = {usual: (usual, *others.split()) for usual, others in _SPELLINGS.items()}


def plain(name: str) -> str:
    """Without letter case, punctuation, a unit in brackets, or the prefix that CloudCompare adds."""
    return re.sub(r"^scalar_|[(\[].*[)\]]\s*$|[\W_]", "", name.strip().casefold())


def matches(names: Iterable[str], wanted: str) -> list[str]:
    """Those of `names` that mean `wanted`, the likeliest first."""
    spellings = _ALIASES.get(plain(wanted), (plain(wanted),))
    found = [name for name in names if plain(name) in spellings]
    return sorted(found, key=lambda name: (name != wanted, spellings.index(plain(name))))


def is_usual(name: str) -> bool:
    return any(plain(name) in spellings for spellings in _ALIASES.values())


def has_axes(names: Collection[str]) -> bool:
    return all(matches(names, axis) for axis in AXES)


def axis_names(names: Collection[str]) -> list[str]:
    found = [matches(names, axis) for axis in AXES]
    if missing := [axis for axis, candidates in zip(AXES, found, strict=True) if not candidates]:
        raise ValueError(f"it has no {' or '.join(missing)} among its fields {list(names)}")
    return [candidates[0] for candidates in found]


def named(columns: Iterable[tuple[str, np.ndarray]]) -> dict[str, np.ndarray]:
    found: dict[str, np.ndarray] = {}
    for name, values in columns:
        if name in found:
            raise ValueError(f"it has several fields named {name!r}")
        found[name] = values
    return found


def unused(name: str, taken: Iterable[str]) -> str:
    return unused(f"source_{name}", taken) if name in list(taken) else name


def column_names(count: int, given: Sequence[str] | None = None) -> list[str]:
    """For columns that have none of their own. Past the position, their meaning is not guessed."""
    if given and len(given) != count:
        raise ValueError(f"`columns` has {len(given)} names, but it has {count} columns")
    return list(given or [*AXES, *(f"column_{number}" for number in range(4, count + 1))])


def flattened(fields: Iterable[tuple[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """One value a point in each field: a field of vectors becomes `name_0`, `name_1` and so on."""
    return named(
        (f"{name}_{index}" if values.ndim > 1 else name, values[(slice(None), *place)])
        for name, values in fields
        for index, place in enumerate(np.ndindex(values.shape[1:]))
    )


def fits(values: np.ndarray, dtype: DTypeLike) -> bool:
    """Whether `dtype` holds every value exactly."""
    if values.dtype.kind not in "biuf":
        return False
    if values.dtype == dtype:
        return True
    with np.errstate(invalid="ignore", over="ignore"):
        cast = values.astype(dtype)
        same_sign = np.array_equal(cast < 0, values < 0)
        return same_sign and np.array_equal(cast.astype(values.dtype), values, equal_nan=values.dtype.kind == "f")


def stored(name: str, values: np.ndarray, types: Sequence[str] = NUMBER_TYPES) -> np.ndarray:
    """In its own type if that is among `types`, or else in the first that holds it exactly."""
    if values.dtype.str[1:] in types:
        return values
    for dtype in types:
        if fits(values, dtype):
            return values.astype(dtype)
    raise ValueError(f"this format cannot hold the {values.dtype} values of the field {name!r}; .npz and .csv can")


def records(fields: Mapping[str, np.ndarray]) -> np.ndarray:
    """Packed and little-endian."""
    layout = [(name, values.dtype.newbyteorder("<"), values.shape[1:]) for name, values in fields.items()]
    return np.rec.fromarrays(list(fields.values()), np.dtype(layout))


def in_colour_depth(fields: Mapping[str, np.ndarray], dtype: DTypeLike) -> dict[str, np.ndarray]:
    """With colour in 8 or 16 bits. A channel that loses digits is also kept as it was, as `source_red` and so on."""
    result, names = dict(fields), [name for colour in COLOURS for name in matches(fields, colour)[:1]]
    if len(names) < 3 or any(fields[name].ndim > 1 for name in names):
        return result
    # Many LAS files have 8-bit numbers in their 16 bits, so the values tell the depth, and not the type.
    channels, wanted = np.stack([fields[name] for name in names]), 256 ** np.dtype(dtype).itemsize - 1
    is_fraction = channels.dtype.kind == "f" and ((channels >= 0) & (channels <= 1)).all()
    white = 1 if is_fraction else 255 if fits(channels, np.uint8) else 65535
    for name in names if is_fraction or fits(channels, np.uint16) else []:
        values = fields[name].astype(np.float64)
        result[name] = new = (values // 256 if white > wanted else np.round(values * wanted / white)).astype(dtype)
        # Programs widen 8 bits by 257 or by 256.
        if not any(np.allclose(new * factor, values, 0, 1e-7) for factor in (white / wanted, 256.0)):
            result[unused(name, fields)] = fields[name]
    return result


class Fields(Mapping[str, np.ndarray]):
    """Keeps the file's own names, and finds a field by its usual name too: "intensity" finds "scalar_Intensity"."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._arrays = dict(arrays)

    def __getitem__(self, name: str) -> np.ndarray:
        return self._arrays[next(iter(matches(self._arrays, name)), name)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{name!r}: {values.dtype}" for name, values in self._arrays.items()) + "}"
