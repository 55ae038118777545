"""`spconv.functional` of 1.x."""

from spconv_gs.compat.spconv import ops
from spconv_gs.compat.spconv.ops import indice_maxpool
from spconv_gs.compat.spconv.pytorch.functional import of_kind

__all__ = ["indice_conv", "indice_inverse_conv", "indice_maxpool", "indice_subm_conv"]

indice_conv = of_kind(ops.indice_conv)
indice_inverse_conv = of_kind(ops.indice_conv, inverse=True)
indice_subm_conv = of_kind(ops.indice_conv, subm=True)
