"""Print the devices, each back end's state on them, and the result of a numeric self-check."""

import argparse
import os
import sys

import torch

from spconv_gs import __version__, backends, selfcheck


def _devices() -> dict[torch.device, str]:
    found = {torch.device("cpu"): f"{torch.get_num_threads()} thread(s)"}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        properties = torch.cuda.get_device_properties(index)
        found[torch.device("cuda", index)] = f"{properties.name}, {properties.total_memory / 2**30:.0f} GiB"
    return found


def _check(name: str, device: torch.device) -> bool:
    try:
        backends.load(name, None, device, torch.float32)
    except backends.Unavailable as reason:
        print(f"  {name}: unavailable: {reason}")
        return True
    print(f"  {name}: available")
    passed = True
    for dataflow in backends.DATAFLOWS:
        try:
            with backends.use_backend(name, dataflow):
                errors = {dtype: selfcheck.relative_error(device, dtype) for dtype in selfcheck.TOLERANCES}
            right = all(error < selfcheck.TOLERANCES[dtype] for dtype, error in errors.items())
            detail = "relative error " + ", ".join(f"{str(dtype)[6:]} {error:.0e}" for dtype, error in errors.items())
        except Exception as error:  # Whatever goes wrong belongs in the report.
            right, detail = False, f"{type(error).__name__}: {error}"
        print(f"    {dataflow}: self-check {'passed' if right else 'FAILED'} ({detail})", flush=True)
        passed &= right
    return passed


def main(argv: list[str] | None = None) -> int:
    argparse.ArgumentParser(prog="python -m spconv_gs", description=__doc__).parse_args(argv)
    print(f"spconv_gs {__version__}, torch {torch.__version__}, Python {sys.version.split()[0]}")
    if os.environ.get(backends.VARIABLE):
        print(f"{backends.VARIABLE}={os.environ[backends.VARIABLE]}")
    passed = True
    for device, description in _devices().items():
        print(f"\n{device}: {description}")
        passed &= all([_check(name, device) for name in backends.NAMES])
        try:
            chosen = backends.choose(device, torch.float32)
            print(f"  layers run on: {chosen.name}, {chosen.dataflow}")
        except (RuntimeError, ValueError) as error:
            print(f"  layers raise: {error}")
            passed = False
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
