"""The MODEL file: plain values and tensors, which load without running code."""

from pathlib import Path

import torch

from segmenter import files
from segmenter.classes import SCHEMES
from segmenter.network import Segmenter

FORMAT = "spconv_gs segmentation model"
# Fixes the features and the network as well as the keys. A change to any needs a new version and a migration.
FORMAT_VERSION = 1


def save(model: Segmenter, path: Path) -> None:
    stored = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "classes": model.scheme.name,
        "voxel_size": model.voxel_size,
        "state_dict": {name: value.cpu() for name, value in model.state_dict().items()},
    }
    with files.replacing(path) as file:
        torch.save(stored, file)


def load(path: Path) -> Segmenter:
    with path.open("rb") as file:
        try:
            stored = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # The unpickler fails in many ways on arbitrary bytes.
            raise ValueError(
                f"{path} is no model file: it is damaged, or holds more than tensors and plain values "
                f"({type(error).__name__})"
            ) from error
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise ValueError(f"{path} was not written by `segmentation.py train`")
    if stored.get("format_version") != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {stored.get('format_version')}, and this release reads {FORMAT_VERSION}: "
            "upgrade spconv_gs"
        )
    try:
        model = Segmenter(SCHEMES[stored["classes"]], stored["voxel_size"])
        model.load_state_dict(stored["state_dict"])
    except (KeyError, RuntimeError) as error:
        raise ValueError(f"{path} is incomplete: {error}") from error
    return model
