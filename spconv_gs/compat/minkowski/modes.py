"""MinkowskiEngine's enumerations. Programs also make them from their numbers."""

from enum import Enum, IntEnum

RegionType = IntEnum("RegionType", "HYPER_CUBE HYPER_CROSS CUSTOM", start=0)
BroadcastMode = IntEnum("BroadcastMode", "ELEMENTWISE_ADDITON ELEMENTWISE_MULTIPLICATION", start=0)
PoolingMode = IntEnum(
    "PoolingMode",
    """LOCAL_SUM_POOLING LOCAL_AVG_POOLING LOCAL_MAX_POOLING
    GLOBAL_SUM_POOLING_DEFAULT GLOBAL_AVG_POOLING_DEFAULT GLOBAL_MAX_POOLING_DEFAULT
    GLOBAL_SUM_POOLING_KERNEL GLOBAL_AVG_POOLING_KERNEL GLOBAL_MAX_POOLING_KERNEL
    GLOBAL_SUM_POOLING_PYTORCH_INDEX GLOBAL_AVG_POOLING_PYTORCH_INDEX GLOBAL_MAX_POOLING_PYTORCH_INDEX""",
    start=0,
)
SparseTensorOperationMode = Enum(
    "SparseTensorOperationMode", "SEPARATE_COORDINATE_MANAGER SHARE_COORDINATE_MANAGER", start=0
)
SparseTensorQuantizationMode = Enum(
    "SparseTensorQuantizationMode",
    "RANDOM_SUBSAMPLE UNWEIGHTED_AVERAGE UNWEIGHTED_SUM NO_QUANTIZATION MAX_POOL SPLAT_LINEAR_INTERPOLATION",
    start=0,
)

# These choose among ways to compute one result, so they are accepted to no effect.
ConvolutionMode = IntEnum("ConvolutionMode", "DEFAULT DIRECT_GEMM COPY_GEMM", start=0)
CoordinateMapType = IntEnum("CoordinateMapType", "CPU CUDA", start=0)
GPUMemoryAllocatorType = IntEnum("GPUMemoryAllocatorType", "PYTORCH CUDA", start=0)
MinkowskiAlgorithm = IntEnum("MinkowskiAlgorithm", "DEFAULT MEMORY_EFFICIENT SPEED_OPTIMIZED", start=0)
