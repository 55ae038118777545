"""The blocks of ResNet with squeeze and excitation."""

from torch import nn

from spconv_gs.compat.minkowski.modules.resnet_block import BasicBlock, Bottleneck
from spconv_gs.compat.minkowski.rowwise import ACTIVATIONS, MinkowskiLinear
from spconv_gs.compat.minkowski.samples import MinkowskiBroadcastMultiplication, MinkowskiGlobalPooling
from spconv_gs.compat.minkowski.tensor import SparseTensor


class SELayer(nn.Module):
    def __init__(self, channel: int, reduction: int = 16, D: int = -1) -> None:
        super().__init__()
        squeeze, excite = MinkowskiLinear(channel, channel // reduction), MinkowskiLinear(channel // reduction, channel)
        self.fc = nn.Sequential(squeeze, ACTIVATIONS["MinkowskiReLU"](), excite, ACTIVATIONS["MinkowskiSigmoid"]())
        self.pooling, self.broadcast_mul = MinkowskiGlobalPooling(), MinkowskiBroadcastMultiplication()

    def forward(self, x: SparseTensor) -> SparseTensor:
        return self.broadcast_mul(x, self.fc(self.pooling(x)))


class SEBasicBlock(BasicBlock):
    _BRANCH = *BasicBlock._BRANCH, "se"

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        dilation: int = 1,
        downsample: nn.Module | None = None,
        reduction: int = 16,
        D: int = -1,
    ) -> None:
        super().__init__(inplanes, planes, stride, dilation, downsample, dimension=D)
        self.se = SELayer(planes, reduction)


class SEBottleneck(Bottleneck):
    _BRANCH = *Bottleneck._BRANCH, "se"

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        dilation: int = 1,
        downsample: nn.Module | None = None,
        D: int = 3,
        reduction: int = 16,
    ) -> None:
        super().__init__(inplanes, planes, stride, dilation, downsample, dimension=D)
        self.se = SELayer(planes * self.expansion, reduction)
