"""`train`: from labelled clouds to a model file."""

import hashlib
from argparse import Namespace
from pathlib import Path

import torch

from spconv_gs.segmentation import (
    checkpoint,
    classes,
    features,
    fine_tuning,
    overwriting,
    report,
    survey,
    synthetic,
    training,
)
from spconv_gs.segmentation.classes import Scheme
from spconv_gs.segmentation.commands import shared
from spconv_gs.segmentation.folders import Found
from spconv_gs.segmentation.network import Segmenter
from spconv_gs.segmentation.ranks import Ranks
from spconv_gs.segmentation.voxel_size import VoxelSize


def run(args: Namespace, ranks: Ranks) -> None:
    base, scheme, names, size = _starting_point(args)
    generated = args.train is None
    picture, saved = (args.out.with_name(args.out.stem + ending) for ending in ("_val.png", "_unfinished.pt"))
    targets = [args.out, picture] if generated or args.val else [args.out]
    with ranks.joined():
        found = _find(args, scheme, targets, saved, ranks)
        sources, val = (survey.survey(each, size, shared.reader(args, scheme, names), ranks) for each in found)
        sources, count = survey.apart_from(sources, val), len(sources)
        if len(sources) < count:
            ranks.say(f"Leaving {count - len(sources)} file(s) out of training: validation files, or copies of them")
        if ranks.rank == 0 and not generated:
            shared.say_assumed([each.units for each in sources + val])
        scheme = scheme or classes.of_codes(survey.code_counts(sources))
        sources, reader = survey.usable(sources, scheme), shared.reader(args, scheme, names)
        if val:
            report.check_scorable(val, scheme)
        torch.manual_seed(args.seed)
        known = base.chosen.scales if base else {}
        scales = {name: known.get(name, scale) for name, scale in survey.scales(sources).items()}
        model = Segmenter(scheme, size.metres, features.Chosen(names, scales))
        if base:
            fine_tuning.start_from(base, model)
        steps = args.steps or (150 if generated else 900)
        where = f"{ranks.size} ranks on {ranks.device.type}" if ranks.size > 1 else ranks.device
        ranks.say(f"Training on {len(sources)} file(s) for {steps} steps on {where}, voxel size {size.metres:g} m")
        start = args.init and hashlib.sha256(args.init.read_bytes()).hexdigest()
        plan = training.Run(sources, reader, steps, args.points, args.seed, start, saved, args.save_every)
        training.fit(model.to(ranks.device), plan, ranks, resumes=not args.restart)
    if ranks.rank > 0:
        return
    # One may have appeared since the start. The saved run then stays, to be resumed.
    overwriting.check(targets, [], args.overwrite)
    checkpoint.save(model, args.out)
    saved.unlink(missing_ok=True)
    print(f"Saved the model to {args.out}")
    if val:
        report.present(model, val, reader, args, picture, "synthetic validation" if generated else "validation")
    else:
        print("No --val given, so nothing was scored.")


def _starting_point(args: Namespace) -> tuple[Segmenter | None, Scheme | None, tuple[str, ...], VoxelSize]:
    """The model to fine-tune, the classes unless the files are to give them, the features and the voxel size."""
    if args.model_units and not args.init:
        raise ValueError("--model-units describes a model file, so it needs --init")
    base, size = shared.load_model(args.init, args) if args.init else (None, None)
    text = args.classes or (base.scheme.name if base else "asprs")
    scheme = None if text == classes.AUTO else classes.parse(text)
    if args.voxel_size or size is None:
        size = VoxelSize(args.voxel_size or (scheme.voxel_size if scheme else classes.OWN_VOXEL_SIZE))
    names = (base.chosen.names if base else features.USUAL) if args.features is None else args.features
    return base, scheme, names, size


def _find(
    args: Namespace, scheme: Scheme | None, targets: list[Path], saved: Path, ranks: Ranks
) -> tuple[list[Found], list[Found]]:
    """The training files and the validation files, once it is sure that nothing will be lost."""
    if args.train is None:
        if args.val or args.init or args.classes not in (None, "asprs"):
            raise ValueError("--val, --init and --classes are for your own data, so they need --train")
        folder = args.out.with_name(args.out.stem + "_synthetic")
        if ranks.rank == 0:
            missing = synthetic.missing(folder)
            overwriting.check([*targets, *missing], [], args.overwrite)
            print(f"No data given: using SYNTHETIC scenes, generated into {folder}. Scores say nothing of real scans.")
            synthetic.write(missing)
        args.train, args.val = ranks.gather(synthetic.paths(folder))[0]
    if args.show and not args.val:
        raise ValueError("--show shows the first validation cloud, so it needs --val")
    found = shared.find_labelled(args.train, scheme), shared.find_labelled(args.val or [], scheme)
    inputs = overwriting.with_companions(each.path for each in found[0] + found[1]) + [args.init] * bool(args.init)
    overwriting.check(targets, inputs, args.overwrite)
    # A saved run is resumed or refused, unless --restart discards it.
    overwriting.check([saved], inputs, overwrite=True)
    return found
