"""State dicts of other engines' models, for the same network written with `spconv_gs.nn`."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping

from torch import Tensor, nn

from kernel_maps.geometry import Geometry, Shape
from spconv_gs.models import MinkUNet
from spconv_gs.nn.conv import _Conv, _Convolution, _InverseConv
from spconv_gs.nn.pool import _Pool
from spconv_gs.nn.window import Windowed

__all__ = ["from_minkowski", "from_spconv", "from_torchsparse"]

# What spconv's `record_voxel_count` adds, and native layers have no use for.
VOXEL_COUNT = "max_num_voxels_during_training"


def from_spconv(state_dict: Mapping[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """A state dict for `model`, whose modules must have the names that they had in spconv 2.x.

    A size-1 layer that keeps its sites may have become a `Linear`.
    """
    held = model.state_dict()
    weights = {key: value for key, value in state_dict.items() if key in held or not key.endswith(VOXEL_COUNT)}
    converted = {}
    for key, like, layer, source, value in _matches(weights, model, {}):
        is_matrix = value.ndim > 2 and value.shape[1:-1].numel() == 1 and _stands_for_a_matrix(layer)
        if (value.flatten(1).shape if is_matrix and like.ndim == 2 else value.shape) != like.shape:
            raise ValueError(
                f"{source} has shape {tuple(value.shape)}, but {key} needs one of shape {tuple(like.shape)}"
            )
        # spconv reads those values as [in, out].
        converted[key] = value.reshape(-1, len(value)).T.reshape(like.shape).contiguous() if is_matrix else value
    return converted


def _stands_for_a_matrix(layer: nn.Module) -> bool:
    if not isinstance(layer, _Convolution):
        return isinstance(layer, nn.Linear)
    keeps_sites = max(layer.stride) == 1 and not any(layer.padding)
    return layer.groups == 1 and (keeps_sites or isinstance(layer, _InverseConv))


def from_minkowski(state_dict: Mapping[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """A state dict for `model`, whose modules must have the names that they had in MinkowskiEngine 0.5.

    A `MinkUNet` also takes the names of that project's own, and without a head it leaves theirs out.
    """
    state_dict, paths = dict(state_dict), dict[str, str]()
    for name, net in model.named_modules():
        prefix = name and f"{name}."
        if isinstance(net, MinkUNet) and f"{prefix}conv0p1s1.kernel" in state_dict:
            paths |= {prefix + ours: prefix + theirs for ours, theirs in _stock_paths(net)}
            if isinstance(net.head, nn.Identity):
                state_dict = {key: value for key, value in state_dict.items() if not key.startswith(f"{prefix}final.")}
    for name, layer in model.named_modules():
        if not isinstance(layer, Windowed):
            continue
        geometry, name = layer._geometry, name or "the layer"
        padding = tuple(span // 2 * (size % 2) for span, size in zip(geometry.spans, geometry.size, strict=True))
        if geometry.padding != padding:
            raise ValueError(
                f"{name} has padding {geometry.padding}, but MinkowskiEngine centres odd sizes and starts even "
                f"ones at the voxel, which is padding {padding}"
            )
        # Windows that tile the grid have the floored sites anyway.
        tiles = geometry.size == geometry.stride and geometry.spans == tuple(size - 1 for size in geometry.size)
        if isinstance(layer, _Conv | _Pool) and not geometry.floor and (any(padding) or geometry.taps or not tiles):
            raise ValueError(
                f"{name} has outputs wherever a window holds an input, but MinkowskiEngine has them at "
                "floor(input / stride) alone: give it floor=True"
            )
    return _convert(state_dict, model, _minkowski_order, paths)


def minkowski_cross(size: Shape) -> list[Shape]:
    """MinkowskiEngine's order of a cross: the centre, then for each axis the taps after it and those before it."""
    centre = tuple(k // 2 for k in size)
    arms = [(axis, (k // 2 + step) % k) for axis, k in enumerate(size) for step in range(1, k)]
    return [centre, *((*centre[:axis], at, *centre[axis + 1 :]) for axis, at in arms)]


def _minkowski_order(geometry: Geometry) -> list[Shape]:
    return _first_axis_fastest(geometry.size) if geometry.taps is None else minkowski_cross(geometry.size)


def _torchsparse_order(geometry: Geometry) -> list[Shape]:
    box = geometry._replace(taps=None)
    return _first_axis_fastest(box.size) if box.offsets % 2 else box.positions


def _first_axis_fastest(size: Shape) -> list[Shape]:
    return [tap[::-1] for tap in itertools.product(*map(range, size[::-1]))]


def _stock_paths(net: MinkUNet) -> Iterator[tuple[str, str]]:
    """The path of each of its modules, and that of its counterpart in MinkowskiEngine's `examples/minkunet.py`."""
    renamed = {"stem.conv": "conv0p1s1", "stem.norm": "bn0", "head": "final"}
    for level in range(4):
        renamed |= {
            f"down.{level}.conv": f"conv{level + 1}p{1 << level}s2",
            f"down.{level}.norm": f"bn{level + 1}",
            f"encoder.{level}": f"block{level + 1}",
            f"up.{level}.conv": f"convtr{level + 4}p{16 >> level}s2",
            f"up.{level}.norm": f"bntr{level + 4}",
            f"decoder.{level}": f"block{level + 5}",
        }
    for number, block in enumerate(("first", "second", "third"), 1):
        renamed |= {f"{block}.conv": f"conv{number}", f"{block}.norm": f"norm{number}"}
    renamed["shortcut"] = "downsample"
    ours = re.compile("|".join(map(re.escape, renamed)))
    return ((path, ours.sub(lambda found: renamed[found[0]], path)) for path, _ in net.named_modules())


def from_torchsparse(state_dict: Mapping[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """A state dict for `model`, whose modules must have the names that they had in TorchSparse 2.1."""
    for name, layer in model.named_modules():
        if isinstance(layer, _Conv) and max(layer.stride) == 1 < layer._geometry.offsets and not layer._geometry.floor:
            raise ValueError(
                f"{name or 'the layer'} has outputs wherever a window holds an input, but TorchSparse keeps the "
                f"input's sites at a stride of 1: use SubMConv{len(layer.stride)}d"
            )
    return _convert(state_dict, model, _torchsparse_order, {})


def _matches(
    state_dict: Mapping[str, Tensor], model: nn.Module, paths: Mapping[str, str]
) -> Iterator[tuple[str, Tensor, nn.Module, str, Tensor]]:
    """Each of the model's keys with its value and its layer, and the checkpoint's key and value for it.

    `paths` has the checkpoint's names for modules, where they differ.
    """
    unused = dict(state_dict)
    for key, like in model.state_dict().items():
        path, _, field = key.rpartition(".")
        names = _names(paths.get(path, path), field)
        source = next((name for name in names if name in unused), None)
        if source is None:
            raise ValueError(f"the checkpoint has nothing for {key}: looked for {', '.join(names)}")
        yield key, like, model.get_submodule(path), source, unused.pop(source)
    if unused:
        raise ValueError(f"the model has no place for these entries of the checkpoint: {', '.join(unused)}")


def _convert(
    state_dict: Mapping[str, Tensor],
    model: nn.Module,
    order: Callable[[Geometry], list[Shape]],
    paths: Mapping[str, str],
) -> dict[str, Tensor]:
    """`order` lists the position of each offset of the checkpoint's kernel."""
    converted = {}
    for key, like, layer, source, value in _matches(state_dict, model, paths):
        wanted, is_kernel = tuple(like.shape), source.rpartition(".")[2] == "kernel"
        if is_kernel and not isinstance(layer, _Convolution | nn.Linear):
            raise ValueError(f"{source} needs a convolution of spconv_gs.nn or a Linear, got {type(layer).__name__}")
        if is_kernel:
            wanted = (like[0, ..., 0].numel(), like.shape[-1], like.shape[0])
            # A depthwise kernel is [offsets, channels].
            if getattr(layer, "groups", 1) == len(like) and wanted[1] == 1 and value.shape == wanted[::2]:
                value = value[:, None]
        # Leading axes of length 1 come and go: a bias is [1, out], and a kernel of size 1 is [in, out].
        if tuple(value.shape) not in (wanted, (1, *wanted)) and (1, *value.shape) != wanted:
            raise ValueError(f"{source} has shape {tuple(value.shape)}, but {key} needs one of shape {wanted}")
        value = value.reshape(wanted)
        if is_kernel and isinstance(layer, _Convolution):
            theirs, ours = {tap: at for at, tap in enumerate(order(layer._geometry))}, layer._geometry.positions
            if theirs.keys() != set(ours):
                raise ValueError(f"the layer of {key} has taps that the checkpoint's engine has no order for: {ours}")
            value = value[[theirs[tap] for tap in ours]]
        converted[key] = (value.movedim(-1, 0).reshape(like.shape) if is_kernel else value).contiguous()
    return converted


def _names(path: str, field: str) -> list[str]:
    """MinkowskiEngine wraps torch's layers as `bn` and so on; TorchSparse derives from them."""
    outer = path.rpartition(".")[0] if path.rpartition(".")[2] == "bn" else path
    options = [(path, field), (outer, field), *((path, child, field) for child in ("bn", "linear", "ln", "module"))]
    options += [(path, "kernel")] * (field == "weight")
    return list(dict.fromkeys(".".join(part for part in option if part) for option in options))
