"""The API of spconv 2.3.8, as a thin skin over the native engine."""

from spconv_gs.compat.missing import explain_missing_names
from spconv_gs.compat.spconv import adapters as adapters
from spconv_gs.compat.spconv import constants, pytorch, utils
from spconv_gs.compat.spconv.core import ConvAlgo

# Callers parse this, so it carries no suffix.
__version__ = "2.3.8"
SPCONV_VERSION_NUMBERS = [2, 3, 8]
__all__ = ["SPCONV_VERSION_NUMBERS", "ConvAlgo", "constants", "pytorch", "utils"]

explain_missing_names(__name__, "spconv", {})
