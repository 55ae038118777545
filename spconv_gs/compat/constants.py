"""Switches that callers read or assign. They describe the weight layout; assigning them changes nothing."""

ALL_WEIGHT_IS_KRSC = True
FILTER_HWIO = False
SPCONV_ALLOW_TF32 = False
SPCONV_DO_SORT = True
SPCONV_FX_TRACE_MODE = False
SPCONV_USE_DIRECT_TABLE = True
