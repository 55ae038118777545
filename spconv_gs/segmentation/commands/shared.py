"""What the commands make of the flags that they share."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from spconv_gs.segmentation import checkpoint, features, folders
from spconv_gs.segmentation.classes import Scheme
from spconv_gs.segmentation.files import Reader
from spconv_gs.segmentation.folders import Found
from spconv_gs.segmentation.network import Segmenter
from spconv_gs.segmentation.units import Units
from spconv_gs.segmentation.voxel_size import VoxelSize

READ_OPTIONS = ("columns", "delimiter", "decimal", "encoding", "ambiguous_rows", "label_field")


def load_model(path: Path, args: Namespace) -> tuple[Segmenter, VoxelSize]:
    model = checkpoint.load(path)
    size = VoxelSize.of_model(model, args.model_units)
    model.voxel_size = size.metres
    return model, size


def reader(args: Namespace, scheme: Scheme | None, names: tuple[str, ...]) -> Reader:
    options = {name: getattr(args, name, None) for name in READ_OPTIONS}
    return Reader(options, args.units or args.model_units, args.z_units, scheme, features.other_fields(names))


def find_labelled(paths: Sequence[Path], scheme: Scheme | None) -> list[Found]:
    found = folders.find(paths)
    for path in (each.path for each in found):
        if scheme and scheme.name == "asprs" and path.suffix.lower() == ".bin":
            raise ValueError(f"{path}: the labels of a KITTI scan are not `asprs` codes; pass --classes semantickitti")
    return found


def say_assumed(units: Sequence[Units]) -> None:
    if count := sum(each.are_assumed for each in units):
        print(f"{count} file(s) state no units and were taken to be in metres. If they are not, pass --units.")
