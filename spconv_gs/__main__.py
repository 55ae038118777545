"""Print the devices, each back end's state on them, and the result of a numeric self-check."""

import argparse
import os
import sys

import torch

from spconv_gs import __version__, backends, prebuild, selfcheck
from spconv_gs.backends import registry
from spconv_gs.backends.jit import cache
from spconv_gs.backends.jit.build import BuildError


def _devices() -> dict[torch.device, str]:
    found = {torch.device("cpu"): f"{torch.get_num_threads()} thread(s)"}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        properties = torch.cuda.get_device_properties(index)
        found[torch.device("cuda", index)] = f"{properties.name}, {properties.total_memory / 2**30:.0f} GiB"
    npu = getattr(torch, "npu", None)
    if npu is not None and npu.is_available():
        found |= {torch.device("npu", index): npu.get_device_name(index) for index in range(npu.device_count())}
    return found


def _check(name: str, device: torch.device) -> bool:
    try:
        registry.load(name, registry.Request(device, torch.float32))
    except registry.Unavailable as reason:
        print(f"  {name}: unavailable: {reason}")
        return True
    print(f"  {name}: available")
    passed = True
    for dataflow in backends.DATAFLOWS:
        if not registry.offers(name, dataflow, device):
            continue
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


def _build(architectures: list[str] | None, dtypes: list[str]) -> int:
    architectures = architectures or prebuild.architectures_here()
    try:
        if os.environ.get(cache.VARIABLE):  # Filled ahead, as in an image, it is for other users to read.
            cache.prepare(cache.cache_folder(), 0o755)
        built = prebuild.build(architectures, [getattr(torch, name) for name in dtypes])
    except (BuildError, OSError) as error:
        print(f"the cutlass back end cannot be built: {error}", file=sys.stderr)
        return 1
    print(f"{len(built)} libraries for {', '.join(architectures)} are in {cache.cache_folder()}")
    return 0


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m spconv_gs", description=__doc__)
    build = parser.add_subparsers(dest="command").add_parser("build", help="fill the cache of CUTLASS libraries")
    dtypes = ["float16", "bfloat16", "float32"]
    build.add_argument("--arch", nargs="+", help="such as sm_80 or 9.0; by default this machine's GPUs, or else sm_90")
    build.add_argument("--dtype", nargs="+", choices=dtypes, default=dtypes, help="by default all three")
    arguments = parser.parse_args(argv)
    return _build(arguments.arch, arguments.dtype) if arguments.command else _report()


def _report() -> int:
    print(f"spconv_gs {__version__}, torch {torch.__version__}, Python {sys.version.split()[0]}")
    if os.environ.get(backends.VARIABLE):
        print(f"{backends.VARIABLE}={os.environ[backends.VARIABLE]}")
    passed = True
    for device, description in _devices().items():
        print(f"\n{device}: {description}")
        passed &= all([_check(name, device) for name in backends.NAMES])
        try:
            chosen, half = (backends.choose(device, dtype) for dtype in (torch.float32, torch.float16))
            in_half = f"; in half precision: {half.name}, {half.dataflow}" * (half.name != chosen.name)
            print(f"  layers run on: {chosen.name}, {chosen.dataflow}{in_half}")
        except (RuntimeError, ValueError) as error:
            print(f"  layers raise: {error}")
            passed = False
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
