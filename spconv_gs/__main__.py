"""Without a command: print the devices, each back end's state on them, and the result of a numeric self-check."""

import argparse
import importlib
import os
import sys

import torch

from spconv_gs import __version__, backends, prebuild, selfcheck
from spconv_gs.backends import registry
from spconv_gs.backends.jit import cache
from spconv_gs.backends.jit.build import BuildError

_BENCHMARKS = {
    "network": "layers and MinkUNet on a scan, beside spconv if it is installed",
    "dense": "a sparse layer beside torch.nn.Conv3d, as a grid fills",
    "sweep": "every pass, precision, width and window, on a GPU",
    "backends": "Triton against CUTLASS, on Hopper",
    "baseline": "the tiled kernels against a naive GEMM, on an AMD or NVIDIA GPU",
    "predict": "`segmentation predict` on ever larger clouds",
}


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


def _parser() -> argparse.ArgumentParser:
    """A command that names a `module` has its own parser there, which is imported only when it runs."""
    parser = argparse.ArgumentParser("spconv-gs", description=__doc__)
    parser.set_defaults(module=None)
    add = parser.add_subparsers(dest="command").add_parser
    segmentation = add("segmentation", add_help=False, help="train a network that labels point clouds, and use it")
    segmentation.set_defaults(module="segmentation.cli")
    benchmarks = add("benchmark", help="time the engine on this machine").add_subparsers(dest="name", required=True)
    for name, purpose in _BENCHMARKS.items():
        benchmarks.add_parser(name, add_help=False, help=purpose).set_defaults(module=f"benchmarks.{name}")
    build, dtypes = add("build", help="fill the cache of CUTLASS libraries"), ["float16", "bfloat16", "float32"]
    build.add_argument("--arch", nargs="+", help="such as sm_80 or 9.0; by default this machine's GPUs, or else sm_90")
    build.add_argument("--dtype", nargs="+", choices=dtypes, default=dtypes, help="by default all three")
    return parser


def main(argv: list[str] | None = None) -> int:
    argv, parser = sys.argv[1:] if argv is None else argv, _parser()
    words = 2 if argv[:1] == ["benchmark"] else 1
    if module := parser.parse_args(argv[:words]).module:
        importlib.import_module(f"spconv_gs.{module}").main(argv[words:])
        return 0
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
