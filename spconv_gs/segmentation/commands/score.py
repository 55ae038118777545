"""`score`: a model's IoU on labelled clouds."""

from argparse import Namespace

from spconv_gs.segmentation import overwriting, report, survey
from spconv_gs.segmentation.commands import shared
from spconv_gs.segmentation.ranks import Ranks


def run(args: Namespace, ranks: Ranks) -> None:
    if ranks.size > 1:
        raise ValueError("`score` runs in one process: start it without torchrun")
    model, size = shared.load_model(args.model, args)
    found, reader = (
        shared.find_labelled(args.paths, model.scheme),
        shared.reader(args, model.scheme, model.chosen.names),
    )
    if args.picture:
        if args.picture.suffix.lower() != ".png":
            raise ValueError(f"--picture must end in .png, got {args.picture}")
        overwriting.check([args.picture], [args.model, *(each.path for each in found)], args.overwrite)
    with ranks.joined():
        clouds = survey.survey(found, size, reader, ranks)
    shared.say_assumed([each.units for each in clouds])
    report.check_scorable(clouds, model.scheme)
    report.present(model.to(ranks.device), clouds, reader, args, args.picture, "labelled")
