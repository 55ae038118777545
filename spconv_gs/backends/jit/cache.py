"""Folders of compiled code. What they hold is run, so no other user may write to them and libraries are checked."""

import hashlib
import os
import stat
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs
from filelock import FileLock

VARIABLE = "SPCONV_GS_CACHE"


class UnsafeFolder(PermissionError):
    pass


def cache_folder() -> Path:
    return Path(os.environ.get(VARIABLE) or platformdirs.user_cache_dir("spconv_gs", appauthor=False))


def made_once(path: Path, make: Callable[[Path], object], mode: int = 0o700) -> Path:
    """Unless it is there and intact, one process makes it while the others wait.

    `make` writes into a scratch folder, so a process that is killed half way leaves nothing under the final name.
    """
    prepare(path.parent, mode)
    if not is_intact(path):
        with FileLock(path.with_suffix(".lock")):
            if not is_intact(path):
                with tempfile.TemporaryDirectory(".partial", dir=path.parent, ignore_cleanup_errors=True) as scratch:
                    make(made := Path(scratch, path.name))
                    made.replace(path)
                seal(path)
    return path


def prepare(folder: Path, mode: int = 0o700) -> None:
    """Make it if it is missing, and raise `UnsafeFolder` if another user could put files into it."""
    folder = folder.resolve()
    reachable = True
    for path in (*reversed(folder.parents), folder):
        if not path.exists():
            path.mkdir(mode if path == folder else 0o755, exist_ok=True)
        status = path.stat()
        if os.name != "posix":
            continue
        if path == folder and not _has_trusted_owner(status):
            raise UnsafeFolder(f"the cache {folder} belongs to another user, who could put code into it: remove it")
        # Whoever can write to a folder above can swap this one, unless that is sticky, as /tmp is.
        if _is_open(status, reachable or path == folder) and (path == folder or not status.st_mode & stat.S_ISVTX):
            raise UnsafeFolder(f"other users could put code into the cache {folder}: run `chmod go-w {path}`")
        reachable &= bool(status.st_mode & (stat.S_IXGRP | stat.S_IXOTH))


def seal(path: Path) -> None:
    """Record what a finished file holds."""
    _digest_path(path).write_bytes(_digest(path))
    for each in (path, _digest_path(path)):
        each.chmod(each.stat().st_mode & ~(stat.S_IWGRP | stat.S_IWOTH))


def is_intact(path: Path) -> bool:
    """Whether it is trusted, and as it was sealed. Loading a library that was cut short kills the process."""
    try:
        return is_trusted(path) and _digest_path(path).read_bytes() == _digest(path)
    except OSError:
        return False


def is_trusted(path: Path) -> bool:
    """Whether no other user could have written this file."""
    status = path.stat()
    return os.name != "posix" or (_has_trusted_owner(status) and not _is_open(status, True))


def _digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def _digest_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.sha256")


def _has_trusted_owner(status: os.stat_result) -> bool:
    return sys.platform == "win32" or status.st_uid in (0, os.geteuid())


def _is_open(status: os.stat_result, group_reaches_it: bool) -> bool:
    to_group = group_reaches_it and status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)
    return bool(to_group or status.st_mode & stat.S_IWOTH)


def _is_own_group(gid: int) -> bool:
    """Many systems give each user a group of their own, and a umask that lets it write. Containers share root's."""
    if sys.platform == "win32":
        return False
    import grp
    import pwd

    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(gid)
    except KeyError:
        return False
    return 0 != gid == user.pw_gid and group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}
