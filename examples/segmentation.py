"""Train a sparse U-Net to label point clouds, and label new ones with it.

python examples/segmentation.py train --train PATH... --val PATH... --classes asprs --out MODEL
python examples/segmentation.py predict MODEL IN OUT
"""

import argparse
import math
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from tqdm import tqdm

from segmenter import checkpoint, files, report, synthetic, training
from segmenter.classes import SCHEMES
from segmenter.network import Segmenter


def train(args: argparse.Namespace) -> None:
    scheme = SCHEMES[args.classes]
    picture = args.out.with_name(args.out.stem + "_val.png")
    files.check_writable(args.out)
    generated = args.train is None
    if generated:
        if args.val or scheme.name != "asprs":
            raise ValueError("--val and --classes describe your own data, so they need --train")
        folder = args.out.with_name(args.out.stem + "_synthetic")
        print(f"No data given: using SYNTHETIC scenes, generated into {folder}. Scores say nothing of real scans.")
        args.train, args.val = synthetic.write_scenes(folder)
    train_files, val_files = files.find(args.train), files.find(args.val or [])
    if args.out.resolve() in {path.resolve() for path in train_files + val_files}:
        raise ValueError(f"--out {args.out} is one of the input files")
    for path in train_files + val_files:
        files.check_labelled(path, scheme)

    torch.manual_seed(args.seed)
    model = Segmenter(scheme, args.voxel_size or scheme.voxel_size).to(args.device)
    steps = args.steps or (150 if generated else 900)
    print(f"Training on {len(train_files)} file(s) for {steps} steps on {args.device}, voxel size {model.voxel_size}")
    training.fit(model, train_files, steps, args.points)
    checkpoint.save(model, args.out)
    print(f"Saved the model to {args.out}")
    if not val_files:
        print("No --val given, so nothing was scored.")
        return
    scores = report.evaluate(model, val_files, picture, generated)
    print(scores.table(scheme, "synthetic validation points" if generated else "validation points"))
    print(f"Saved prediction beside truth to {picture}")


def predict(args: argparse.Namespace) -> None:
    model = checkpoint.load(args.model).to(args.device)
    jobs = files.plan_outputs(args.input, args.output, model.scheme)
    for source, target in tqdm(jobs, desc="predict", unit="file"):
        files.write_labels(source, target, model.scheme.encode(model.predict(files.read(source))))
    print(f"Wrote {len(jobs)} labelled file(s) to {args.output}")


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


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    fit = commands.add_parser("train", help="train on labelled clouds, or on generated scenes if none are given")
    fit.set_defaults(run=train)
    fit.add_argument("--train", nargs="+", type=Path, metavar="PATH", help="LAS, LAZ or .bin files, or folders of them")
    fit.add_argument("--val", nargs="+", type=Path, metavar="PATH", help="clouds to score the model on")
    fit.add_argument("--classes", choices=SCHEMES, default="asprs", help="what the labels mean (default: asprs)")
    fit.add_argument("--voxel-size", type=_positive(float), help="default: 0.5 for asprs, 0.1 for semantickitti")
    fit.add_argument("--out", type=Path, default=Path("runs/model.pt"), metavar="MODEL", help="default: %(default)s")
    fit.add_argument("--steps", type=_positive(int), help="default: 900, or 150 on generated scenes")
    fit.add_argument("--points", type=_positive(int), default=40_000, help="points a step (default: %(default)s)")
    fit.add_argument("--seed", type=int, default=0)
    label = commands.add_parser("predict", help="label a cloud, or a folder of them")
    label.set_defaults(run=predict)
    label.add_argument("model", type=Path, metavar="MODEL")
    label.add_argument("input", type=Path, metavar="IN")
    label.add_argument("output", type=Path, metavar="OUT", help="a .las or .laz copy, a .label file, or a folder")
    for command in (fit, label):
        default = "cuda" if torch.cuda.is_available() else "cpu"
        command.add_argument("--device", type=_device, default=default, help="default: the GPU if there is one")
    args = parser.parse_args(argv)
    try:
        args.run(args)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
