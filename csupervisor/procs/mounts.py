"""What private directories and containers both need in order to mount a user's files. It all runs in children."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

from ..rules.spec import User
from .linux import libc

MS_RDONLY, MS_NOSUID, MS_NODEV, MS_NOEXEC, MS_REMOUNT = 1, 2, 4, 8, 32
MS_BIND, MS_REC, MS_UNBINDABLE, MS_PRIVATE, MS_SLAVE = 1 << 12, 1 << 14, 1 << 17, 1 << 18, 1 << 19
MNT_DETACH, UMOUNT_NOFOLLOW = 2, 8
CLONE_NEWNS, CLONE_NEWIPC, CLONE_NEWUSER = 1 << 17, 1 << 27, 1 << 28


def mount(source: str, target: str, flags: int, kind: str = "", options: str = "") -> None:
    libc("mount", *map(os.fsencode, (source, target, kind)), ctypes.c_ulong(flags), os.fsencode(options))


def detach(path: str) -> None:
    libc("umount2", os.fsencode(path), MNT_DETACH | UMOUNT_NOFOLLOW)


@contextmanager
def acting_as(user: User) -> Iterator[None]:
    """Have a child of root's act as the user, whose groups it then keeps. Only the saved uid stays 0."""
    if os.geteuid():  # it is that user already
        yield
        return
    os.setgroups(user.groups)
    os.setresgid(user.gid, user.gid, user.gid)
    os.setresuid(user.uid, user.uid, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)
