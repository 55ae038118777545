"""`predict`: labelled copies of clouds."""

import warnings
from argparse import Namespace
from pathlib import Path

import numpy as np
from tqdm import tqdm

import spconv_gs as sg
from spconv_gs.io.extras import explained
from spconv_gs.segmentation import files, folders, outputs, overwriting, prediction, viewer
from spconv_gs.segmentation.commands import shared
from spconv_gs.segmentation.files import Cloud, Reader
from spconv_gs.segmentation.folders import Found
from spconv_gs.segmentation.network import Segmenter
from spconv_gs.segmentation.ranks import Ranks
from spconv_gs.segmentation.units import LAS, Units


def run(args: Namespace, ranks: Ranks) -> None:
    model, size = shared.load_model(args.model, args)
    model, reader = model.to(ranks.device), shared.reader(args, model.scheme, model.chosen.names)
    written, failed, view = list[Units](), 0, None
    with ranks.joined(in_step=False):
        # No rank writes before all have looked for files in the way.
        jobs = ranks.gather(_plan(args, reader))[0]
        for found, target in tqdm(jobs[ranks.rank :: ranks.size], desc="predict", unit="file"):
            points = None
            try:
                points = reader.points(found.path)
                cloud = reader.cloud(found.path, points, labelled=False)
                size.check(found.path, cloud)
                labels = _label(model, points, cloud, found.path, target, reader, args)
            except (ValueError, OSError, ImportError) as error:
                if len(jobs) == 1:
                    raise
                # One bad file should not cost the rest of a survey.
                if points is not None or not folders.passes_over(found, error):
                    failed += 1
                    warnings.warn(f"skipping a file: {error}", stacklevel=1)
                continue
            if args.show and not written:
                view = viewer.View.of(target.name, cloud.xyz, labels, model.scheme)
            written.append(cloud.units)
            del points, cloud, labels
        # Torchrun would stop the other ranks as soon as one had exited with an error.
        written, failed = [each for part in ranks.gather(written) for each in part], sum(ranks.gather(failed))
    if ranks.rank > 0:
        return
    shared.say_assumed(written)
    print(f"Wrote {len(written)} labelled file(s) to {args.output}")
    if view:
        viewer.show(view)
    if failed:
        raise ValueError(f"{failed} file(s) could not be labelled, for the reasons above")
    if not written:
        raise ValueError(f"{args.input} holds no point clouds")


def _plan(args: Namespace, reader: Reader) -> list[tuple[Found, Path]]:
    jobs = outputs.plan(args.input, args.output, args.format and f".{args.format}")
    for suffix in {target.suffix.lower() for _, target in jobs}:
        if args.paint and suffix in (*LAS, ".label"):
            raise ValueError(f"--paint is not for {suffix} files, which viewers colour by class; write .ply or .pcd")
        if args.confidence and suffix == ".label":
            raise ValueError("a .label file has no room for --confidence; write .ply or .npz")
    if args.output_field in ["confidence"] * args.confidence + [*files.COLOURS] * args.paint:
        raise ValueError(f"the field {args.output_field!r} is written already, so --label-field must name another")
    inputs = [found.path for found, _ in jobs]
    inputs += outputs.surveys_in_the_way(jobs, args.input, args.output_field, reader)
    targets = [path for _, target in jobs for path in outputs.touched(target)]
    overwriting.check(targets, [args.model, *overwriting.with_companions(inputs)], args.overwrite)
    return jobs


def _label(
    model: Segmenter,
    points: sg.io.PointCloud,
    cloud: Cloud,
    source: Path,
    target: Path,
    reader: Reader,
    args: Namespace,
) -> np.ndarray:
    """Writes the copy, and returns the labels that it got."""
    if "intensity" in model.chosen.names and "intensity" not in points.attributes:
        warnings.warn("some input has no intensity: if the training files had, expect less accuracy", stacklevel=1)
    field = args.output_field or outputs.label_field(points, target)
    with explained(source):
        labels, confidence = prediction.predict(model, cloud, args.block_voxels)
        codes, kept = outputs.with_kept(model.scheme.encode(labels), points, field, reader.left_out(points), args.keep)
    labels[kept], confidence[kept] = model.scheme.decode(codes[kept]), 0
    more = {"confidence": confidence} if args.confidence else {}
    if args.paint:
        more |= zip(files.COLOURS, (model.scheme.colours() * 255).round().astype(np.uint8)[labels].T, strict=True)
    if target.suffix.lower() == ".label":
        copy = sg.io.PointCloud(points.xyz, {"label": codes})
    else:
        copy = outputs.labelled_copy(points, source, field, codes, more)
    # One may have appeared since the start.
    overwriting.check(outputs.touched(target), [], args.overwrite)
    sg.io.write_points(target, copy, lossy=args.lossy, replace_prj=args.overwrite)
    return labels
