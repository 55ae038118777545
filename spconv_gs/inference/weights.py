"""What a graph derives from the model's parameters. It does so in every call, as no check would see every edit."""

from collections.abc import Callable

import torch
from torch import Tensor

from spconv_gs import _torch
from spconv_gs.backends.static import Fold, StaticMaps
from spconv_gs.inference.steps import Convolution, Elementwise, Step
from spconv_gs.inference.values import Values, resolved, values_in


class LiveWeights:
    """Casts take one launch in all, and so do the scales and biases of steps that end in a batch norm."""

    def __init__(self, steps: list[Step], weights: Values) -> None:
        self.cast: dict[Step, Tensor] = {}
        self.folded: dict[Step, tuple[Tensor, Tensor]] = {}
        # Those with gaps are apart, as one of them would make torch copy all one by one.
        self._copies: dict[tuple[torch.dtype, bool], tuple[list[Tensor], list[Tensor]]] = {}
        self._folds: list[Fold] = []
        self._fold: Callable[[], None] | None = None
        for step in steps:
            if not isinstance(step, Elementwise) or not step.has_kernels:
                continue
            weight = weights.get(step.weight) if isinstance(step, Convolution) else None
            if weight is not None and not (weight.dtype is step.out.dtype and weight.is_contiguous()):
                self.cast[step] = weight.new_empty(weight.shape, dtype=step.out.dtype)
                targets, sources = self._copies.setdefault((weight.dtype, weight.is_contiguous()), ([], []))
                targets.append(self.cast[step])
                sources.append(weight)
            ends_in_norm = len(step.terms) == step.has_bias + 1 and step.terms[-1].eps is not None
            if ends_in_norm and all(
                term in weights and weights[term].is_contiguous() for term in values_in(step.terms)
            ):
                *first, norm = resolved(step.terms, weights)
                scale, bias = (norm.mean.new_empty(step.out.shape[1], dtype=torch.float32) for _ in range(2))
                self.folded[step] = scale, bias
                self._folds.append(Fold(first[0].bias if first else None, *norm[:5], scale, bias))  # type: ignore[call-arg]

    def refresh(self, maps: StaticMaps) -> None:
        self._fold = self._fold or maps.plan_folding(self._folds)
        self._fold()
        for targets, sources in self._copies.values():
            _torch.foreach_copy_(targets, sources)
