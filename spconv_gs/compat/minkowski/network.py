"""The base class of MinkowskiEngine's models."""

from torch import nn


class MinkowskiNetwork(nn.Module):
    def __init__(self, D: int) -> None:
        super().__init__()
        self.D = D
