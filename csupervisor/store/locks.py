"""Locks that nobody waits for, since their holder may be stopped."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager

from .directory import Directory


def try_lock(fd: int, mode: int) -> bool:
    try:
        fcntl.flock(fd, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def if_free(directory: Directory, name: str) -> Iterator[bool]:
    """Yields whether we hold the lock."""
    fd = directory.open_lock(name)
    try:
        yield try_lock(fd, fcntl.LOCK_EX)
    finally:
        os.close(fd)
