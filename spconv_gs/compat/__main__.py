"""Run a program written for spconv, MinkowskiEngine or FlexGEMM on this engine."""

import argparse
import os
import runpy
import sys
from pathlib import Path

from spconv_gs.compat.aliasing import DROP_INS, OPTIMIZES, install, is_installed


def main() -> None:
    usage = "%(prog)s [-h] [--install NAME] [--optimize] (SCRIPT | -m MODULE) [ARG ...]"
    parser = argparse.ArgumentParser("python -m spconv_gs.compat", usage, __doc__)
    parser.add_argument(
        "--install",
        action="append",
        default=[],
        choices=DROP_INS,
        help="stand in for this library, even if it is installed; may be repeated. "
        "The default is spconv, and those of the others that are not installed",
    )
    parser.add_argument("--optimize", action="store_true", help="optimize the program's sparse backbones in place")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script or module, and its own arguments")
    options = parser.parse_args()
    if not options.command:
        parser.error("name a script or a module")
    program = options.command[0]
    if not options.is_module:
        if not Path(program).exists():
            parser.error(f"no such script: {program}")
        # As under `python SCRIPT`, the script's folder takes the working directory's place on the path.
        sys.path[: 0 if getattr(sys.flags, "safe_path", False) else 1] = [str(Path(program).resolve().parent)]
    if options.optimize:
        os.environ[OPTIMIZES] = "1"
    install(*options.install)
    for name in () if options.install else filter(is_installed, DROP_INS):
        print(f"spconv_gs: leaving the installed {name} in use: --install {name} replaces it", file=sys.stderr)
    sys.argv = options.command
    if options.is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(program, run_name="__main__")


if __name__ == "__main__":
    main()
