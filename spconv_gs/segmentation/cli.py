"""Train a sparse U-Net to label point clouds, and label new ones with it.

spconv-gs segmentation train --train PATH... --val PATH... --classes asprs --out MODEL
spconv-gs segmentation predict MODEL IN OUT
spconv-gs segmentation score MODEL PATH...

Clouds may be LAS, LAZ, PLY, PCD, KITTI or nuScenes .bin, NPY, NPZ or text. For several GPUs, put
`torchrun --standalone --nproc-per-node gpu -m spconv_gs` in place of `spconv-gs`.
"""

import re
import sys
import warnings

from tqdm import tqdm

from spconv_gs.segmentation import arguments, viewer
from spconv_gs.segmentation.commands import predict, score, shared, train
from spconv_gs.segmentation.ranks import Ranks

_COMMANDS = {"train": train.run, "predict": predict.run, "score": score.run}


def _with_flags(message: object) -> str:
    """`read_points` and `write_points` name their options as Python does."""
    option = rf"`({'|'.join(shared.READ_OPTIONS)}|lossy)(?:=True|=\"(\w+)\")?`"
    return re.sub(option, lambda found: f"--{found[1].replace('_', '-')} {found[2] or ''}".strip(), str(message))


def main(argv: list[str] | None = None) -> None:
    args, said = arguments.parser(__doc__).parse_args(argv), set()

    def say_once(message: Warning | str, *_: object, **__: object) -> None:
        if str(message) not in said:
            said.add(str(message))
            tqdm.write(f"warning: {_with_flags(message)}", sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = say_once
        # `read_points` advises reprojecting such a cloud. Here it is projected, or refused for its density.
        warnings.filterwarnings("ignore", ".* in degrees")
        try:
            if args.show:
                viewer.check()
            _COMMANDS[args.command](args, Ranks.of_this_process(args.device))
        except (ValueError, OSError, ImportError) as error:
            sys.exit(f"error: {_with_flags(error)}")
        except KeyboardInterrupt:
            sys.exit("Interrupted." + " The same command goes on from the last saved step." * (args.command == "train"))
