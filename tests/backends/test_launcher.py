"""NVIDIA's binaries: how they are compiled and kept, and what their launches give a stand-in for the driver."""

import contextlib
import os
import pickle
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from compile_ahead import compiling_environment
from spconv_gs.backends import launcher
from spconv_gs.backends.jit import binaries, cache, expected
from spconv_gs.backends.jit.compiler import Source, code_of
from spconv_gs.backends.jit.launch import Launcher
from spconv_gs.backends.jit.worker import Worker
from stand_in_driver import last_launch, standing_in, variable

pytestmark = pytest.mark.skipif("nvidia" not in triton.backends.backends, reason="this Triton is another vendor's")
ARGUMENTS = 1 << 40, None, 2 << 40, -3, 0.5, 1 << 50, 9
PARAMETERS = struct.pack("PPifqiPP", *filter(None, ARGUMENTS), 0, 0)


def fill(
    out: tl.tensor,
    absent: tl.tensor,
    other: tl.tensor,
    small: tl.int32,
    real: tl.float32,
    large: tl.int64,
    last: tl.int32,
    BLOCK: tl.constexpr,
):
    tl.store(out + tl.arange(0, BLOCK), real)


def variant(**changes):
    dtypes, options = (torch.float32, None, torch.int8), {"num_warps": 2, "num_stages": 1}
    return binaries.Variant(triton.JITFunction(fill), dtypes, {"BLOCK": 256}, options, "sm_90")._replace(**changes)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """What two processes print that need the kernel at once, with no C compiler, and the folder of their caches.

    The interpreter leaves Triton unable to compile in this one.
    """
    code = (
        "import triton, test_launcher\n"
        "triton.runtime.driver.set_active(object())\n"
        "triton.knobs.compilation.listener = lambda **_: print('compiled')\n"
        "print(test_launcher.variant().binary().name)"
    )
    folder, paths = tmp_path_factory.mktemp("caches"), os.pathsep.join([str(Path(__file__).parent), *sys.path])
    environment = {name: value for name, value in os.environ.items() if name not in ("TRITON_INTERPRET", "CC")}
    environment |= {"PATH": "", "PYTHONPATH": paths}
    environment |= {cache.VARIABLE: str(folder / "ours"), "TRITON_CACHE_DIR": str(folder / "tritons")}
    started = [subprocess.Popen([sys.executable, "-c", code], env=environment, stdout=subprocess.PIPE) for _ in "ab"]
    return sorted(rank.communicate()[0].split() for rank in started), folder


def test_ranks_without_a_c_compiler_compile_a_kernel_once(ranks):
    printed, folder = ranks
    assert printed == [[b"compiled", b"fill"], [b"fill"]] and os.listdir(folder) == ["ours"]


@pytest.fixture
def bound(ranks):
    binary = binaries._read(*ranks[1].glob("ours/kernels/*.cubin"))
    return lambda device=0, **changes: launcher.launcher(lambda: binary._replace(**changes), device)


@pytest.fixture
def driver():
    with standing_in() as library:
        yield library


def test_the_driver_gets_the_launch_and_each_parameter_in_its_place(driver, bound):
    launch = bound()
    launch(0, 7, *ARGUMENTS)
    assert variable("launches").value == 0
    launch(2**31 - 1, 1 << 45, *ARGUMENTS)
    seen = last_launch()
    assert (*seen.grid, *seen.block, seen.shared, seen.stream) == (2**31 - 1, 1, 1, 64, 1, 1, 0, 1 << 45)
    assert seen.parameters == PARAMETERS and not seen.prefers_shared
    bound()(1, 0, *ARGUMENTS)
    assert (variable("launches").value, variable("loads").value) == (2, 1)


def test_shared_memory_beyond_48_kb_is_asked_for(driver, bound):
    bound(shared=48 * 1024 + 1)(1, 0, *ARGUMENTS)
    assert (last_launch().shared, last_launch().prefers_shared) == (48 * 1024 + 1, 1)
    with pytest.raises(RuntimeError, match="fill needs 232449 bytes of shared memory, and cuda:0 has 232448"):
        bound(shared=227 * 1024 + 1)(1, 0, *ARGUMENTS)


def test_threads_get_a_context_and_buffers_of_their_own(driver, bound):
    launch, meeting = bound(device=1), threading.Barrier(3, timeout=60)
    variable("microseconds").value = 5000

    def given(number):
        meeting.wait(), launch(1, 0, *ARGUMENTS), meeting.wait()
        launch(number, number, *ARGUMENTS[:-1], number)
        seen = last_launch()
        return seen.device, seen.grid[0], seen.stream, seen.parameters[32]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(given, (1, 2, 3))) == [(1, number, number, number) for number in (1, 2, 3)]


def test_each_device_loads_the_kernel_and_a_lost_context_comes_back(driver, bound, monkeypatch):
    launches = bound(0), bound(1)
    for device in (0, 1, 0):
        launches[device](1, 0, *ARGUMENTS)
        assert last_launch().device == device
    driver.cuCtxSetCurrent(None)
    launches[0](1, 0, *ARGUMENTS)
    assert (variable("launches").value, variable("loads").value) == (4, 2)
    monkeypatch.setattr(torch.cuda, "device", switch := mock.MagicMock())
    monkeypatch.setattr(launcher, "current_stream", lambda device: 70 + device)
    launches[1](1, None, *ARGUMENTS)
    assert (last_launch().device, last_launch().stream) == (1, 71) and switch.call_args.args == (1,)


def test_a_kernel_loads_during_a_capture(driver, bound):
    variable("capturing").value = 1
    bound()(1, 0, *ARGUMENTS)
    with pytest.raises(RuntimeError, match="CUDA error 500 in cuModuleGetFunction for the kernel other: unknown error"):
        bound(name="other")(1, 0, *ARGUMENTS)
    assert variable("launches").value == 1 and driver.mode_of_thread() == 0


def test_errors_name_the_kernel(driver, bound):
    launch = bound()
    for programs, arguments in ((2**31, ARGUMENTS), (1, (*ARGUMENTS[:-1], 2**31)), (1, (None, *ARGUMENTS[1:]))):
        with pytest.raises(ValueError, match="the kernel fill cannot take"):
            launch(programs, 0, *arguments)
    variable("failure").value = 700
    with pytest.raises(RuntimeError, match=r"CUDA error 700 .* the kernel fill: an illegal memory access"):
        launch(1, 0, *ARGUMENTS)
    assert variable("launches").value == 0


def test_a_pointer_that_is_not_aligned_is_refused():
    with pytest.raises(ValueError, match="`other` of fill must be 16-byte aligned"):
        Launcher(triton.jit(fill), BLOCK=1).through_jit(1, (torch.ones(8), None, torch.ones(8)[1:]), 0, 0.0, 0, 0)


def test_each_set_of_dtypes_is_bound_once_and_launched_by_address(monkeypatch):
    monkeypatch.setattr("spconv_gs.backends.jit.launch._THROUGH_JIT", False)
    monkeypatch.setattr("spconv_gs.backends.jit.launch.stream_of", lambda index: 7)
    monkeypatch.setattr(Launcher, "_on_gpu", bind := mock.Mock())
    launch, full, half = Launcher(triton.jit(fill), BLOCK=1), torch.ones(8), torch.ones(8).half()
    for pointers in [(full, None), (half, None), (full, None), (full, half)]:
        launch(3, pointers, 5)
    wanted = [(torch.float32, None), (torch.float16, None), (torch.float32, torch.float16)]
    assert [call.args[1] for call in bind.call_args_list] == wanted
    assert bind.return_value.call_args.args == (3, 7, full.data_ptr(), half.data_ptr(), 5)


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """What has been compiled, from empty caches."""
    facts = SimpleNamespace(name="fill", num_warps=2, shared=0, global_scratch_size=0, profile_scratch_size=0)
    made, result = [], SimpleNamespace(metadata=facts, asm={"cubin": b"two\nlines"})
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path / "ours"))
    monkeypatch.setattr(binaries, "_found", {})
    monkeypatch.setattr(expected, "_jobs", type(expected._jobs)())
    monkeypatch.setattr(Worker, "compile", lambda self, source, _: code_of(pickle.loads(source).compiled()))
    monkeypatch.setattr(Source, "compiled", lambda self: made.append(self.constants) or result)
    return made


def in_a_new_process():
    binaries._found.clear()
    return variant().binary()


def test_a_binary_is_compiled_once_unless_it_is_damaged(compiled, tmp_path):
    first = in_a_new_process()
    assert first == (b"two\nlines", "fill", 64, 0, "P?Pifqi") and in_a_new_process() == first and len(compiled) == 1
    (path,) = tmp_path.glob("ours/kernels/fill-sm_90-*.cubin")
    path.write_bytes(path.read_bytes().replace(b'"threads": 64', b'"threads": 32'))
    assert in_a_new_process() == first and len(compiled) == 2
    assert len(list(path.parent.iterdir())) <= 3


def test_whatever_changes_the_code_changes_the_file(monkeypatch):
    edited = triton.JITFunction(fill)
    edited._unsafe_update_src(edited.src.replace(", real)", ", -real)"))
    changes = {
        "function": edited,
        "dtypes": (torch.float16, None, torch.int8),
        "constants": {"BLOCK": 128},
        "options": {"num_warps": 2, "num_stages": 1, "maxnreg": 32},
        "architecture": "sm_80",
    }
    names = [variant(**{field: value})._file_name() for field, value in changes.items()] + [variant()._file_name()]
    for name in ("PTXAS_OPTIONS", "DISABLE_LLVM_OPT"):
        monkeypatch.setenv(name, "1")
        names.append(variant()._file_name())
    monkeypatch.setattr(triton, "__version__", "9.0")
    assert len({*names, variant()._file_name()}) == 9


KEYS = """
import sys, triton.language as tl
from spconv_gs.backends.gpu_maps import hash_kernels, parts, search_kernel, tiles
from spconv_gs.backends.jit.compiler import key_of
step, parts._PARTS = map(int, sys.argv[1:])
parts._PARTS = tl.constexpr(parts._PARTS)
kernels = [hash_kernels.insert, hash_kernels.claim, hash_kernels.number_sites, search_kernel.search, tiles._arrange]
print(*[key_of(kernel) for kernel in kernels[::step]][::step])
"""


def test_a_kernels_key_has_its_helpers_constants_and_is_the_same_in_any_order():
    def keys(*arguments):
        command = [sys.executable, "-c", KEYS, *map(str, arguments)]
        return subprocess.check_output(command, env=compiling_environment()).split()

    with ThreadPoolExecutor(3) as pool:
        forward, backward, changed = pool.map(keys, (1, -1, 1), (6, 6, 7))
    assert forward == backward and forward[:2] == changed[:2] and forward[2] != changed[2]


def test_expected_kernels_compile_with_the_next_that_is_missing(compiled):
    variant().binary()
    binaries._found.clear()
    variant().expect(), variant(constants={"BLOCK": 2}).expect(), variant().binary()
    assert len(expected._jobs) == len(compiled) == 1
    variant(constants={"BLOCK": 4}).binary()
    assert sorted(each["BLOCK"] for each in compiled) == [2, 4, 256]


@pytest.mark.parametrize("opened", ["ours", "ours/kernels"])
def test_a_cache_that_others_can_write_to_is_not_read(compiled, tmp_path, opened):
    first = in_a_new_process()
    (tmp_path / opened).chmod(0o1777)
    for warning in (pytest.warns(UserWarning, match="in every process .*chmod go-w"), contextlib.nullcontext()):
        with warning:
            assert in_a_new_process() == first
    assert len(compiled) == 3
