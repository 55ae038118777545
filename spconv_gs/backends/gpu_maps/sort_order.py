"""What rows are sorted by, so that those of one tile use few offsets between them."""

import itertools

from kernel_maps.geometry import Shape


def key_groups(kernel_size: Shape, bundle: int, bits: int) -> list[int]:
    """For each bit of the sort key, lowest first, the mask of the bundles of offsets that set it.

    The top bits tell on which sides of the window a row has neighbours. That follows the surface on which it lies, so
    even rare masks meet others like them. Single bundles come below, with the far ones, which are rarer, on top.
    """
    taps = list(itertools.product(*(range(1 - size, size, 2) for size in kernel_size)))
    bundles = [taps[start : start + bundle] for start in range(0, len(taps), bundle)]
    nearest = [min(sum(map(abs, tap)) for tap in members) for members in bundles]
    singles = [1 << index for index in sorted(range(len(bundles)), key=nearest.__getitem__)]
    sides = [
        sum(1 << index for index, members in enumerate(bundles) if any(sign * tap[axis] > 0 for tap in members))
        for axis in range(len(kernel_size))
        for sign in (1, -1)
    ]
    sides = [side for side in sides if 0 < side < sum(singles)]
    if len(singles) + len(sides) > bits and min(nearest) == 0:
        del singles[0]  # In a submanifold layer, every row has the centre.
    # Where bits are still short, the farthest bundles share them in twos.
    alone = len(singles) - 2 * max(len(singles) + len(sides) - bits, 0)
    return [*singles[:alone], *map(int.__or__, singles[alone::2], singles[alone + 1 :: 2]), *sides]
