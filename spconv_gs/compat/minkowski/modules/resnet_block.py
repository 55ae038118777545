"""The blocks of ResNet. Checkpoints and subclasses depend on the names of their layers."""

from torch import nn

from spconv_gs._torch import children
from spconv_gs.compat.minkowski.conv import MinkowskiConvolution
from spconv_gs.compat.minkowski.norm import MinkowskiBatchNorm
from spconv_gs.compat.minkowski.rowwise import ACTIVATIONS
from spconv_gs.compat.minkowski.tensor import SparseTensor


class _Residual(nn.Module):
    expansion = 1
    # The layers before the sum.
    _BRANCH: tuple[str, ...]

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        dilation: int = 1,
        downsample: nn.Module | None = None,
        bn_momentum: float = 0.1,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        for number, (channels, size, step, spacing) in enumerate(self._layers(planes, stride, dilation), 1):
            conv = MinkowskiConvolution(inplanes, channels, size, step, spacing, dimension=dimension)
            self.add_module(f"conv{number}", conv)
            self.add_module(f"norm{number}", MinkowskiBatchNorm(channels, momentum=bn_momentum))
            inplanes = channels
        self.relu, self.downsample = ACTIVATIONS["MinkowskiReLU"](inplace=True), downsample

    def _layers(self, planes: int, stride: int, dilation: int) -> list[tuple[int, int, int, int]]:
        """Each convolution's output channels, size, stride and dilation."""
        raise NotImplementedError

    def forward(self, x: SparseTensor) -> SparseTensor:
        layers, y = children(self), x
        for name in self._BRANCH:
            y = layers[name](y)
        y += x if self.downsample is None else self.downsample(x)
        return layers["relu"](y)


class BasicBlock(_Residual):
    _BRANCH: tuple[str, ...] = "conv1", "norm1", "relu", "conv2", "norm2"

    def _layers(self, planes: int, stride: int, dilation: int) -> list[tuple[int, int, int, int]]:
        return [(planes, 3, stride, dilation), (planes, 3, 1, dilation)]


class Bottleneck(_Residual):
    expansion = 4
    _BRANCH: tuple[str, ...] = *BasicBlock._BRANCH, "relu", "conv3", "norm3"

    def _layers(self, planes: int, stride: int, dilation: int) -> list[tuple[int, int, int, int]]:
        return [(planes, 1, 1, 1), (planes, 3, stride, dilation), (planes * self.expansion, 1, 1, 1)]
