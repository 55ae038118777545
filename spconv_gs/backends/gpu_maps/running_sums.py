"""Running sums of the counts of blocks, which tell each block where its results end."""

import torch
import triton.language as tl
from torch import Tensor

from spconv_gs.backends.jit.launch import Launcher, kernel


def accumulate(counts: Tensor) -> Tensor:
    """Along each line, in place."""
    lines, length = counts.shape
    _accumulate(lines, (counts,), length)
    return counts


def expect_accumulate(device: torch.device) -> None:
    _accumulate.expect(device, torch.int32)


@kernel
def _accumulate_lines(counts: tl.tensor, length: tl.int32, BLOCK: tl.constexpr) -> None:
    counts += tl.program_id(0).to(tl.int64) * length
    total = length * 0
    for start in range(0, length, BLOCK):
        index = start + tl.arange(0, BLOCK)
        count = tl.load(counts + index, index < length, 0)
        tl.store(counts + index, total + tl.cumsum(count, 0), index < length)
        total += tl.sum(count)


_accumulate = Launcher(_accumulate_lines, 8, BLOCK=1024)
