"""Locks that nobody waits for, since their holder may be stopped."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager

from .directory import Directory


@contextmanager
def if_free(directory: Directory, name: str) -> Iterator[bool]:
    """Whether we hold the lock."""
    fd = directory.open_lock(name)
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            held = False
        else:
            held = True
        yield held
    finally:
        os.close(fd)
