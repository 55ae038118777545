"""The caches of compiled code: what is built again, and what is never loaded."""

import contextlib
import multiprocessing
import os
import shlex
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from spconv_gs.backends.cutlass import libraries, toolchain
from spconv_gs.backends.jit import build, cache, host

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to another user")
STRANGER = 54321


@pytest.fixture
def project(tmp_path, monkeypatch):
    """One tiny source, an empty cache, and a compiler that logs its builds and can be made to hang after one."""
    monkeypatch.setenv(build.VARIABLE, str(tmp_path / "cache"))
    (tmp_path / "answer.cpp").write_text('extern "C" int answer() { return ANSWER; }')
    (tmp_path / "cxx").write_text(
        f'cd {shlex.quote(str(tmp_path))}; {shlex.join(build.cxx_command())} "$@" || exit\n'
        "echo >> builds; [ ! -e hang ] || sleep 60"
    )
    return tmp_path


def answer(project, value=1):
    return build.library("t", project, ["sh", str(project / "cxx")], ["-shared", "-fPIC", f"-DANSWER={value}"]).answer()


def answer_elsewhere(project):
    code = f"import sys, pathlib, test_cache; sys.exit(test_cache.answer(pathlib.Path({str(project)!r})) - 1)"
    return subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parent, start_new_session=True)


def test_the_cache_follows_flags_and_sources(project):
    assert [answer(project, value) for value in (1, 2, 1)] == [1, 2, 1]
    (project / "answer.cpp").write_text('extern "C" int answer() { return -ANSWER; }')
    assert answer(project) == -1 and (project / "builds").read_text() == "\n" * 3
    (project / "new.h").touch()
    assert answer(project) == -1 and (project / "builds").read_text() == "\n" * 4


def test_a_killed_build_leaves_the_next_ones_to_build_once(project):
    (project / "hang").touch()
    killed = answer_elsewhere(project)
    while not (project / "builds").exists():
        assert killed.poll() is None
        time.sleep(0.05)
    (project / "hang").unlink()
    os.killpg(killed.pid, signal.SIGKILL)
    assert killed.wait() and not list(project.glob("cache/*.so"))
    assert [rank.wait() for rank in [answer_elsewhere(project) for _ in range(2)]] == [0, 0]
    assert (project / "builds").read_text() == "\n" * 2


def at_once(job, count=8):
    """In forked processes, which need not import torch again."""
    forks = multiprocessing.get_context("fork")
    start = forks.Barrier(count)
    ranks = [forks.Process(target=lambda: (start.wait(), job())) for _ in range(count)]
    for step in ("start", "join"):
        for rank in ranks:
            getattr(rank, step)()
    assert [rank.exitcode for rank in ranks] == [0] * count


@pytest.mark.filterwarnings("ignore:.*fork")
def test_eight_ranks_build_a_library_once_and_a_warm_start_runs_no_compiler(project):
    for _ in range(2):
        at_once(lambda: sys.exit(answer(project) - 1))
        assert builds(project) == 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_eight_ranks_compile_each_kernel_once(project, monkeypatch):
    pytest.importorskip("triton", "3.6")
    from spconv_gs.backends.jit import binaries, expected

    def write(variant, worker, path):
        with (project / "builds").open("a") as log:
            print(variant.constants["N"], file=log)
        time.sleep(0.05)
        path.write_bytes(b'code\n{"name": "k", "threads": 32, "shared": 0, "arguments": ""}')

    def rank():
        variants = [binaries.Variant(function, (), {"N": n}, {}, "sm_90") for n in range(3)]
        variants[1].expect(), variants[2].expect()
        assert {variant.binary().cubin for variant in variants} == {b"code"}

    function = SimpleNamespace(__name__="k", fn=write, src="k")
    monkeypatch.setattr(binaries.Variant, "_write", write)
    monkeypatch.setattr(expected, "_jobs", type(expected._jobs)())
    at_once(rank)
    assert sorted((project / "builds").read_text().split()) == ["0", "1", "2"]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_nvcc_runs_only_for_what_is_missing(project, monkeypatch):
    def rank():
        units = libraries.units_of("per_offset", torch.float16)
        libraries.built(libraries.library_of(unit, torch.float16, "sm_80") for unit in units)

    (nvcc := project / "nvcc").write_text(
        f'#!/bin/sh\necho "$1" >> {project}/builds; echo "release 13.0,"\n'
        '[ "$1" = --version ] && exit; for last; do :; done; touch "$last"\n'
    )
    nvcc.chmod(0o755)
    (project / "cutlass").mkdir()
    (project / "cutlass/version.h").write_text("#define CUTLASS_MAJOR 4\n#define CUTLASS_MINOR 2\n")
    monkeypatch.setattr(toolchain, "_headers", lambda: project)
    monkeypatch.setenv("CUDACXX", str(nvcc))
    at_once(rank)
    cold = (project / "builds").read_text()
    rank()
    assert cold.count("-std=") == 2 and (project / "builds").read_text() == cold
    nvcc.write_text(nvcc.read_text() + "# another release\n")
    rank()
    assert (project / "builds").read_text().count("-std=") == 4


def test_the_compiler_on_windows(project, monkeypatch):
    monkeypatch.setattr(host, "WINDOWS", True)
    assert host.words_of(r'"C:\Program Files\g++.exe" -IC:\new') == [r"C:\Program Files\g++.exe", r"-IC:\new"]
    (project / "a b").mkdir()
    for name in ("g++", "CL.exe"):
        (project / "a b" / name).touch(0o755)
    monkeypatch.setenv("CXX", named := str(project / "a b/g++"))
    assert build.cxx_command() == [named]
    monkeypatch.setenv("CXX", str(project / "a b/CL.exe"))
    with pytest.raises(build.BuildError, match="does not take GCC's options"):
        build.cxx_command()


def test_zig_serves_where_there_is_no_other_compiler(project, monkeypatch):
    (project / "ziglang").mkdir()
    (project / "ziglang/__init__.py").touch()
    monkeypatch.syspath_prepend(project)
    assert len(host.compiler()) == 1
    monkeypatch.setenv("PATH", "")
    assert host.compiler() == [str(project / "ziglang/zig"), "c++", "-mcpu=baseline"]


def test_processors_are_counted_without_affinities(monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert host.processors() == os.cpu_count()


def test_build_errors_name_their_cause(project, monkeypatch):
    with pytest.raises(build.BuildError, match=r"(?s)failed: .*undeclared_name"):
        answer(project, "undeclared_name")
    monkeypatch.setenv(build.VARIABLE, str(project / "answer.cpp" / "cache"))
    with pytest.raises(build.BuildError, match=r"cannot be written .* name another in SPCONV_GS_CACHE"):
        answer(project)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(build.BuildError, match="CXX names 'no-such-compiler', which was not found"):
        build.cxx_command()


def built(project):
    compiler = ["sh", str(project / "cxx")]
    return build.Library("t", [project / "answer.cpp"], compiler, ["-shared", "-fPIC", "-DANSWER=1"]).built()


def builds(project):
    return len((project / "builds").read_text())


def test_a_damaged_library_is_built_again(project):
    library = built(project)
    whole = library.read_bytes()
    for count, content in enumerate((whole[: len(whole) // 2], b"", whole[:600] + bytes(len(whole) - 600)), 2):
        library.write_bytes(content)
        assert built(project).read_bytes() == whole and builds(project) == count
    next(project.glob("cache/*.sha256")).write_bytes(b"")
    assert answer(project) == 1 and builds(project) == 5


def test_the_cache_is_private_under_any_umask(project, monkeypatch):
    monkeypatch.delenv(build.VARIABLE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(project / "new" / "caches"))
    before = os.umask(0)
    try:
        library = built(project)
    finally:
        os.umask(before)
    assert stat.S_IMODE(library.parent.stat().st_mode) == 0o700 and not library.stat().st_mode & 0o022
    assert built(project) == library and builds(project) == 1


@pytest.mark.parametrize(("opened", "mode"), [("cache", 0o777), ("cache", 0o1777), ("cache", 0o770), (".", 0o777)])
def test_a_cache_that_others_can_write_to_is_refused(project, monkeypatch, opened, mode):
    monkeypatch.setattr(cache, "_is_own_group", lambda gid: False)
    library = built(project)
    (project / opened).chmod(mode)
    with pytest.raises(build.BuildError, match=f"run `chmod go-w {project / opened}`, or name another"):
        built(project)
    (project / opened).chmod(0o755)
    project.chmod(0o1777)
    assert built(project) == library and builds(project) == 1
    library.chmod(0o757)
    assert built(project) == library and builds(project) == 2


@needs_root
def test_what_another_user_owns_is_not_loaded(project):
    os.chown(built(project), STRANGER, STRANGER)
    assert built(project).stat().st_uid == 0 and builds(project) == 2
    os.chown(project / "cache", STRANGER, STRANGER)
    with pytest.raises(build.BuildError, match="belongs to another user"):
        built(project)


@needs_root
def test_a_read_only_cache_that_root_filled_works(project, monkeypatch):
    def refuse(path):
        raise PermissionError("read-only")

    library = built(project)
    monkeypatch.setattr(os, "geteuid", lambda: STRANGER)
    monkeypatch.setattr(cache, "FileLock", refuse)
    assert answer(project) == 1
    (project / "cut").write_bytes(library.read_bytes()[:999])
    (project / "cut").replace(library)
    with pytest.raises(build.BuildError, match=r"is damaged, and the cache .* cannot be written"):
        built(project)


def test_verdicts_come_only_from_a_private_cache(project, monkeypatch):
    from spconv_gs.backends.selfcheck import verdicts

    path = project / "cache" / "verdicts" / "one.json"
    monkeypatch.setattr(verdicts, "_path_of", lambda family, probe: path)
    monkeypatch.setattr(verdicts, "_mismatch", lambda family, probe: "wrong")
    assert [verdicts.fault_of("map", None)[:20] for _ in range(2)] == ["wrong", "wrong, in an earlier"]
    for opened in (path, path.parent, path.parents[1]):
        path.write_text('{"fault": null}')
        opened.chmod(0o777)
        assert verdicts.fault_of("map", None) == "wrong"
        opened.chmod(0o700)


@pytest.mark.parametrize("unsafe", [False, True])
def test_tritons_cache_is_held_to_the_same_rules(project, monkeypatch, unsafe):
    triton = pytest.importorskip("triton", "3.6")

    from spconv_gs.backends.jit import triton_cache

    def compiled():
        with triton_cache.guarded():
            manager = triton.runtime.cache.get_cache_manager("ab")
        if (group := manager.get_group("kernel.json")) is None:
            group = {name: manager.put(name.encode(), name) for name in ("kernel.json", "kernel.cubin")}
            manager.put_group("kernel.json", group)
            made.append(Path(group["kernel.cubin"]))
        return [Path(path).read_bytes() for path in group.values()]

    made, whole = [], [b"kernel.json", b"kernel.cubin"]
    (project / "triton").mkdir()
    (project / "triton").chmod(0o777 if unsafe else 0o755)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(project / "triton"))
    with pytest.warns(UserWarning, match="keeps its Triton kernels in") if unsafe else contextlib.nullcontext():
        assert compiled() == compiled() == whole and len(made) == 1
    assert made[0].parents[1] == project / ("cache/triton" if unsafe else "triton")
    made[0].write_bytes(b"kern")
    assert compiled() == whole and len(made) == 2
    made[0].unlink()
    assert compiled() == whole and len(made) == 3
    # Other kernels keep Triton's own behaviour.
    others = triton.runtime.cache.get_cache_manager("cd")
    path = Path(others.put(b"theirs", "library.so"))
    assert others.get_file(path.name) and list(path.parent.iterdir()) == [path]
