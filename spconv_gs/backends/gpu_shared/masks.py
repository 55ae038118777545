"""The mask of a block that may overhang."""

import triton
import triton.language as tl


@triton.jit
def below(index: tl.tensor, LIMIT: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """`index < LIMIT`, which costs nothing where blocks fit exactly."""
    return (index < LIMIT) | (LIMIT % BLOCK == 0)
