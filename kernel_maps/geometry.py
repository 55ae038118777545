"""The window of a convolution, and the shapes that follow from it."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

MAX_DIMENSIONS = 4
MAX_OFFSETS = 8192
MAX_STEP = 2**31 - 1

Kind = Literal["submanifold", "regular", "transposed"]
PerAxis = int | Sequence[int]
Shape = tuple[int, ...]
# Some of a window's taps: "cross", or each one's position in the window.
Taps = str | Sequence[Sequence[int]] | None


def per_axis(name: str, value: Any, ndim: int, least: int, most: int = MAX_STEP) -> Shape:
    """One integer for each axis, from one for all or from a sequence, array or tensor."""
    items = value.tolist() if hasattr(value, "tolist") else value
    items = items if type(items) is list or (type(items) is not int and isinstance(items, Sequence)) else [items] * ndim
    try:
        numbers = tuple(map(operator.index, items))
    except TypeError:
        raise TypeError(f"{name} must be an integer or {ndim} integers, got {value!r}") from None
    if len(numbers) != ndim:
        raise ValueError(f"{name} must have one value for each of {ndim} axes, got {numbers}")
    if min(numbers) < least or max(numbers) > most:
        raise ValueError(f"{name} must lie between {least} and {most}, got {numbers}")
    return numbers


def cross(size: Shape) -> list[Shape]:
    """The positions on the lines through a window's centre, in ascending order."""
    if not all(k % 2 for k in size):
        raise ValueError(f"a cross runs through the window's centre, so kernel_size must be odd, got {size}")
    positions = itertools.product(*map(range, size))
    return [tap for tap in positions if sum(at != k // 2 for at, k in zip(tap, size, strict=True)) <= 1]


def offset_of(position: Sequence[int], size: Shape) -> int:
    """In a box, with the last axis fastest."""
    return sum(at * math.prod(size[axis + 1 :]) for axis, at in enumerate(position))


def _offsets_of(taps: Any, size: Shape) -> Shape:
    if isinstance(taps, str) and taps != "cross":
        raise ValueError(f"taps must be 'cross' or positions in the window, got {taps!r}")
    listed = cross(size) if isinstance(taps, str) else taps.tolist() if hasattr(taps, "tolist") else taps
    if not isinstance(listed, Sequence) or not all(isinstance(tap, Sequence) for tap in listed):
        raise TypeError(f"taps must be 'cross' or [taps, {len(size)}] positions in the window, got {taps!r}")
    offsets = []
    for tap in listed:
        position = per_axis("a tap", tap, len(size), -MAX_STEP)
        if not all(0 <= at < k for at, k in zip(position, size, strict=True)):
            raise ValueError(f"tap {position} lies outside kernel_size {size}: count from the window's first corner")
        offsets.append(offset_of(position, size))
    if not offsets or len(set(offsets)) < len(offsets):
        raise ValueError(f"taps must list at least one position, and none twice, got {listed}")
    return tuple(offsets)


class Geometry(NamedTuple):
    """Ties a coarse site to the fine sites `coarse * stride - padding + tap * dilation`.

    Inputs are fine and outputs coarse, except in a transposed convolution.
    """

    kind: Kind
    size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    # Cells added at the far end of a bounded fine grid: the output of a transposed convolution, or else the input.
    output_padding: Shape
    # Outputs lie at `floor(input / stride)` alone, instead of wherever a window holds an input.
    floor: bool = False
    # The offsets of the box that the kernel has, in the order of its weight. None is all of them.
    taps: Shape | None = None

    @classmethod
    def of(
        cls,
        kind: Kind,
        ndim: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        output_padding: PerAxis = 0,
        floor: bool = False,
        taps: Taps = None,
    ) -> "Geometry":
        size = per_axis("kernel_size", kernel_size, ndim, 1)
        stride = per_axis("stride", stride, ndim, 1)
        padding = per_axis("padding", padding, ndim, 0)
        dilation = per_axis("dilation", dilation, ndim, 1)
        output_padding = per_axis("output_padding", output_padding, ndim, 0)
        if math.prod(size) > MAX_OFFSETS:
            raise ValueError(f"kernel_size {size} has {math.prod(size)} offsets; the limit is {MAX_OFFSETS}")
        if any(extra >= max(s, d) for extra, s, d in zip(output_padding, stride, dilation, strict=True)):
            raise ValueError(
                f"output_padding {output_padding} must be smaller than stride {stride} or dilation {dilation}"
            )
        if kind == "submanifold":
            centred = tuple((k - 1) // 2 * d for k, d in zip(size, dilation, strict=True))
            if max(stride) != 1:
                raise ValueError(f"a submanifold convolution keeps its sites, so stride must be 1, got {stride}")
            if any(padding) and padding != centred:
                raise ValueError(
                    f"a submanifold convolution is always centred: leave padding out or give {centred}, got {padding}"
                )
            padding = centred
        if floor and kind != "regular":
            raise ValueError(f"floor chooses the sites of a regular convolution or pool, not of a {kind} one")
        offsets = None if taps is None else _offsets_of(taps, size)
        return cls(kind, size, stride, padding, dilation, output_padding, bool(floor), offsets)

    @property
    def kernel_shape(self) -> Shape:
        """The axes of a weight between its channels."""
        return self.size if self.taps is None else (len(self.taps),)

    @property
    def offsets(self) -> int:
        return math.prod(self.kernel_shape)

    @property
    def positions(self) -> list[Shape]:
        """Where each offset lies in the window."""
        box = list(itertools.product(*map(range, self.size)))
        return box if self.taps is None else [box[tap] for tap in self.taps]

    @property
    def is_symmetric(self) -> bool:
        """Whether the window has a centre, about which offset k mirrors offset K - 1 - k."""
        taps, last = self.taps or (), math.prod(self.size) - 1
        return last % 2 == 0 and all(tap + other == last for tap, other in zip(taps, taps[::-1], strict=True))

    @property
    def centre(self) -> int | None:
        """The offset that joins a site to itself in a submanifold convolution, if the kernel has it."""
        offset = offset_of([(size - 1) // 2 for size in self.size], self.size)
        return offset if self.taps is None else self.taps.index(offset) if offset in self.taps else None

    @property
    def spans(self) -> Shape:
        """The distance from the first tap to the last."""
        return tuple((k - 1) * d for k, d in zip(self.size, self.dilation, strict=True))

    @property
    def periods(self) -> Shape:
        """How far apart the taps lie that join one fine site to coarse ones."""
        return tuple(s // math.gcd(s, d) for s, d in zip(self.stride, self.dilation, strict=True))

    @property
    def windows_per_site(self) -> Shape:
        """The most such taps on each axis: one for size 2, stride 2."""
        return tuple(-(-k // period) for k, period in zip(self.size, self.periods, strict=True))

    @property
    def reach(self) -> "Geometry":
        """The geometry whose windows choose the output sites."""
        return Geometry.of("regular", len(self.size), self.stride, self.stride) if self.floor else self

    def changed(self, kind: Kind, output_padding: Shape) -> "Geometry":
        """The same window and taps, without `floor`. Torch 2.7 cannot trace `_replace`."""
        return Geometry(kind, self.size, self.stride, self.padding, self.dilation, output_padding, False, self.taps)

    def output_shape(self, shape: Shape | None, checked: bool = True) -> Shape | None:
        """The rule of dense convolution; an unbounded grid stays unbounded."""
        if shape is None or self.kind == "submanifold":
            return shape
        result = []
        for axis, n in enumerate(shape):
            stride, padding, span = self.stride[axis], self.padding[axis], (self.size[axis] - 1) * self.dilation[axis]
            if self.kind == "transposed":
                result.append((n - 1) * stride - 2 * padding + span + self.output_padding[axis] + 1)
            else:
                result.append((n + 2 * padding + self.output_padding[axis] - span - 1) // stride + 1)
        if checked and min(result) < 1:
            raise ValueError(f"{self} does not fit a grid of shape {shape}: the output shape would be {tuple(result)}")
        return tuple(result)

    def __str__(self) -> str:
        text = f"kernel_size={self.size}, stride={self.stride}, padding={self.padding}, dilation={self.dilation}"
        extra = "output_padding" if self.kind == "transposed" else "end_padding"
        if self.taps is not None:
            is_cross = self.is_symmetric and self.positions == cross(self.size)
            text += ", taps='cross'" if is_cross else f", {len(self.taps)} taps"
        return text + ", floor=True" * self.floor + f", {extra}={self.output_padding}" * any(self.output_padding)
