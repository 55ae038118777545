"""The API of MinkowskiEngine 0.5 as its master branch has it, as a thin skin over the native engine."""

# ruff: noqa: F401
import sys
from types import ModuleType

from spconv_gs.compat.minkowski import adapters, modules, rowwise, stored, utils
from spconv_gs.compat.minkowski import functional as MinkowskiFunctional
from spconv_gs.compat.minkowski import ops as MinkowskiOps
from spconv_gs.compat.minkowski.conv import (
    MinkowskiChannelwiseConvolution,
    MinkowskiConvolution,
    MinkowskiConvolutionBase,
    MinkowskiConvolutionTranspose,
    MinkowskiDepthwiseConvolution,
    MinkowskiGenerativeConvolutionTranspose,
)
from spconv_gs.compat.minkowski.coordinates import CoordinateMapKey
from spconv_gs.compat.minkowski.environment import (
    cuda_version,
    get_gpu_memory_info,
    is_cuda_available,
    set_gpu_allocator,
)
from spconv_gs.compat.minkowski.field import TensorField
from spconv_gs.compat.minkowski.functions import (
    MinkowskiDirectMaxPoolingFunction,
    MinkowskiInterpolationFunction,
    MinkowskiSPMMAverageFunction,
    MinkowskiSPMMFunction,
    spmm,
)
from spconv_gs.compat.minkowski.kernels import (
    KernelGenerator,
    convert_to_int_list,
    convert_to_int_tensor,
    get_kernel_volume,
)
from spconv_gs.compat.minkowski.manager import CoordinateManager
from spconv_gs.compat.minkowski.modes import (
    BroadcastMode,
    ConvolutionMode,
    CoordinateMapType,
    GPUMemoryAllocatorType,
    MinkowskiAlgorithm,
    PoolingMode,
    RegionType,
    SparseTensorOperationMode,
    SparseTensorQuantizationMode,
)
from spconv_gs.compat.minkowski.network import MinkowskiNetwork
from spconv_gs.compat.minkowski.norm import (
    MinkowskiBatchNorm,
    MinkowskiInstanceNorm,
    MinkowskiStableInstanceNorm,
    MinkowskiSyncBatchNorm,
)
from spconv_gs.compat.minkowski.ops import (
    MinkowskiStackCat,
    MinkowskiStackMean,
    MinkowskiStackSum,
    MinkowskiStackVar,
    MinkowskiToDenseTensor,
    MinkowskiToFeature,
    MinkowskiToSparseTensor,
    cat,
    dense_coordinates,
    mean,
    to_sparse,
    to_sparse_all,
    var,
)
from spconv_gs.compat.minkowski.ops import _sum as sum
from spconv_gs.compat.minkowski.pooling import (
    MinkowskiAvgPooling,
    MinkowskiMaxPooling,
    MinkowskiPoolingBase,
    MinkowskiPoolingTranspose,
    MinkowskiSumPooling,
)
from spconv_gs.compat.minkowski.resampling import MinkowskiInterpolation, MinkowskiPruning, MinkowskiUnion
from spconv_gs.compat.minkowski.rowwise import MinkowskiLinear, MinkowskiNonlinearityBase, MinkowskiSinusoidal
from spconv_gs.compat.minkowski.samples import (
    MinkowskiBroadcast,
    MinkowskiBroadcastAddition,
    MinkowskiBroadcastBase,
    MinkowskiBroadcastConcatenation,
    MinkowskiBroadcastMultiplication,
    MinkowskiGlobalAvgPooling,
    MinkowskiGlobalMaxPooling,
    MinkowskiGlobalPooling,
    MinkowskiGlobalSumPooling,
)
from spconv_gs.compat.minkowski.sharing import (
    clear_global_coordinate_manager,
    global_coordinate_manager,
    set_global_coordinate_manager,
    set_sparse_tensor_operation_mode,
    sparse_tensor_operation_mode,
)
from spconv_gs.compat.minkowski.tensor import SparseTensor
from spconv_gs.compat.minkowski.windowed import MinkowskiModuleBase
from spconv_gs.compat.missing import explain_missing_names

__version__ = "0.5.4"
cudart_version, set_memory_manager_backend, _C = cuda_version, set_gpu_allocator, sys.modules[__name__]
globals().update(rowwise.ACTIVATIONS)
stored.register(__name__)

# Whatever MinkowskiEngine's other files hold is found in the package itself.
_FILES = """Broadcast ChannelwiseConvolution Common Convolution CoordinateManager DepthwiseConvolution Interpolation
KernelGenerator Network Nonlinearity Normalization Pooling Pruning SparseTensor Tensor TensorField Union"""
MODULE_ALIASES: dict[str, ModuleType] = {
    **dict.fromkeys([*(f"Minkowski{name}" for name in _FILES.split()), "sparse_matrix_functions"], _C),
    "MinkowskiFunctional": MinkowskiFunctional,
    "MinkowskiOps": MinkowskiOps,
}
# MinkowskiEngine puts its own folder on the path, so programs also import those files by their bare names.
TOP_LEVEL_ALIASES = MODULE_ALIASES | dict.fromkeys(("MinkowskiEngineBackend", "MinkowskiEngineBackend._C"), _C)

# Names of this package's own files, such as `conv` and `tensor`, must not hide a program's after `import *`.
__all__ = ["MinkowskiFunctional", "MinkowskiOps", "modules", "utils"]
__all__ += [name for name, value in globals().items() if str(getattr(value, "__module__", "")).startswith(__name__)]

_LAYER_FOR_FUNCTION = {
    "Convolution": "Convolution",
    "ConvolutionTranspose": "ConvolutionTranspose",
    "LocalPooling": "AvgPooling",
    "LocalPoolingTranspose": "PoolingTranspose",
    "GlobalPooling": "GlobalPooling",
    "Broadcast": "BroadcastAddition",
    "InstanceNorm": "InstanceNorm",
    "Pruning": "Pruning",
    "Union": "Union",
}
_ADVICE = {
    **{f"Minkowski{name}Function": f"Use the layer Minkowski{layer}" for name, layer in _LAYER_FOR_FUNCTION.items()},
    **dict.fromkeys(("KernelRegion", "convert_region_type"), "Use KernelGenerator"),
    "MinkowskiAdaptiveLogSoftmaxWithLoss": "Use torch.nn.AdaptiveLogSoftmaxWithLoss on the features",
    "MinkowskiAvgUnpooling": "That is a name of MinkowskiEngine 0.4. The nearest is MinkowskiPoolingTranspose",
    "CoordsManager": "That is MinkowskiEngine 0.4's name for CoordinateManager",
    "gradcheck": "Use torch.autograd.gradcheck",
    "print_diagnostics": "Run python -m spconv_gs",
    "summary": "Print the model, or use torch.profiler",
}
explain_missing_names(__name__, "MinkowskiEngine", _ADVICE)
