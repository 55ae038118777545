"""Folds the batch norms of a whole network in one launch, through a table of their addresses."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from spconv_gs.backends.jit.launch import Launcher, kernel
from spconv_gs.backends.static import Fold

_WORDS = tl.constexpr(8)


def plan_folding(folds: list[Fold]) -> Callable[[], None]:
    by_dtypes: dict[tuple[torch.dtype, ...], list[Fold]] = defaultdict(list)
    for fold in folds:
        by_dtypes[tuple((fold.mean if term is None else term).dtype for term in fold[:5])].append(fold)
    launches: list[tuple[int, Any]] = []
    for dtypes, some in by_dtypes.items():
        device = some[0].mean.device
        words = [
            [*(0 if term is None else term.data_ptr() for term in (*fold[:5], *fold[6:])), len(fold.mean)]
            for fold in some
        ]
        eps = torch.tensor([fold.eps for fold in some], dtype=torch.float32, device=device)
        types = [torch.empty(1, dtype=dtype, device=device) for dtype in dtypes]
        launches.append((len(some), (torch.tensor(words, dtype=torch.int64, device=device), eps, *types)))

    def fold_all() -> None:
        for programs, pointers in launches:
            _launch(programs, pointers)

    return fold_all


@triton.jit
def _term(word: tl.tensor, like: tl.tensor, channel: tl.tensor, live: tl.tensor, ABSENT: tl.constexpr) -> tl.tensor:
    address = tl.load(word)
    values = tl.load(address.to(like.dtype) + channel, live & (address != 0), 0.0).to(tl.float32)
    return tl.where(address != 0, values, ABSENT)


@kernel
def _fold(
    table: tl.tensor,
    eps: tl.tensor,
    like_layer_bias: tl.tensor,
    like_weight: tl.tensor,
    like_bias: tl.tensor,
    like_mean: tl.tensor,
    like_variance: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes one layer. Only the types of the `like` pointers count."""
    words = table + tl.program_id(0) * _WORDS
    channels = tl.load(words + 7).to(tl.int32)
    for start in range(0, channels, BLOCK):
        channel = start + tl.arange(0, BLOCK)
        live = channel < channels
        variance = _term(words + 4, like_variance, channel, live, 1.0) + tl.load(eps + tl.program_id(0))
        scale = _term(words + 1, like_weight, channel, live, 1.0) / tl.sqrt(tl.where(live, variance, 1.0))
        centred = _term(words, like_layer_bias, channel, live, 0.0) - _term(words + 3, like_mean, channel, live, 0.0)
        shift = centred * scale + _term(words + 2, like_bias, channel, live, 0.0)
        tl.store(tl.load(words + 5).to(eps.dtype) + channel, scale, live)
        tl.store(tl.load(words + 6).to(eps.dtype) + channel, shift, live)


_launch = Launcher(_fold, BLOCK=256)
