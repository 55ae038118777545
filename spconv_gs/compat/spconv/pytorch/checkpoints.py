"""The layouts in which spconv's versions store a weight. A file does not name its own, so its shapes must tell."""

import threading
from typing import Any, NamedTuple

from torch import Tensor

import spconv_gs.compat.spconv.constants as constants

# spconv's letters: K is the output channel, C the input channel, and RS the kernel.
# Since 2.2 every layer is KRSC. In 2.1 those of the native algorithm are RSKC, and in 1.x all are RSCK.
_LAYOUTS = ("KRSC", "RSCK", "RSKC")
_SETTING = "set SPCONV_SAVED_WEIGHT_LAYOUT to RSCK for a file of spconv 1.x, RSKC for 2.0 or 2.1, or KRSC"


class _Doubt(NamedTuple):
    """A weight whose shape fits several layouts."""

    key: str
    fits: tuple[str, ...]
    own: str
    native_in_2_1: bool

    def settled(self, seen: set[str]) -> str | None:
        """By the layouts of the file's other weights."""
        if "RSKC" in seen and "RSKC" in self.fits and (self.native_in_2_1 or "KRSC" not in self.fits):
            return "RSKC"
        if "RSCK" in seen and "RSCK" in self.fits:
            return "RSCK"
        if "KRSC" in seen and "KRSC" in self.fits:
            return "KRSC"
        if self.own in self.fits:
            return self.own
        return "KRSC" if "KRSC" in self.fits else None if self.native_in_2_1 else "RSCK"


class _Load(threading.local):
    """What the latest `load_state_dict` has met. Its list of errors tells it from the next."""

    errors: list[str] | None = None
    seen: set[str]
    guesses: dict[_Doubt, str | None]


_load = _Load()


def layout_of(key: str, shape: Any, wanted: Any, own: str, native_in_2_1: bool, errors: list[str]) -> str | None:
    """`wanted` is the layer's shape as KRSC. None if no layout fits, or if `errors` now says why one is not known."""
    if _load.errors is not errors:
        _load.errors, _load.seen, _load.guesses = errors, set(), {}
    fits = layouts_that_fit(shape, wanted)
    if (named := constants.SAVED_WEIGHT_LAYOUT) and named not in _LAYOUTS:
        raise ValueError(f"SPCONV_SAVED_WEIGHT_LAYOUT must be one of {', '.join(_LAYOUTS)}, got {named!r}")
    doubt = _Doubt(key, tuple(fits), own, native_in_2_1)
    if not fits or named:
        return doubt.settled({named}) if len(fits) > 1 else next(iter(fits), None)
    layout = fits[0] if len(fits) == 1 else doubt.settled(_load.seen)
    if layout is not None and (len(fits) == 1 or own not in fits):
        _load.seen.add(layout)
    if len(fits) > 1:
        _load.guesses[doubt] = layout
    # This weight may show that an earlier one was read wrongly.
    for each, guess in list(_load.guesses.items()):
        if guess is None or each.settled(_load.seen) != guess:
            del _load.guesses[each]
            errors.append(f"the shape of {each.key} does not tell whether it is {' or '.join(each.fits)}: {_SETTING}")
    return layout


def layouts_that_fit(shape: Any, wanted: Any) -> list[str]:
    return [layout for layout in _LAYOUTS if list(shape) == [wanted[axis] for axis in axes(layout, len(wanted))]]


def axes(layout: str, ndim: int) -> list[int]:
    """The permutation from KRSC."""
    out, *kernel, inp = range(ndim)
    return {"KRSC": [out, *kernel, inp], "RSCK": [*kernel, inp, out], "RSKC": [*kernel, out, inp]}[layout]


def rearranged(weight: Tensor, source: str, target: str) -> Tensor:
    given = axes(source, weight.ndim)
    return weight.permute([given.index(axis) for axis in axes(target, weight.ndim)]).contiguous()
