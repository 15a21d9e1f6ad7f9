"""Waiting for events, with deadlines that stretch on an emulated CPU."""

import fcntl
import os
import signal
import time
from contextlib import contextmanager

EMULATED = os.environ.get("CSUPERVISOR_TEST_EMULATED") == "1"
SLOWDOWN = 6 if EMULATED else 1
PATIENCE = 90 if EMULATED else 20


def until(condition, what="a condition", within=PATIENCE, every=0.1 if EMULATED else 0.01):
    """Polls `condition` and returns its first true value."""
    deadline = time.monotonic() + within
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {within} s for {what}")
        time.sleep(every)
    return value


@contextmanager
def stalled(path):
    """A lease holds up whoever opens the file. Yields a function that says whether somebody has tried."""
    with open(path, "rb") as file:
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        yield lambda: fcntl.fcntl(file, fcntl.F_GETLEASE) != fcntl.F_WRLCK
