"""In training, consecutive fused blocks whose inner results nothing else reads become one chain."""

from collections import defaultdict

from spconv_gs.inference.blocks import Chain
from spconv_gs.inference.steps import Convolution, Step
from spconv_gs.inference.training import MapsAhead
from spconv_gs.inference.values import Value

# A chain's gradients appear together, so a longer one would hold up the ranks that average them.
_MOST_BLOCKS = 16


def chained(steps: list[Step], results: list[Value]) -> list[Step]:
    readers: dict[Value, list[Step | None]] = defaultdict(list, {value: [None] for value in results})
    for step in steps:
        for value in step.reads:
            readers[value].append(step)
    order: list[Step] = []
    blocks: list[Convolution] = []
    for step in steps:
        if isinstance(step, Convolution) and _is_block(step):
            blocks.append(step)
            continue
        # Any other step goes ahead of the open chain if it can.
        has_effects = getattr(step, "mutates", None) or isinstance(step, MapsAhead)
        if has_effects or not {*step.reads}.isdisjoint(value for block in blocks for value in _changed_by(block)):
            order += _chains(blocks, readers)
            blocks = []
        order.append(step)
    return order + _chains(blocks, readers)


def _is_block(step: Convolution) -> bool:
    """Other channel counts are padded by torch, which a list of launches cannot hold."""
    if step.map is None or len(step.terms) != step.has_bias + 1 or step.terms[-1].eps is None or step.norm is None:
        return False
    return all(count % 8 == 0 or count == 4 for count in (step.weight.shape[-1], step.weight.shape[0] // step.groups))


def _changed_by(block: Convolution) -> list[Value]:
    norm = block.terms[-1]
    return [block.out, norm.mean, norm.variance, norm.batches]


def _chains(blocks: list[Convolution], readers: dict[Value, list[Step | None]]) -> list[Step]:
    """A result that others see ends a chain, as they may ask for the gradient there."""
    chains: list[Step] = []
    while blocks:
        length = max(
            length
            for length in range(1, min(len(blocks), _MOST_BLOCKS) + 1)
            if all(readers[inner.out] and {*readers[inner.out]} <= {*blocks[:length]} for inner in blocks[: length - 1])
        )
        chains.append(Chain(blocks[:length]))
        blocks = blocks[length:]
    return chains
