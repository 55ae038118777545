"""Switches that callers read or assign. Only `SPCONV_ALLOW_TF32` has an effect."""

import sys
from types import ModuleType

from spconv_gs import planning

ALL_WEIGHT_IS_KRSC = True
FILTER_HWIO = False
SPCONV_ALLOW_TF32 = False
SPCONV_DO_SORT = True
SPCONV_FX_TRACE_MODE = False
SPCONV_USE_DIRECT_TABLE = True


class _Switches(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "SPCONV_ALLOW_TF32":
            planning.tf32_requested = bool(value)


sys.modules[__name__].__class__ = _Switches
