"""What differs between Linux, macOS and Windows: the C++ compiler, its flags, and the processors."""

import importlib.util
import os
import shlex
import shutil
import sys
from pathlib import Path

WINDOWS, MACOS = sys.platform == "win32", sys.platform == "darwin"
LIBRARY_SUFFIX = ".dll" if WINDOWS else ".dylib" if MACOS else ".so"
_USUAL_COMPILERS = "run `xcode-select --install`" if MACOS else "install g++ or clang++"
HOW_TO_GET_A_COMPILER = f"{_USUAL_COMPILERS}, run `pip install ziglang`, or name one in CXX"


def processors() -> int:
    """Those that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def words_of(line: str) -> list[str]:
    """As a shell would split it. On Windows a backslash belongs to a path."""
    return shlex.split(line.replace("\\", "\\\\") if WINDOWS else line)


def shared_flags(command: list[str]) -> list[str]:
    """For a library. Python does not seek a DLL's C++ runtime along the PATH, so that goes inside it."""
    if not WINDOWS:
        return ["-shared", "-fPIC"]
    # Zig does so anyway, and would make an archive if it were asked.
    return ["-shared"] if Path(command[0]).stem == "zig" else ["-shared", "-static"]


def compiler() -> list[str] | None:
    """The command of the first C++ compiler that is installed."""
    found = [[name] for name in ("c++", "g++", "clang++") if shutil.which(name)]
    if (spec := importlib.util.find_spec("ziglang")) and spec.origin:
        # Left to itself, Zig builds for every feature of the processor at hand.
        zig = [str(Path(spec.origin).with_name("zig.exe" if WINDOWS else "zig")), "c++", "-mcpu=baseline"]
        # There the others may lack their tools: Apple's are stubs until those are installed, and clang needs MSVC's.
        found.insert(0 if WINDOWS or MACOS else len(found), zig)
    return found[0] if found else None
