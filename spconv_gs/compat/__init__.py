"""Other libraries' APIs, one to a folder. spconv's can also be imported from here, as `spconv_gs.compat.pytorch`."""

from spconv_gs.compat import spconv
from spconv_gs.compat.aliasing import alias_submodules, install
from spconv_gs.compat.spconv import SPCONV_VERSION_NUMBERS, ConvAlgo, __version__, constants, core, pytorch, utils

alias_submodules(spconv, __name__)

__all__ = ["SPCONV_VERSION_NUMBERS", "ConvAlgo", "__version__", "constants", "core", "install", "pytorch", "utils"]
