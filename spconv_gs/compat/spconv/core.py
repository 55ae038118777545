"""spconv's choice of algorithm, which is accepted and has no effect."""

import enum


class ConvAlgo(enum.Enum):
    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2
    # Those of 1.x.
    Batch = 1
    BatchGemmGather = 2
