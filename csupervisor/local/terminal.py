"""The caller's terminal and standard streams."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def fill_closed_streams() -> None:
    """Open /dev/null on them, or the next file that we opened would become a task's stdout."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def _open_terminal() -> int | None:
    with suppress(OSError):
        return os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK)
    return None


def have_terminal() -> bool:
    if (fd := _open_terminal()) is not None:
        os.close(fd)
    return fd is not None


@contextmanager
def foreground_kept() -> Iterator[None]:
    """Take the terminal back from a shell that took it and was killed before it could return it."""
    fd, ours = _open_terminal(), False
    with suppress(OSError):
        ours = fd is not None and os.tcgetpgrp(fd) == os.getpgrp()
    try:
        yield
    finally:
        if fd is not None:
            with suppress(OSError):
                if ours and not _group_exists(os.tcgetpgrp(fd)):
                    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
                    os.tcsetpgrp(fd, os.getpgrp())
                    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(fd)


def _group_exists(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except ProcessLookupError:
        return False
    return True
