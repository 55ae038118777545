"""Run a program written for spconv on this engine.

usage: python -m spconv_gs.compat SCRIPT [ARG...]
       python -m spconv_gs.compat -m MODULE [ARG...]
"""

import runpy
import sys
from pathlib import Path

from spconv_gs.compat import install


def main(arguments: list[str]) -> None:
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__)
    elif arguments[:1] == ["-m"] and len(arguments) > 1:
        install()
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif arguments and Path(arguments[0]).exists():
        # As under `python SCRIPT`, the script's folder takes the working directory's place on the path.
        sys.path[: 0 if getattr(sys.flags, "safe_path", False) else 1] = [str(Path(arguments[0]).resolve().parent)]
        install()
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
    else:
        sys.exit(f"error: no such script: {arguments[0]}" if arguments and arguments != ["-m"] else __doc__)


if __name__ == "__main__":
    main(sys.argv[1:])
