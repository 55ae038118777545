"""Where spconv keeps `Identity`."""

from spconv_gs.compat.spconv.pytorch.modules import Identity

__all__ = ["Identity"]
