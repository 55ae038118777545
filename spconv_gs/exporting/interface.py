"""Gives frozen steps their inputs and outputs."""

import torch

from spconv_gs.exporting.coordinates import View
from spconv_gs.exporting.freezing import Frozen
from spconv_gs.exporting.network import Columns, Network, Points, Scatter, level_of, new_value
from spconv_gs.exporting.tracing import Traced
from spconv_gs.exporting.voxelizer import Voxelizer
from spconv_gs.inference.values import Value

_POINT_ROWS = "point_rows"


def network_of(traced: Traced, max_voxels: int | tuple[int, ...], voxelizer: Voxelizer | None) -> Network:
    frozen = Frozen(traced, max_voxels, None if voxelizer is None else voxelizer.max_points)
    order, outputs = _order_of_columns(traced, frozen), {}
    for name, value in traced.outputs.items():
        if value in frozen.own:
            outputs[name] = frozen.own[value]
        elif value in frozen.views:
            # Without a voxelizer, the caller has the first level's already.
            if voxelizer or level_of(frozen.views[value].base) is not frozen.root:
                outputs[name] = _coords(traced, frozen, name, frozen.views[value])
        elif value not in frozen.given:
            raise traced.refusal(f"its output `{name}` does not depend on the cloud: leave it out with `outputs`")
    outputs = {name: value for name, value in outputs.items() if voxelizer or value is not frozen.features}
    points = None if voxelizer is None else _points(traced, frozen, voxelizer, order)
    if points and outputs.setdefault(_POINT_ROWS, points.rows) is not points.rows:
        raise traced.refusal(f"an output is called `{_POINT_ROWS}`, as is the one that a voxelizer adds")
    # A dense tensor that is reshaped is made anew in that shape.
    steps = [step for step in frozen.steps if not isinstance(step, Scatter) or step.out in outputs.values()]
    return Network(steps, frozen.weights, frozen.levels, frozen.features, frozen.coords, order, points, outputs)


def _order_of_columns(traced: Traced, frozen: Frozen) -> list[int]:
    """The runtime takes coordinates as a sparse argument shows them, which may not be how it holds them."""
    view = frozen.root_view
    if shown := next((frozen.views[each] for each in traced.shown_coords if each in frozen.views), None):
        # The inverse of a permutation is its transpose. Any other matrix leaves factors.
        view = view._replace(matrix=shown.matrix.T @ _from_argument(frozen, shown))
    order, factors = view.columns() or ([], [])
    if set(factors) != {1} or order[0] != 0:
        raise traced.refusal("before its first layer it may only convert its coordinates, and reorder their axes")
    return order


def _from_argument(frozen: Frozen, view: View) -> torch.Tensor:
    """What leads from a view's base to the first grid."""
    return (
        frozen.root_view.matrix
        if view.base is frozen.coords
        else torch.eye(len(view.matrix), dtype=torch.int64, device="cpu")
    )


def _coords(traced: Traced, frozen: Frozen, name: str, view: View) -> Value:
    level, view = level_of(view.base), view._replace(matrix=_from_argument(frozen, view).T @ view.matrix)
    source = frozen.grids[level].out_coords
    if view.is_plain:
        return source
    if (columns := view.columns()) is None:
        raise traced.refusal(f"its output `{name}` must have each of the coordinates' columns once")
    frozen.steps.append(Columns(new_value(torch.int32, level, source.shape[1]), source, *columns))
    return frozen.steps[-1].out


def _points(traced: Traced, frozen: Frozen, voxelizer: Voxelizer, order: list[int]) -> Points:
    channels, axes, level = frozen.features.shape[1], voxelizer.axes(len(order) - 1), frozen.levels[0]
    if (columns := voxelizer.columns or channels) < max(channels, len(axes)):
        needs = f"a position of {len(axes)} and the {channels} input channels"
        raise traced.refusal(f"points of {columns} columns cannot hold {needs}: give the voxelizer `columns`")
    values, rows = new_value(torch.float32, level, columns), new_value(torch.int32, level)
    crops, most = voxelizer.point_range is not None, voxelizer.max_points_per_voxel
    return Points(values, rows, [axes[column - 1] for column in order[1:]], crops, most)
