"""`optimize`: a model recorded once as a list of steps, fused, and replayed as CUDA graphs."""

from typing import Any, Literal, TypeVar, overload

import torch
from torch import nn

from spconv_gs import _torch
from spconv_gs.inference.copying import independent_copy
from spconv_gs.inference.results import needs_gradients
from spconv_gs.inference.runner import Runner, with_runners, without_runner

Model = TypeVar("Model", bound=nn.Module)


class Optimized(nn.Module):
    """Made by `optimize`. `model` is its own copy of the original."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = with_runners(model)
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if _torch.transformed():
            raise RuntimeError("an optimized copy gives no tangents and cannot run under torch.func: use the original")
        if not torch.is_grad_enabled():
            return self.model(*args, **kwargs)
        if needs_gradients((args, kwargs)):
            raise RuntimeError(
                "an optimized copy gives no gradients, but its input requires one: "
                "call it under torch.no_grad(), or use optimize(model, inplace=True)"
            )
        with torch.no_grad():
            return self.model(*args, **kwargs)

    def report(self) -> str:
        return report(self.model)

    def train(self, mode: bool = True) -> "Optimized":
        """It stays in eval mode, also inside a model that trains."""
        return super().train(False)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        for runner in _runners_in(self.model).values():
            runner.forget()
        return super()._apply(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """It also takes the original's state dict."""
        own = self.model.state_dict(keep_vars=True).keys()
        if not any(f"{prefix}model.{key}" in state_dict for key in own):
            for key in [key for key in own if prefix + key in state_dict]:
                state_dict[f"{prefix}model.{key}"] = state_dict.pop(prefix + key)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


@overload
def optimize(model: nn.Module, *, inplace: Literal[False] = False) -> Optimized: ...
@overload
def optimize(model: Model, *, inplace: Literal[True]) -> Model: ...
def optimize(model: nn.Module, *, inplace: bool = False) -> nn.Module:
    """A model that takes the same arguments and gives the same results, faster.

    Norms, biases, residuals and activations fold into the convolutions, and on a GPU inference replays as CUDA graphs,
    for clouds of any size. By default it is a copy for inference, which later changes to `model` do not reach. With
    `inplace` it is `model` itself, which trains too. `report` tells what could not be captured, and why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"optimize takes a torch.nn.Module, got {type(model).__name__}")
    if inplace:
        return model if isinstance(model, Optimized) else with_runners(model)
    return Optimized(independent_copy(model.model if isinstance(model, Optimized) else model).requires_grad_(False))


def unoptimize(model: Model) -> Model:
    """Undo `optimize(model, inplace=True)`, and free the graphs."""
    for module in model.modules():
        without_runner(module)
    return model


def report(model: nn.Module) -> str:
    """For an optimized model's calls so far: what was fused and captured, and what ran eagerly and why."""
    runners = _runners_in(model)
    lines = [f"{name or type(model).__name__}: {line}" for name, runner in runners.items() for line in runner.report()]
    return "\n".join(lines) or ("not called yet" if runners else "not optimized")


def _runners_in(model: nn.Module) -> dict[str, Runner]:
    return {name: module.forward for name, module in model.named_modules() if isinstance(module.forward, Runner)}
