"""Train a sparse U-Net to label point clouds, and label new ones with it.

python examples/segmentation.py train --train PATH... --val PATH... --classes asprs --out MODEL
python examples/segmentation.py predict MODEL IN OUT

Clouds may be LAS, LAZ, PLY, PCD, KITTI or nuScenes .bin, NPY, NPZ or text. For several GPUs, put
`torchrun --standalone --nproc-per-node gpu` in place of `python`.
"""

import argparse
import math
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import spconv_gs as sg
from segmenter import (
    checkpoint,
    classes,
    files,
    outputs,
    prediction,
    report,
    survey,
    synthetic,
    training,
    viewer,
    voxel_size,
)
from segmenter.network import Segmenter
from segmenter.ranks import Ranks


def train(args: argparse.Namespace, ranks: Ranks) -> None:
    scheme = None if args.classes == classes.AUTO else classes.parse(args.classes)
    size = args.voxel_size or (scheme.voxel_size if scheme else classes.OWN_VOXEL_SIZE)
    options, generated = _read_options(args) | {"label_field": args.label_field}, args.train is None
    picture, saved = (args.out.with_name(args.out.stem + ending) for ending in ("_val.png", "_unfinished.pt"))
    outputs.check_writable(args.out)
    with ranks.joined():
        found = _find_labelled(args, ranks)
        sources, val = (survey.survey(each, size, options, ranks) for each in found)
        scheme = scheme or classes.of_codes(survey.code_counts(sources))
        sources = survey.usable(sources, scheme)
        if val and not any(each.labelled(scheme) for each in val):
            raise ValueError(f"no validation point has one of the `{scheme.name}` classes, so there is no score")
        torch.manual_seed(args.seed)
        model = Segmenter(scheme, size).to(ranks.device)
        steps = args.steps or (150 if generated else 900)
        where = f"{ranks.size} ranks on {ranks.device.type}" if ranks.size > 1 else ranks.device
        ranks.say(f"Training on {len(sources)} file(s) for {steps} steps on {where}, voxel size {size}")
        run = training.Run(sources, options, steps, args.points, args.seed, saved, args.save_every, not args.restart)
        training.fit(model, run, ranks)
    if ranks.rank > 0:
        return
    checkpoint.save(model, args.out)
    saved.unlink(missing_ok=True)
    print(f"Saved the model to {args.out}")
    if not val:
        print("No --val given, so nothing was scored.")
        return
    scores, view = report.evaluate(model, [each.path for each in val], options, args.block_voxels, picture, generated)
    print(scores.table(scheme, "synthetic validation points" if generated else "validation points"))
    print(f"Saved prediction beside truth to {picture}")
    if args.show:
        viewer.show(view)


def _find_labelled(args: argparse.Namespace, ranks: Ranks) -> tuple[list[files.Found], list[files.Found]]:
    """The training files and the validation files."""
    if args.train is None:
        if args.val or args.classes != "asprs":
            raise ValueError("--val and --classes describe your own data, so they need --train")
        folder = args.out.with_name(args.out.stem + "_synthetic")
        ranks.say(f"No data given: using SYNTHETIC scenes, generated into {folder}. Scores say nothing of real scans.")
        if ranks.rank == 0:
            synthetic.write_scenes(folder)
        args.train, args.val = ranks.gather(synthetic.paths(folder))[0]
    if args.show and not args.val:
        raise ValueError("--show shows the first validation cloud, so it needs --val")
    found = files.find(args.train), files.find(args.val or [])
    for path in (each.path for each in found[0] + found[1]):
        if path.resolve() == args.out.resolve():
            raise ValueError(f"--out {args.out} is one of the input files")
        if args.classes == "asprs" and path.suffix.lower() == ".bin":
            raise ValueError(f"{path}: the labels of a KITTI scan are not `asprs` codes; pass --classes semantickitti")
    return found


def predict(args: argparse.Namespace, ranks: Ranks) -> None:
    model = checkpoint.load(args.model).to(ranks.device)
    jobs = outputs.plan(args.input, args.output, args.format and f".{args.format}", args.paint)[
        ranks.rank :: ranks.size
    ]
    written, failed, view = 0, 0, None
    for found, target in tqdm(jobs, desc="predict", unit="file"):
        try:
            view = _label(model, found.path, target, args, wants_view=args.show and not written) or view
            written += 1
        except (ValueError, ImportError) as error:
            if len(jobs) == 1:
                raise
            # One bad file should not cost the rest of a survey.
            failed += not found.is_doubtful
            warnings.warn(f"skipping a file: {error}", stacklevel=1)
    print(f"Wrote {written} labelled file(s) to {args.output}")
    if view and ranks.rank == 0:
        viewer.show(view)
    if failed:
        raise ValueError(f"{failed} file(s) could not be labelled, for the reasons above")


def _label(
    model: Segmenter, source: Path, target: Path, args: argparse.Namespace, wants_view: bool
) -> viewer.View | None:
    points = sg.io.read_points(source, **_read_options(args))
    voxel_size.warn_if_wrong(source, points.xyz, model.voxel_size)
    if "intensity" not in points.attributes:
        warnings.warn("some input has no intensity: if the training files had, expect less accuracy", stacklevel=1)
    try:
        labels = prediction.predict(model, files.Cloud.of(points), args.block_voxels)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from error
    paint = (model.scheme.colours() * 255).round().astype("uint8")[labels] if args.paint else None
    outputs.write(points, source, target, model.scheme.encode(labels), args.label_field, paint)
    return viewer.View.of(target.name, points.xyz, labels, model.scheme) if wants_view else None


def _read_options(args: argparse.Namespace) -> dict[str, Any]:
    return {"columns": args.columns, "delimiter": args.delimiter, "decimal": args.decimal}


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be positive and finite, got {text}")
        return value

    return number


def _device(text: str) -> torch.device:
    try:
        return torch.empty(0, device=text).device
    except (RuntimeError, AssertionError) as error:
        raise argparse.ArgumentTypeError(f"cannot use {text!r}: {error}") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    count = _positive(int)

    fit = commands.add_parser("train", help="train on labelled clouds, or on generated scenes if none are given")
    fit.set_defaults(run=train)
    fit.add_argument("--train", nargs="+", type=Path, metavar="PATH", help="labelled clouds, or folders of them")
    fit.add_argument("--val", nargs="+", type=Path, metavar="PATH", help="clouds to score the model on")
    schemes = "asprs (the default), semantickitti, auto for every code in the files, or a list like ground=2,trees=5+4"
    fit.add_argument("--classes", default="asprs", help=schemes)
    fit.add_argument("--label-field", metavar="NAME", help="the field with the labels, if it has no usual name")
    fit.add_argument(
        "--voxel-size", type=_positive(float), help="in the files' units (default: 0.5; semantickitti 0.1)"
    )
    fit.add_argument("--out", type=Path, default=Path("runs/model.pt"), metavar="MODEL", help="default: %(default)s")
    fit.add_argument("--steps", type=count, help="default: 900, or 150 on generated scenes")
    fit.add_argument("--points", type=count, default=40_000, help="points a step on each rank (default: %(default)s)")
    fit.add_argument("--seed", type=int, default=0)
    fit.add_argument(
        "--save-every", type=count, default=50, metavar="STEPS", help="for resuming (default: %(default)s)"
    )
    fit.add_argument("--restart", action="store_true", help="do not resume an unfinished run of the same --out")

    label = commands.add_parser("predict", help="label a cloud, or a folder of them")
    label.set_defaults(run=predict)
    label.add_argument("model", type=Path, metavar="MODEL")
    label.add_argument("input", type=Path, metavar="IN")
    label.add_argument("output", type=Path, metavar="OUT", help="a copy in any format, a .label file, or a folder")
    formats = [suffix[1:] for suffix in outputs.SUFFIXES]
    label.add_argument("--format", choices=formats, help="of the files in a folder OUT (default: each input's own)")
    label.add_argument("--paint", action="store_true", help="colour the points by class, for any PLY or PCD viewer")
    label.add_argument("--label-field", metavar="NAME", help="the field to write (default: the file's own labels)")

    for command in (fit, label):
        default = "cuda" if torch.cuda.is_available() else "cpu"
        command.add_argument("--device", type=_device, default=default, help="default: the GPU if there is one")
        block = "the most that the network labels at once (default: %(default)s)"
        command.add_argument("--block-voxels", type=count, default=prediction.BLOCK_VOXELS, metavar="N", help=block)
        command.add_argument("--show", action="store_true", help="show the first labelled cloud in Open3D's viewer")
        reading = command.add_argument_group("for text, arrays and .bin files that do not describe themselves")
        reading.add_argument("--columns", metavar="NAMES", help="such as x,y,z,intensity,label")
        reading.add_argument("--delimiter", type=lambda text: text.replace("\\t", "\t"), metavar="CHARACTER")
        reading.add_argument("--decimal", choices=".,", metavar="MARK", help="a point or a comma")
    return parser


def _with_flags(message: object) -> str:
    """`read_points` names its options as Python does."""
    return re.sub(r"`(columns|delimiter|decimal)`", r"--\1", str(message))


def main(argv: list[str] | None = None) -> None:
    args, said = _parser().parse_args(argv), set()

    def say_once(message: Warning | str, *_: object, **__: object) -> None:
        if str(message) not in said:
            said.add(str(message))
            tqdm.write(f"warning: {_with_flags(message)}", sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = say_once
        try:
            if args.show:
                viewer.check()
            args.run(args, Ranks.of_this_process(args.device))
        except (ValueError, OSError, ImportError) as error:
            sys.exit(f"error: {_with_flags(error)}")
        except KeyboardInterrupt:
            sys.exit("Interrupted." + " The same command goes on from the last saved step." * (args.run is train))


if __name__ == "__main__":
    main()
