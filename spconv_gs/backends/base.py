"""What a back end must offer. Planning a layer is separate from calling it, so that a call is cheap."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor

from kernel_maps.geometry import Geometry, Shape
from kernel_maps.segments import accumulator_dtype
from kernel_maps.sites import Sites
from kernel_maps.table import Table

if TYPE_CHECKING:
    from spconv_gs.backends.static import StaticMaps

# How matrix units may multiply fp32: as it is, rounded to TF32, or split into two or three bfloat16 parts, which takes
# three or six products. A back end may be more accurate than it is asked to be.
Precision = Literal["ieee", "tf32", "bf16x3", "bf16x6"]


class Activation(NamedTuple):
    name: Literal["relu", "leaky_relu", "gelu", "silu"]
    slope: float = 0.0

    def __call__(self, values: Tensor) -> Tensor:
        function = getattr(torch.nn.functional, self.name)
        return function(values, self.slope) if self.name == "leaky_relu" else function(values)


class Shortcut(NamedTuple):
    """A residual that is still to be worked out: `features @ weight.T * scale + bias`."""

    features: Tensor
    weight: Tensor
    scale: Tensor | None = None
    bias: Tensor | None = None


class Epilogue(NamedTuple):
    """`activation(sums * scale + bias + residual)`, applied before the sums are rounded."""

    scale: Tensor | None = None
    bias: Tensor | None = None
    residual: Tensor | None = None
    activation: Activation | None = None
    # Without a residual: aligned columns of a wider tensor, which a kernel may fill and return in place of a new one.
    into: Tensor | None = None
    # In the place of a residual, if the kernel's `takes_shortcut` has agreed.
    shortcut: Shortcut | None = None

    def apply(self, sums: Tensor) -> Tensor:
        if self.scale is not None:
            sums.mul_(self.scale)
        for term in (self.bias, self.residual):
            if term is not None:
                sums.add_(term)
        return self.activation(sums) if self.activation else sums


class Pass(enum.Enum):
    FORWARD = "forward"
    # The same weight, from its output side to its input side.
    INPUT_GRADIENT = "input gradient"
    WEIGHT_GRADIENT = "weight gradient"


class Problem(NamedTuple):
    """One layer, whatever its voxels. Channels are counted within a group.

    The weight is [groups * out_channels, offsets, in_channels]. Kernels take it rounded to `input_dtype`, and give its
    gradient in `weight_dtype`.
    """

    device: torch.device
    input_dtype: torch.dtype
    weight_dtype: torch.dtype
    output_dtype: torch.dtype
    offsets: int
    groups: int
    in_channels: int
    out_channels: int
    # The math mode.
    precision: Precision

    @classmethod
    def uniform(
        cls,
        device: torch.device,
        dtype: torch.dtype,
        offsets: int,
        groups: int,
        in_channels: int,
        out_channels: int,
        precision: Precision = "ieee",
    ) -> "Problem":
        return cls(device, dtype, dtype, dtype, offsets, groups, in_channels, out_channels, precision)

    @property
    def channels(self) -> tuple[int, int]:
        return self.in_channels, self.out_channels

    @property
    def depthwise(self) -> bool:
        return self.channels == (1, 1)

    def with_channels(self, in_channels: int, out_channels: int) -> "Problem":
        return self._replace(in_channels=in_channels, out_channels=out_channels)

    def seen_by(self, which: Pass) -> "Problem":
        return self.with_channels(self.out_channels, self.in_channels) if which is Pass.INPUT_GRADIENT else self

    def __str__(self) -> str:
        types = f"input {self.input_dtype}, weight {self.weight_dtype}, output {self.output_dtype}".replace(
            "torch.", ""
        )
        sizes = f"{self.in_channels} -> {self.out_channels} channels, {self.groups} group(s), {self.offsets} offset(s)"
        return f"{sizes} on {self.device}; {types}, math mode {self.precision}"


# (features, weight, table, mirrored, epilogue): `out[row] = sum over k of features[table[k, row]] @ weight[:, k].T`.
# `mirrored` takes the weight's offsets last to first.
Conv = Callable[[Tensor, Tensor, Table, bool, Epilogue | None], Tensor]
# (features, gradient, table, swapped, like): each offset's sum over its pairs of `outer(gradient, features)`, with the
# shape and dtype of the weight `like`.
# The table's rows are the gradient's and its entries the features', or the other way round if `swapped`.
Wgrad = Callable[[Tensor, Tensor, Table, bool, Tensor], Tensor]

# (features, epilogue): the epilogue alone, in a new tensor.
ElementwiseKernel = Callable[[Tensor, Epilogue], Tensor]


class Kernel(NamedTuple):
    """One pass of a layer: a `Conv` or a `Wgrad`, and what a plan prints of it."""

    run: Callable[..., Tensor]
    description: str
    # Says that it will run with such an epilogue, so that what it launches may compile together with other kernels.
    expect: Callable[[Epilogue | None], None] = lambda epilogue: None
    # The kernel that it hands a weight which lies as [offsets, in, out]. None where it copies that.
    for_offsets_first: Callable[[Epilogue | None], "Kernel | None"] = lambda epilogue: None
    # Whether `run` takes a list after the epilogue. It may append fp32 [shares, 2, channels]: for each share of the
    # rows, the sums of the products and of their squares.
    sums_columns: bool = False
    # What a weight gradient allocates for its partial sums.
    scratch_bytes: int = 0
    takes_shortcut: Callable[[Epilogue], bool] = lambda epilogue: False

    def noting(self, note: str) -> "Kernel":
        return self._replace(description=f"{self.description}; {note}")


class Plan:
    """A kernel for each pass of a layer. It prints which they are, and why."""

    __slots__ = ("backend", "conv", "dtype", "kernels", "problem", "sums_columns", "transposed_conv", "wgrad")

    def __init__(self, backend: "Backend", problem: Problem) -> None:
        self.backend, self.problem, self.dtype = backend, problem, problem.input_dtype
        self.kernels = {which: backend.kernel(problem, which) for which in Pass}
        self.conv: Conv = self.kernels[Pass.FORWARD].run
        self.sums_columns = self.kernels[Pass.FORWARD].sums_columns
        self.transposed_conv: Conv = self.kernels[Pass.INPUT_GRADIENT].run
        self.wgrad: Wgrad = self.kernels[Pass.WEIGHT_GRADIENT].run

    def __repr__(self) -> str:
        passes = [f"{which.value}: {kernel.description}" for which, kernel in self.kernels.items()]
        return "\n  ".join([str(self.problem), *passes, *self.backend.notes])


class Gemm(NamedTuple):
    """`d[:, scatter[j]] = alpha * a @ b[:, gather[j]] + beta * d[:, scatter[j]]`, where a zero `beta` reads no `d`.

    `b` and `d` are held as their transposes. No size is zero, the indices are valid and int32, and everything is
    contiguous and aligned. Both sizes of `a` are multiples of 8.
    """

    a: Tensor
    b_columns: Tensor
    d_columns: Tensor
    gather: Tensor
    scatter: Tensor
    alpha: float
    beta: float


class MapProblem(NamedTuple):
    """One direction of a layer's map, whatever its voxels."""

    device: torch.device
    coords_dtype: torch.dtype
    geometry: Geometry
    reverse: bool
    # The window that chooses its outputs, unless they are there already.
    generates: Geometry | None


class NormProblem(NamedTuple):
    device: torch.device
    channels: int
    activation: Activation | None
    dtype: torch.dtype
    # The dtypes of the weight, the bias, and the running mean, variance and count; None for those that are absent.
    terms: tuple[torch.dtype | None, ...]
    # Whether the batch's own statistics normalise it, and update the running ones if there are any.
    batch_statistics: bool
    # Whether calls may have their rows counted on the device, which costs each kernel a branch.
    counted: bool = False

    def kept(self, residual: Any, out: Any) -> tuple[Any, Any]:
        """Of the two, what the backward pass of a step with a residual needs. The other is None."""
        if self.activation is None:
            return None, None
        # The next layer keeps the output anyway, so where it tells the gradient, the residual can go.
        return (None, out) if self.activation.name == "relu" else (residual, None)


class NormTerms(NamedTuple):
    mean: Tensor
    variance: Tensor
    weight: Tensor | None
    bias: Tensor | None


class Running(NamedTuple):
    """A batch norm's buffers. Without a momentum they hold the plain average over all batches."""

    mean: Tensor
    variance: Tensor
    batches: Tensor
    momentum: float | None


class Norm(ABC):
    """`activation((x - mean) / sqrt(variance + eps) * weight + bias + residual)`, for two rows or more."""

    problem: NormProblem

    def expect(self, with_residual: bool, backward: bool, summed: bool = False) -> None:  # noqa: B027
        """As `Kernel.expect`, for one pass. If `summed`, the moments will come from `column_sums`."""

    @abstractmethod
    def forward(
        self,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        running: Running | None,
        eps: float,
        counted: Tensor | None = None,
        column_sums: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The result, and the mean and biased variance that it used. Updates `running` as torch does.

        Rows beyond `counted`, an int64 on the device, are padding. Neither pass reads or writes them.
        Only a problem that is `counted` takes one. `column_sums` are those of the convolution that made `x`.
        """

    @abstractmethod
    def repeat(self, x: Tensor, terms: NormTerms, eps: float, counted: Tensor | None = None) -> Tensor:
        """The result of a `forward` without a residual again, from the statistics that it gave."""

    @abstractmethod
    def backward(
        self,
        operands: list[Any],
        eps: float,
        needs_residual: bool,
        overwrite: bool,
        counted: Tensor | None = None,
        owns_gradient: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The gradients of `x`, the weight, the bias and the residual. With `overwrite`, the first replaces `x`.

        `operands` are the gradient, `x`, the `NormTerms`, the residual, and a ReLU's output, which may replace that.
        With `owns_gradient`, the residual's may replace the gradient.
        """


def torch_dense(features: Tensor, coords: Tensor, sizes: Shape) -> Tensor:
    out = features.new_zeros(sizes[0], features.shape[1], *sizes[1:])
    # The vmap of torch 2.4 takes no int32 indices.
    out.movedim(1, -1)[coords.long().unbind(1)] = features
    return out


class Backend(ABC):
    """Kernels over a `Table`, and a way to build tables. Sums are kept in at least fp32."""

    name: str
    sites: type[Sites]
    default_dataflow: str
    # Whether it builds maps, convolves and pools with the row counts on the device, as a captured graph must.
    has_static_maps = False

    def __init__(self, dataflow: str | None = None) -> None:
        self.dataflow = dataflow or self.default_dataflow
        # Why the back ends ahead of it declined.
        self.notes: list[str] = []

    def refusal(self, device: torch.device) -> str | None:
        """Why it cannot start on the device, or None if it can."""
        return None

    @abstractmethod
    def kernel(self, problem: Problem, which: Pass) -> Kernel: ...

    def ahead(self) -> "Backend":
        """The back end to ask for kernels that are only expected. Asking it launches nothing."""
        return self

    def expect_map(self, problem: MapProblem) -> None:  # noqa: B027
        """As `Kernel.expect`, for the kernels that build a map."""

    def plan_norm(self, problem: NormProblem) -> Norm | None:
        """None where torch's own layers are the best that this back end has."""
        return None

    def plan_elementwise(self, dtype: torch.dtype) -> ElementwiseKernel | None:
        """None where torch's own operations are the best that this back end has."""
        return None

    @property
    def static_maps(self) -> "type[StaticMaps] | None":
        """Their class, if it `has_static_maps`."""
        if not self.has_static_maps:
            return None
        from spconv_gs.backends.gpu_maps import static_maps  # It needs Triton.

        return static_maps.StaticMaps

    def gs_gemm(self, gemm: Gemm) -> None:
        """Torch's own operations, unless a back end has a kernel."""
        a, b_columns, d_columns, gather, scatter, alpha, beta = gemm
        wide = accumulator_dtype(a.dtype)
        with torch.autocast(a.device.type, enabled=False):
            sums = b_columns[gather].to(wide) @ a.T.to(wide) * alpha
        d_columns[scatter] = (sums.add_(d_columns[scatter], alpha=beta) if beta else sums).to(a.dtype)

    def dense(self, features: Tensor, coords: Tensor, sizes: Shape) -> Tensor:
        """[samples, channels, *shape] for `sizes` (samples, *shape), from rows inside it that share no site."""
        return torch_dense(features, coords, sizes)

    @abstractmethod
    def sum_pool(self, features: Tensor, table: Table, row_scale: Tensor | None) -> Tensor:
        """The sum of the rows in each window, times that window's `row_scale`."""

    @abstractmethod
    def max_pool(self, features: Tensor, table: Table) -> tuple[Tensor, Tensor]:
        """The maximum of each window, or 0 if it is empty, and the first offset that holds it, as int16."""

    @abstractmethod
    def max_pool_gradient(self, gradient: Tensor, table: Table, marks: Tensor, own_marks: Tensor | None) -> Tensor:
        """The sum of the entries of `gradient` whose `marks` equal their offset, or the row's `own_marks`."""
