"""The command line."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

import torch

from spconv_gs.segmentation import features, outputs, prediction, units


def parser(description: str) -> argparse.ArgumentParser:
    as_written = argparse.RawDescriptionHelpFormatter
    main = argparse.ArgumentParser("spconv-gs segmentation", description=description, formatter_class=as_written)
    commands = main.add_subparsers(dest="command", required=True)
    train = commands.add_parser("train", help="train on labelled clouds, or on generated scenes if none are given")
    predict = commands.add_parser("predict", help="label a cloud, or a folder of them")
    score = commands.add_parser("score", help="score a model on labelled clouds")
    for command in (predict, score):
        command.add_argument("model", type=Path, metavar="MODEL")
    _add_training(train)
    _add_predicting(predict)
    score.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="labelled clouds, or folders of them")
    score.add_argument("--picture", type=Path, metavar="PNG", help="draw the first cloud's prediction beside its truth")
    for command in (train, score):
        command.add_argument("--label-field", metavar="NAME", help="the field with the labels, if it has no usual name")
    for command in (train, predict, score):
        _add_shared(command)
    return main


def _add_training(command: argparse.ArgumentParser) -> None:
    add, count = command.add_argument, _positive(int)
    add("--train", nargs="+", type=Path, metavar="PATH", help="labelled clouds, or folders of them")
    add("--val", nargs="+", type=Path, metavar="PATH", help="clouds to score the model on, which are never trained on")
    add(
        "--init", type=Path, metavar="MODEL", help="fine-tune it; its classes, features and voxel size are the defaults"
    )
    add(
        "--classes",
        help="asprs (the default), semantickitti, auto for every code in the files, or a list like ground=2,trees=5+4",
    )
    add(
        "--features",
        type=features.parse,
        metavar="NAMES",
        help="what is used besides positions: intensity,returns (the default), colour, any field's name, or none",
    )
    add("--voxel-size", type=_positive(float), help="in metres (default: 0.5; semantickitti 0.1)")
    add("--out", type=Path, default=Path("runs/model.pt"), metavar="MODEL", help="default: %(default)s")
    add("--steps", type=count, help="default: 900, or 150 on generated scenes")
    add("--points", type=count, default=40_000, help="points a step on each rank (default: %(default)s)")
    add("--seed", type=int, default=0)
    add("--save-every", type=count, default=50, metavar="STEPS", help="for resuming (default: %(default)s)")
    add("--restart", action="store_true", help="discard an unfinished run of the same --out")


def _add_predicting(command: argparse.ArgumentParser) -> None:
    add, formats = command.add_argument, [suffix[1:] for suffix in outputs.SUFFIXES]
    add("input", type=Path, metavar="IN")
    add("output", type=Path, metavar="OUT", help="a copy in any format, a .label file, or a folder")
    add("--format", choices=formats, help="of the files in a folder OUT (default: each input's own)")
    add("--label-field", dest="output_field", metavar="NAME", help="the field to write (default: the file's labels)")
    add("--keep", type=_codes, default=(), metavar="CODES", help="such as 9,17: points with these codes keep them")
    add("--confidence", action="store_true", help="add a field with the probability of each point's class")
    add("--paint", action="store_true", help="colour the points by class, for any PLY or PCD viewer")
    add("--lossy", action="store_true", help="leave out what the output's format cannot hold, such as a mesh's faces")


def _add_shared(command: argparse.ArgumentParser) -> None:
    add, device = command.add_argument, "cuda" if torch.cuda.is_available() else "cpu"
    add("--overwrite", action="store_true", help="replace files that exist, but never an input")
    add("--device", type=_device, default=device, help="default: the GPU if there is one")
    block = "the most that the network labels at once (default: %(default)s)"
    add("--block-voxels", type=_positive(int), default=prediction.BLOCK_VOXELS, metavar="N", help=block)
    add("--show", action="store_true", help="show the first labelled cloud in Open3D's viewer")
    add = command.add_argument_group("for files that do not state their units").add_argument
    add("--units", choices=[*units.LENGTHS, units.DEGREES], help="of x and y (default: m)")
    add("--z-units", choices=units.LENGTHS, help="default: those of x and y, or m beside degrees")
    add("--model-units", choices=units.LENGTHS, help="of the clouds that a model file before version 3 was trained on")
    add = command.add_argument_group("for text, arrays and .bin files that do not describe themselves").add_argument
    add("--columns", metavar="NAMES", help="such as x,y,z,intensity,label")
    add("--delimiter", type=lambda text: text.replace("\\t", "\t"), metavar="CHARACTER")
    add("--decimal", choices=".,", metavar="MARK", help="a point or a comma")
    add("--encoding", metavar="NAME", help="of text, such as cp1251")
    add("--ambiguous-rows", choices=("keep", "skip"), help="rows of text that may or may not be points")


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be positive and finite, got {text}")
        return value

    return number


def _codes(text: str) -> tuple[int, ...]:
    if not all(code.strip().isdecimal() for code in text.split(",")):
        raise argparse.ArgumentTypeError(f"must be codes between commas, such as 9,17; got {text}")
    return tuple(map(int, text.split(",")))


def _device(text: str) -> torch.device:
    try:
        return torch.empty(0, device=text).device
    except (RuntimeError, AssertionError) as error:
        raise argparse.ArgumentTypeError(f"cannot use {text!r}: {error}") from None
