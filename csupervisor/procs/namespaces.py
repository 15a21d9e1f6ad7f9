"""The mount and IPC namespaces in which a job has directories of its own. All of this runs in children.

Without root, a user namespace gives the right to make them.
"""

import errno
import fcntl
import os
from collections.abc import Mapping
from typing import NamedTuple

from ..rules.errors import Problem
from ..rules.settings import SHM, PrivateDirs
from . import linux
from .mounts import (
    CLONE_NEWIPC,
    CLONE_NEWNS,
    CLONE_NEWUSER,
    MS_BIND,
    MS_NODEV,
    MS_NOEXEC,
    MS_NOSUID,
    MS_REC,
    MS_REMOUNT,
    MS_SLAVE,
    mount,
)
from .private_base import is_ours

ROOT_FD = 20  # in the holder; the covered directories follow it, in the order of their paths


class Hidden(NamedTuple):
    """Descriptors of what no path reaches from inside the namespaces."""

    covered: Mapping[str, int]  # the node's own directory, by the path that is now the job's
    root: int | None  # the job's; None if it has gone


def _unshare(kinds: int) -> None:
    """Mounts that the node makes later still arrive here, and none of ours reaches the node."""
    uid, gid = os.geteuid(), os.getegid()
    linux.libc("unshare", kinds | (CLONE_NEWUSER if uid else 0))
    if uid:
        linux.write_file("/proc/self/setgroups", b"deny")
        linux.write_file("/proc/self/uid_map", b"%d %d 1" % (uid, uid))
        linux.write_file("/proc/self/gid_map", b"%d %d 1" % (gid, gid))
    mount("none", "/", MS_REC | MS_SLAVE)


def build(private: PrivateDirs) -> Hidden:
    """Move into new namespaces. If the job's root has gone, all of its directories are in memory."""
    _unshare(CLONE_NEWNS | CLONE_NEWIPC)
    root, covered = os.open(private.root, os.O_RDONLY) if is_ours(private.root) else None, {}
    for path in private.paths:
        covered[path] = os.open(path, os.O_PATH | os.O_DIRECTORY)
        restrictions = MS_NOSUID | MS_NODEV | os.statvfs(path).f_flag & MS_NOEXEC
        if path == SHM or root is None:  # its pages count against the job's memory, which is its bound
            mount("tmpfs", path, restrictions, "tmpfs", "mode=1777,size=100%")
        else:
            mount(f"/proc/self/fd/{root}{path}", path, MS_BIND | MS_REC)
            mount("none", path, MS_BIND | MS_REMOUNT | restrictions | os.statvfs(path).f_flag & MS_NOEXEC)
    return Hidden(covered, root)


def hold(private: PrivateDirs) -> None:
    """Make the job's namespaces, and keep what others need of them open across an exec."""
    covered, root = build(private)
    if root is None:
        raise Problem(f"{private.root} has been removed")
    fcntl.flock(root, fcntl.LOCK_SH)  # systemd-tmpfiles passes over a directory that is locked
    kept = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 2 * ROOT_FD) for fd in (root, *covered.values())]
    for number, fd in enumerate(kept, ROOT_FD):
        os.dup2(fd, number)


def join(private: PrivateDirs) -> Hidden:
    """Move into the holder's namespaces. Raises ProcessLookupError, having done nothing, if it has gone."""
    process = f"/proc/{private.holder.partition('/')[0]}"
    try:
        kinds = ("user", "ipc", "mnt") if os.geteuid() else ("ipc", "mnt")
        spaces = [os.open(f"{process}/ns/{kind}", os.O_RDONLY) for kind in kinds]
        numbers = range(ROOT_FD, ROOT_FD + 1 + len(private.paths))
        root, *covered = (os.open(f"{process}/fd/{number}", os.O_PATH) for number in numbers)
    except OSError:
        if linux.is_alive(private.holder):
            raise
        spaces = []
    if not (spaces and linux.is_alive(private.holder)):  # only now is it sure that the pid was the holder's
        raise ProcessLookupError(errno.ESRCH, "the process that held them has been killed")
    for space in spaces:
        linux.libc("setns", space, 0)
        os.close(space)
    return Hidden(dict(zip(private.paths, covered, strict=True)), root)


def hide_mounts_in(directory: str) -> None:
    """From now on, see this directory with nothing mounted beneath it.

    `rm --one-file-system` would empty a directory that a Prolog has bound there from the same file system.
    """
    _unshare(CLONE_NEWNS)
    mount(directory, directory, MS_BIND)
