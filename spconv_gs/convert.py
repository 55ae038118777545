"""State dicts of MinkowskiEngine and TorchSparse models, for the same network written with `spconv_gs.nn`."""

from collections.abc import Callable, Mapping

from torch import Tensor, nn

from kernel_maps.geometry import Geometry
from spconv_gs.nn.conv import _Convolution

__all__ = ["from_minkowski", "from_torchsparse"]


def from_minkowski(state_dict: Mapping[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """A state dict for `model`, whose modules must have the names that they had in MinkowskiEngine 0.5."""
    for name, layer in model.named_modules():
        if isinstance(layer, _Convolution):
            geometry = layer._geometry
            padding = tuple(span // 2 * (size % 2) for span, size in zip(geometry.spans, geometry.size, strict=True))
            if geometry.padding != padding:
                raise ValueError(
                    f"{name} has padding {geometry.padding}, but MinkowskiEngine centres odd sizes and starts even "
                    f"ones at the voxel, which is padding {padding}"
                )
    return _convert(state_dict, model, first_axis_fastest=lambda geometry: True)


def from_torchsparse(state_dict: Mapping[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """A state dict for `model`, whose modules must have the names that they had in TorchSparse 2.1."""
    return _convert(state_dict, model, first_axis_fastest=lambda geometry: geometry.offsets % 2 == 1)


def _convert(
    state_dict: Mapping[str, Tensor], model: nn.Module, first_axis_fastest: Callable[[Geometry], bool]
) -> dict[str, Tensor]:
    unused, converted = dict(state_dict), {}
    for key, like in model.state_dict().items():
        path, _, field = key.rpartition(".")
        names = _names(path, field)
        source = next((name for name in names if name in unused), None)
        if source is None:
            raise ValueError(f"the checkpoint has nothing for {key}: looked for {', '.join(names)}")
        value, layer = unused.pop(source), model.get_submodule(path)
        wanted, is_kernel = tuple(like.shape), source.rpartition(".")[2] == "kernel"
        if is_kernel:
            wanted = (like[0, ..., 0].numel(), like.shape[-1], like.shape[0])
        # Leading axes of length 1 come and go: a bias is [1, out], and a kernel of size 1 is [in, out].
        if tuple(value.shape) not in (wanted, (1, *wanted)) and (1, *value.shape) != wanted:
            raise ValueError(f"{source} has shape {tuple(value.shape)}, but {key} needs one of shape {wanted}")
        value = value.reshape(wanted)
        if is_kernel and isinstance(layer, _Convolution) and first_axis_fastest(layer._geometry):
            axes = len(layer.kernel_size)
            value = value.unflatten(0, layer.kernel_size[::-1]).permute(*reversed(range(axes)), axes, axes + 1)
        converted[key] = (value.movedim(-1, 0).reshape(like.shape) if is_kernel else value).contiguous()
    if unused:
        raise ValueError(f"the model has no place for these entries of the checkpoint: {', '.join(unused)}")
    return converted


def _names(path: str, field: str) -> list[str]:
    """MinkowskiEngine wraps torch's layers as `bn` and `linear`; TorchSparse derives from them."""
    outer = path.rpartition(".")[0] if path.rpartition(".")[2] == "bn" else path
    options = [(path, field), (outer, field), (path, "bn", field), (path, "linear", field)]
    options += [(path, "kernel")] * (field == "weight")
    return list(dict.fromkeys(".".join(part for part in option if part) for option in options))
