"""What the kernels must know of each kind of hardware, and which kind a device is. It needs no Triton."""

import functools
import sys
from typing import Any, NamedTuple

import torch

from spconv_gs.backends.base import Precision


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    # The index load takes half of the stages: five of them hold three buffers of rows.
    stages: int
    # Columns after the first `n`, for a count that is no power of two.
    tail: int = 0
    # The most for each thread, if not the vendor's.
    registers: int = 0
    # An epilogue takes the first `n` columns in 1, 2 or 4 pieces, as its terms would not all fit beside the sums.
    pieces: int = 1

    @property
    def columns(self) -> int:
        return self.n + self.tail

    def __str__(self) -> str:
        return f"tile {self.m}x{self.columns}x{self.k}, {self.warps} warp(s), {self.stages} stage(s)"


class Vendor(NamedTuple):
    # Triton's name for the back end that compiles for it.
    compiler: str
    # The largest tiles of a convolution and of its weight gradient.
    conv: Tile
    wgrad: Tile
    # The warps of a first layer's program, and of a norm's.
    warps: int = 4
    # The most `k` in whole fp32, whose operands lie in registers where the matrix units cannot take them.
    fp32_step: int = 64
    # The same where it is split into two parts. Three take as many registers as whole fp32.
    split_step: int = 64
    # A first layer's `k` in half precision.
    narrow_step: int = 64
    # Left to itself, ptxas spills a few registers to fit one more program on a processor.
    registers: int | None = None
    # Whether a product's loop would spill if it were unrolled.
    rolled: bool = False
    # The bytes of shared memory in one of NVIDIA's processors, and whether its matrix units read their operands there.
    shared: int = 0
    multiplies_in_shared: bool = False
    # Threads in a warp, and the most that one launch may have.
    lanes: int = 32
    most_threads: int | None = None
    # The elements in a tile of the weight gradient's last sum.
    summed: int = 2048
    # How its matrix units take fp32, other than whole.
    precisions: tuple[Precision, ...] = ()
    # Whether a gather reads what its mask excludes, so that tiles have to divide the channels.
    whole_tiles: bool = False

    def precision_for(self, wanted: Precision) -> Precision:
        """The fastest that it has of those that are as accurate."""
        choices: tuple[Precision, ...] = ("tf32", "bf16x3", "bf16x6", "ieee")
        return next(each for each in choices[choices.index(wanted) :] if each in (*self.precisions, "ieee"))


_KB = 1024
SHARED_FOR_DRIVER = _KB
# These tiles fit in 64 KB of shared memory, and spill no register. From Ampere on, the fused kernels get larger ones.
_NVIDIA = Vendor("cuda", Tile(64, 64, 32, 4, 3), Tile(64, 64, 32, 4, 3), precisions=("tf32", "bf16x3", "bf16x6"))
HOPPER = _NVIDIA._replace(shared=228 * _KB, multiplies_in_shared=True)
BLACKWELL = HOPPER._replace(fp32_step=16, registers=168)
# The A100, the A30 and Orin.
AMPERE = BLACKWELL._replace(shared=164 * _KB, multiplies_in_shared=False)
# Also the rest of Ampere and of Blackwell.
ADA = AMPERE._replace(shared=100 * _KB)
# Also Volta. They copy nothing ahead, and their matrix units take fp16 alone.
_SHORT = Tile(64, 64, 16, 4, 2)
TURING = ADA._replace(conv=_SHORT, wgrad=_SHORT, narrow_step=16, shared=64 * _KB, precisions=())
_BY_CAPABILITY = {80: AMPERE, 87: AMPERE, 90: HOPPER, 100: BLACKWELL, 103: BLACKWELL}
_AMD: dict[str, Any] = {"most_threads": 2**32 - 1, "precisions": ("bf16x3",)}
CDNA = Vendor("hip", Tile(128, 64, 32, 4, 2), Tile(64, 64, 32, 4, 2), lanes=64, **_AMD)
RDNA = Vendor(
    "hip", Tile(64, 64, 32, 8, 2), Tile(64, 64, 32, 8, 2), warps=8, fp32_step=16, split_step=16, rolled=True, **_AMD
)
ASCEND = Vendor("npu", Tile(64, 128, 64, 1, 1), Tile(64, 64, 64, 1, 1), summed=512, whole_tiles=True)
# Splitting would only slow it down.
INTERPRETER = HOPPER._replace(precisions=())

# Where the suite has run, and with which release of Triton. Elsewhere, kernels are checked before their first use.
_PROVEN, _PROVEN_RELEASE = ("sm_90", "interpreter"), (3, 6)


class Target(NamedTuple):
    vendor: Vendor
    architecture: str
    processors: int
    # Of the Triton that compiles for a GPU.
    release: tuple[int, ...] = _PROVEN_RELEASE

    @property
    def proven(self) -> bool:
        return self.architecture in _PROVEN and self.release == _PROVEN_RELEASE

    @property
    def modelled(self) -> bool:
        """Whether its tiles come from `tile_model`."""
        return self.vendor in (AMPERE, ADA, BLACKWELL)

    @property
    def has_bfloat16(self) -> bool:
        return self.vendor != TURING

    def product_in(self, precision: Precision) -> str:
        """Before Ampere, Triton uses the matrix units only on Turing, and only up to 3.2. Others need fp32 operands."""
        multiplies_fp16 = self.vendor != TURING or (self.architecture == "sm_75" and self.release < (3, 3))
        return precision if multiplies_fp16 else "widened"

    @property
    def hopper(self) -> bool:
        return self.architecture == "sm_90"


@functools.cache
def target_of(device: torch.device) -> Target:
    return _identify(device)


def _identify(device: torch.device) -> Target:
    if device.type == "npu":
        from triton.runtime import driver

        cores = driver.active.utils.get_device_properties(device.index)["num_aicore"]
        return Target(ASCEND, driver.active.get_current_target().arch, cores)
    if device.type != "cuda":
        return Target(INTERPRETER, "interpreter", 4)
    from spconv_gs.backends.jit import releases

    properties = torch.cuda.get_device_properties(device)
    # A ROCm build calls its devices cuda too, and gives an MI200 Hopper's compute capability of 9.0.
    if torch.version.hip is None:
        architecture = f"sm_{properties.major}{properties.minor}"
    else:
        architecture = properties.gcnArchName.partition(":")[0]
    return Target(gpu_vendor(architecture), architecture, properties.multi_processor_count, releases.RELEASE)


def gpu_vendor(architecture: str) -> Vendor:
    if architecture.startswith("sm_"):
        capability = int(architecture.removeprefix("sm_"))
        return TURING if capability < 80 else _BY_CAPABILITY.get(capability, ADA)
    return CDNA if architecture.startswith("gfx9") else RDNA


def how_to_install(device: torch.device) -> str:
    """Every vendor's Triton takes the name `triton`, so the one from PyPI would replace another."""
    if device.type == "npu":
        return "install triton-ascend"
    if device.type == "cuda" and torch.version.hip is not None:
        return "install the Triton that goes with your ROCm build of torch"
    return "install triton-windows" if sys.platform == "win32" else "install the extra `triton`"
