"""`optimize`: a model traced once, fused, and replayed as a CUDA graph.

A `Runner` stands in for a module's forward. It sorts calls by their arguments, and for each kind makes a `Program`
(tracing), fuses it (fusion), finds the part that can run on padded rows (partition) and captures that (replay).
"""

import copy
from typing import Any

from torch import nn

from spconv_gs.compat.pytorch.conv import SparseConvolution
from spconv_gs.inference.runner import Runner
from spconv_gs.nn.conv import _Convolution


class Optimized(nn.Module):
    """Made by `optimize`. `model` is its own copy of the original."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        for name, module in model.named_modules():
            # A part is traced only if what calls it cannot be. One layer alone gains nothing from a graph.
            layers = sum(isinstance(part, _Convolution | SparseConvolution) for part in module.modules())
            if (not name or layers > 1) and not isinstance(module.forward, Runner):
                module.forward = Runner(module, vars(module).get("forward"))
        model.register_load_state_dict_post_hook(_forget_traces)
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def report(self) -> str:
        """For the calls so far: what was fused and captured, and what ran eagerly and why."""
        lines = [
            f"{name or type(self.model).__name__}: {line}"
            for name, runner in _runners_in(self.model).items()
            for line in runner.report()
        ]
        return "\n".join(lines) or "not called yet"

    def train(self, mode: bool = True) -> "Optimized":
        """It stays in eval mode, also inside a model that trains."""
        return super().train(False)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        _forget_traces(self.model)
        return super()._apply(*args, **kwargs)


def _runners_in(model: nn.Module) -> dict[str, Runner]:
    return {name: module.forward for name, module in model.named_modules() if isinstance(module.forward, Runner)}


def _forget_traces(model: nn.Module, *_: Any) -> None:
    for runner in _runners_in(model).values():
        runner.forget()


def optimize(model: nn.Module) -> Optimized:
    """A copy of `model` for inference, which takes the same arguments and gives the same results, faster.

    Norms, biases, residuals and activations fold into the convolutions, and on a GPU the maps and the network
    replay as a CUDA graph, for clouds of any size. The first call traces the model, which takes seconds.
    Later changes to `model` do not reach the copy. `report()` tells what could not be captured, and why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"optimize takes a torch.nn.Module, got {type(model).__name__}")
    inner = model.model if isinstance(model, Optimized) else model
    return Optimized(copy.deepcopy(inner).requires_grad_(False))
