"""The MODEL file: plain values and tensors, which load without running code."""

import math
from pathlib import Path
from typing import Any

import torch

from spconv_gs.io.atomic import replacing
from spconv_gs.segmentation import classes, features
from spconv_gs.segmentation.network import Segmenter

FORMAT = "spconv_gs segmentation model"
# A version fixes the features and the network as well as the keys. A change to any needs a new one and a migration.
FORMAT_VERSION = 3


def save(model: Segmenter, path: Path, training: dict[str, Any] | None = None) -> None:
    stored = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "classes": model.scheme.name,
        "voxel_size": model.voxel_size,
        "features": list(model.chosen.names),
        "scales": {name: list(scale) for name, scale in model.chosen.scales.items()},
        "state_dict": {name: value.cpu() for name, value in model.state_dict().items()},
    }
    with replacing(path) as file:
        torch.save(stored if training is None else stored | {"training": training}, file)


def load(path: Path) -> Segmenter:
    return _read(path)[0]


def resume(path: Path, model: Segmenter, optimizer: torch.optim.Optimizer, settings: dict[str, Any]) -> int:
    """Restore an unfinished run, and return how many of its steps are done."""
    remedy = "Pass --restart to discard it, or choose another --out"
    try:
        saved, training = _read(path)
        before = training["settings"] | _settings(saved)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"cannot resume from {path}: {error}. {remedy}") from error
    now = settings | _settings(model)
    if changed := [flag for flag in now if flag in before and now[flag] != before[flag]]:
        raise ValueError(f"{path} holds an unfinished run with other {' and '.join(changed)}. {remedy}")
    model.load_state_dict(saved.state_dict())
    optimizer.load_state_dict(training["optimizer"])
    return int(training["step"])


def _settings(model: Segmenter) -> dict[str, Any]:
    return {"--classes": model.scheme, "--voxel-size": model.voxel_size, "--features": model.chosen}


def _read(path: Path) -> tuple[Segmenter, dict[str, Any]]:
    with path.open("rb") as file:
        try:
            stored = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # The unpickler fails in many ways on arbitrary bytes.
            raise ValueError(
                f"{path} is no model file: it is damaged, or holds more than tensors and plain values "
                f"({type(error).__name__})"
            ) from error
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise ValueError(f"{path} was not written by `spconv-gs segmentation train`")
    if stored.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{path} has format version {stored.get('format_version')}, and this release reads up to "
            f"{FORMAT_VERSION}: upgrade spconv_gs"
        )
    try:
        if is_earlier := stored["format_version"] < 3:
            stored = _migrated(stored)
        if not 0 < stored["voxel_size"] < math.inf:
            raise ValueError(f"its voxel size is {stored['voxel_size']}")
        scales = {name: (float(mean), float(deviation)) for name, (mean, deviation) in stored["scales"].items()}
        chosen = features.Chosen(tuple(stored["features"]), scales)
        model = Segmenter(classes.parse(stored["classes"]), stored["voxel_size"], chosen)
        model.has_unit = not is_earlier
        model.load_state_dict(stored["state_dict"])
    except (KeyError, RuntimeError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{path} is incomplete: {error}") from error
    return model, stored.get("training", {})


def _migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """Versions 1 and 2 had the usual features. Their runs converted no units, and started from no model."""
    if "training" in stored:
        settings = stored["training"]["settings"]
        settings |= {"--train": [entry[:2] for entry in settings["--train"]], "--units": [], "--init": None}
    return stored | {"features": features.USUAL, "scales": {}}
