"""Starting a model from the weights of another, whose classes and features may differ."""

import torch
from torch import Tensor

from spconv_gs.segmentation import features
from spconv_gs.segmentation.network import Segmenter


def start_from(base: Segmenter, model: Segmenter) -> None:
    """A new feature starts with no effect, and a new class with random weights."""
    state, fresh = base.state_dict(), model.state_dict()
    channels = [list(base.chosen.scales), list(model.chosen.scales)]
    for key, start in (("stem.0.weight", 0), ("head.0.weight", model.width)):
        state[key] = _with_channels(state[key], start + features.FIXED_CHANNELS, *channels)
    rows = {code: row for row, entry in enumerate(base.scheme.classes) for code in entry.codes}
    for key in ("head.2.weight", "head.2.bias"):
        state[key] = torch.stack(
            [
                state[key][rows[entry.codes[0]]] if entry.codes[0] in rows else own
                for entry, own in zip(model.scheme.classes, fresh[key], strict=True)
            ]
        )
    model.load_state_dict(state)


def _with_channels(weight: Tensor, start: int, old: list[str], new: list[str]) -> Tensor:
    """The chosen fields' channels lie on the last axis, from `start` on."""
    columns = list(weight.unbind(-1))
    known = dict(zip(old, columns[start:], strict=False))
    columns[start : start + len(old)] = [known.get(name, torch.zeros_like(columns[0])) for name in new]
    return torch.stack(columns, -1)
