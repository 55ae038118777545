"""The API of FlexGEMM 1.0, as a thin skin over the native engine."""

from spconv_gs.compat.flex_gemm import adapters as adapters
from spconv_gs.compat.flex_gemm import ops
from spconv_gs.compat.missing import explain_missing_names

MODULE_ALIASES = {
    "ops.grid_sample.grid_sample": ops.grid_sample,
    "ops.spconv.sparse_conv3d": ops.spconv,
    "ops.spconv.submanifold_conv3d": ops.spconv,
}
__all__ = ["ops"]

explain_missing_names(
    __name__,
    "flex_gemm",
    {
        "kernels": "Use the functions of flex_gemm.ops, or spconv_gs.lookup for a hash map",
        "serialize": "There are no Z-order or Hilbert codes: only ops.spconv and ops.grid_sample",
        "utils": "Nothing is tuned, so there is no cache to load or save",
        "GridSample3dFunction": "Use grid_sample_3d",
        "SparseConv3dFunction": "Use sparse_conv3d",
        "SubMConv3dFunction": "Use sparse_submanifold_conv3d",
    },
)
