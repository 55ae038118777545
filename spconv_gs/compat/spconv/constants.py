"""Switches that callers read or assign. Only `SPCONV_ALLOW_TF32` and `SAVED_WEIGHT_LAYOUT` have an effect."""

import os
import sys
from types import ModuleType

from spconv_gs import planning

ALL_WEIGHT_IS_KRSC = True
FILTER_HWIO = False
SAVED_WEIGHT_LAYOUT = os.environ.get("SPCONV_SAVED_WEIGHT_LAYOUT", "")
SPCONV_ALLOW_TF32 = False
SPCONV_DEBUG_WEIGHT = False
SPCONV_DO_SORT = True
SPCONV_FX_TRACE_MODE = False
SPCONV_USE_DIRECT_TABLE = True


class _Switches(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "SPCONV_ALLOW_TF32":
            planning.tf32_requested = bool(value)


sys.modules[__name__].__class__ = _Switches
