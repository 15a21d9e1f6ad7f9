"""Handing a user's files to the runtime, which opens by name and as root whatever it is told.

A path that was checked can be a link to somewhere else a moment later. So the user opens it, what they opened
is mounted in a directory that only root can change, and the runtime is given that name. All of this can block.
"""

import errno
import os
import stat
from collections.abc import Sequence
from contextlib import suppress

from ..procs.linux import libc
from ..procs.mounts import (
    CLONE_NEWNS,
    MS_BIND,
    MS_NODEV,
    MS_NOEXEC,
    MS_NOSUID,
    MS_PRIVATE,
    MS_RDONLY,
    MS_REC,
    MS_REMOUNT,
    MS_UNBINDABLE,
    acting_as,
    detach,
    mount,
)
from ..rules.spec import User


def open_source(path: str) -> int:
    """Returns a descriptor of a file that the caller may read, or of a directory that they may also search."""
    directory = os.path.isdir(path)
    fd = os.open(path, os.O_PATH | os.O_DIRECTORY * directory)  # O_DIRECTORY makes autofs mount it
    if not os.access(f"/proc/self/fd/{fd}", os.R_OK | os.X_OK * directory):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    return fd


def bind(fd: int, target: str) -> None:
    if stat.S_ISDIR(os.fstat(fd).st_mode):
        os.mkdir(target)
    else:
        os.close(os.open(target, os.O_CREAT | os.O_EXCL))
    mount(f"/proc/self/fd/{fd}", target, MS_BIND | MS_REC)
    mount("none", target, MS_PRIVATE | MS_REC)


def bind_source(user: User, source: str, target: str) -> bool:
    """Returns whether it is read-only, which the runtime would otherwise undo."""
    with acting_as(user):
        fd = open_source(source)
        read_only = bool(os.fstatvfs(fd).f_flag & os.ST_RDONLY)
    bind(fd, target)
    return read_only


def make_unbindable(directory: str) -> None:
    """Make a directory for binds, which a bind of / or /run then leaves out, in place of doubling them."""
    os.mkdir(directory)
    mount("tmpfs", directory, 0, "tmpfs", "mode=700")
    mount("none", directory, MS_UNBINDABLE)


def resize_shm(path: str, size: int) -> None:
    """Let a pod's /dev/shm hold `size` bytes. With 0 it is half of the node's memory, as the node's own is."""
    mount("none", path, MS_REMOUNT | MS_NOSUID | MS_NODEV | MS_NOEXEC, options=f"size={size or '50%'}")


def look_at(kind: str, source: str, options: Sequence[str], target: str) -> None:
    """Mount one of containerd's snapshots for this process alone, so that it goes with the process."""
    libc("unshare", CLONE_NEWNS)
    mount("none", "/", MS_PRIVATE | MS_REC)
    if kind == "overlay":
        values = dict(option.partition("=")[::2] for option in options)
        layers = [values["upperdir"], *values["lowerdir"].split(":")]  # all as lower ones, to unmount quickly
        os.chdir(os.path.commonpath(layers))  # the options must fit in a page
        options = ["lowerdir=" + ":".join(map(os.path.relpath, layers)), *values.keys() & {"userxattr"}]
    mount(source, target, MS_BIND if kind == "bind" else MS_RDONLY, kind, ",".join(options))


def unbind(path: str) -> None:
    """Undo a bind or `make_unbindable`, with all that is below it."""
    with suppress(OSError):  # nothing was mounted yet, or else the removal will say so
        # Were it still shared, the mounts below it would take their originals with them.
        mount("none", path, MS_PRIVATE | MS_REC)
        detach(path)
    with suppress(FileNotFoundError):
        (os.rmdir if os.path.isdir(path) else os.unlink)(path)


def unbind_all(directory: str) -> None:
    """Undo every bind in a directory, and remove it."""
    with suppress(FileNotFoundError):
        for name in os.listdir(directory):
            if stat.S_ISFIFO(os.lstat(path := f"{directory}/{name}").st_mode):
                with open(path, "r+b", buffering=0):  # the log's. This frees a runtime that waits to open it
                    os.unlink(path)
            else:
                unbind(path)
        os.rmdir(directory)
