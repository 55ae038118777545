"""Whether a family of kernels agrees with the reference on a device. The answer is kept on disk."""

import contextlib
import functools
import hashlib
import json
import os
from pathlib import Path

import torch

from spconv_gs._torch import no_dispatch_modes
from spconv_gs.backends.jit import expected
from spconv_gs.backends.jit.build import code_in, sources_of
from spconv_gs.backends.jit.cache import cache_folder, is_trusted, prepare
from spconv_gs.backends.reference import Reference
from spconv_gs.backends.selfcheck.probes import EXPECTED, FAMILIES, Probe
from spconv_gs.backends.vendors import target_of

# The largest error, as a share of the largest value: a few roundings of the result.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_TF32_TOLERANCE = 4e-3


def fault_of(family: str, probe: Probe) -> str | None:
    """What is wrong with the family's kernels, or None."""
    path = _path_of(family, probe)
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        _prepare_for(path)
        if is_trusted(path):
            fault = json.loads(path.read_text())["fault"]
            return fault and f"{fault}, in an earlier run; delete {path} to check again"
    try:
        fault = _mismatch(family, probe)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A compiler fails in any way, and a later run may find it mended, so nothing is kept.
        lines = str(error).strip().splitlines() or [""]
        return f"{type(error).__name__}: {next((line for line in lines if 'error' in line), lines[-1]).strip()[:300]}"
    # A cache that cannot be written or trusted, or is read half written, costs another check and nothing more.
    with contextlib.suppress(OSError):
        _prepare_for(path)
        path.unlink(missing_ok=True)
        path.touch(0o644)
        path.write_text(json.dumps({"fault": fault}))
    return fault


def expect_check(family: str, probe: Probe) -> None:
    """Announces the kernels that `fault_of` would launch."""
    if family in EXPECTED and not os.path.exists(_path_of(family, probe)):
        EXPECTED[family](probe)


def _prepare_for(path: Path) -> None:
    prepare(cache_folder())
    prepare(path.parent, 0o755)


def _mismatch(family: str, probe: Probe) -> str | None:
    with contextlib.ExitStack() as stack:
        expect_check(family, probe)
        stack.enter_context(expected.predicted())
        # It runs in the middle of the caller's first layer, whose settings must not reach it.
        for context in (no_dispatch_modes(), torch.no_grad(), torch.device("cpu")):
            stack.enter_context(context)
        for kind in {"cpu", probe.device.type}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        found = [tensor.cpu() for tensor in FAMILIES[family](probe)]
        wanted = FAMILIES[family](Probe(Reference(), torch.device("cpu"), probe.dtype))
        for got, want in zip(found, wanted, strict=True):
            if got.shape != want.shape or not (want.is_floating_point() or torch.equal(got, want)):
                return "their indices differ from the reference's"
            error = float((got.double() - want).abs().max() / want.abs().max())
            if not error <= (_TF32_TOLERANCE if probe.precision == "tf32" else _TOLERANCES[probe.dtype]):
                return f"their results differ from the reference's by {error:.2g} of the largest value"
    return None


def _path_of(family: str, probe: Probe) -> Path:
    import triton

    target = target_of(probe.device)
    versions = (torch.__version__, torch.version.cuda, torch.version.hip, triton.__version__, _digest_of_sources())
    kernels = (probe.backend.name, probe.backend.dataflow, probe.dtype, probe.precision)
    digest = hashlib.sha256(repr((target, kernels, versions)).encode())
    return cache_folder() / "verdicts" / f"{target.architecture}-{family}-{digest.hexdigest()[:20]}.json"


@functools.cache
def _digest_of_sources() -> str:
    sources = [*Path(__file__).parents[1].rglob("*.py"), *code_in(sources_of("cuda"))]
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(sources)))).hexdigest()
