"""The API of spconv 2.3.8 under `pytorch`, and that of 1.2.1 here, as a thin skin over the native engine."""

from spconv_gs.compat.missing import explain_missing_names
from spconv_gs.compat.spconv import adapters as adapters
from spconv_gs.compat.spconv import constants, conv, core, cppconstants, functional, modules, ops, pytorch, utils
from spconv_gs.compat.spconv.conv import (
    SparseConv2d,
    SparseConv3d,
    SparseConvTranspose2d,
    SparseConvTranspose3d,
    SparseInverseConv2d,
    SparseInverseConv3d,
    SubMConv2d,
    SubMConv3d,
)
from spconv_gs.compat.spconv.core import ConvAlgo
from spconv_gs.compat.spconv.modules import SparseModule, SparseSequential
from spconv_gs.compat.spconv.pytorch import (
    AddTable,
    ConcatTable,
    Identity,
    JoinTable,
    RemoveGrid,
    SparseConvTensor,
    SparseMaxPool2d,
    SparseMaxPool3d,
    ToDense,
    identity,
    pool,
    tables,
)
from spconv_gs.compat.spconv.pytorch.core import scatter_nd

# Callers parse this, so it carries no suffix.
__version__ = "2.3.8"
SPCONV_VERSION_NUMBERS = [2, 3, 8]
MODULE_ALIASES = {"identity": identity, "pool": pool, "tables": tables}
__all__ = [
    "SPCONV_VERSION_NUMBERS",
    "AddTable",
    "ConcatTable",
    "ConvAlgo",
    "Identity",
    "JoinTable",
    "RemoveGrid",
    "SparseConv2d",
    "SparseConv3d",
    "SparseConvTensor",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SparseMaxPool2d",
    "SparseMaxPool3d",
    "SparseModule",
    "SparseSequential",
    "SubMConv2d",
    "SubMConv3d",
    "ToDense",
    "constants",
    "conv",
    "core",
    "cppconstants",
    "functional",
    "modules",
    "ops",
    "pool",
    "pytorch",
    "scatter_nd",
    "tables",
    "utils",
]

_ADVICE = {
    "Use the layers, or ops.get_indice_pairs and ops.indice_conv": """get_indice_pairs_implicit_gemm implicit_gemm
        indice_maxpool_implicit_gemm indice_avgpool_implicit_gemm fused_indice_conv""",
    "Autograd differentiates ops.indice_conv and ops.indice_maxpool": """indice_conv_backward indice_maxpool_backward
        implicit_gemm_backward SparseConvFunction SubMConvFunction SparseInverseConvFunction SparseMaxPoolFunction""",
    "Boxes are no part of it: torchvision.ops, mmcv.ops and OpenPCDet have overlaps and suppression": """nms rbbox_iou
        rbbox_intersection rbbox_iou_loss non_max_suppression non_max_suppression_cpu rotate_non_max_suppression_cpu""",
    "There is no int8 path: use half precision and spconv_gs.optimize": "quantization",
    "Use torch.profiler, which shows each layer": "tools benchmark",
    "Use SparseConvTensor.dense": "pillar_scatter",
}
explain_missing_names(__name__, "spconv", {name: text for text, names in _ADVICE.items() for name in names.split()})
