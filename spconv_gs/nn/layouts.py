"""spconv reads most size-1 weights as [in, out], and native layers as [out, in]. Their shapes are the same."""

from typing import Any

from torch import nn

from spconv_gs._torch import state_notes

# Saved state dicts hold this key, and the two values below, in their metadata.
_KEY = "size_1_weight"
_REMEDIES = {
    "[in, out]": "load sg.convert.from_spconv(state_dict, model)",
    "[out, in]": "load a plain dict in which it is weight.flatten(1).T.reshape(weight.shape)",
}


class MarksLayout(nn.Module):
    """Notes in its state dict how it reads a size-1 weight, and refuses one that was read the other way."""

    in_channels: int
    out_channels: int
    kernel_size: Any
    # spconv's name for a layer that reads it as [in, out].
    conv1x1 = False

    def _layout(self) -> str | None:
        if max(self.kernel_size) > 1 or 1 in (self.in_channels, self.out_channels):
            return None
        return "[in, out]" if self.conv1x1 else "[out, in]"

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        if (layout := self._layout()) and (notes := state_notes(state).get(kwargs.get("prefix", "")[:-1])):
            notes[_KEY] = layout
        return state

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *args: Any, **kwargs: Any
    ) -> None:
        saved, own = local_metadata.get(_KEY), self._layout()
        if saved and own and saved != own and f"{prefix}weight" in state_dict:
            raise RuntimeError(
                f"{prefix}weight comes from a size-1 layer that reads its values as {saved}, and this one reads them "
                f"as {own}, which would give other results: {_REMEDIES[saved]}"
            )
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **kwargs)
