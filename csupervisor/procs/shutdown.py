"""Whether the machine is shutting down. What fails then says nothing about the node."""

import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from .capture import Capture
from .ending import send
from .launch import Launch
from .reaper import Reaper
from .waiting import first

ASK_SECONDS = 5
LAST_STAGE = b"systemd-shutdow\n"  # the name of process 1 as it ends all others; the kernel keeps 15 bytes


async def is_under_way(reaper: Reaper) -> bool:
    """Only systemd tells of it."""
    if not os.path.isdir("/run/systemd/system"):
        return False
    launch = Launch(["systemctl", "is-system-running"], {"PATH": os.defpath}, search=True)
    capture = Capture(reaper, launch, keep=100)
    try:
        await first(capture.child.ended, timeout=0 if _is_last_stage() else ASK_SECONDS)
    finally:
        send(capture.child.live, signal.SIGKILL)
        capture.finish()
    return capture.stdout() == b"stopping\n" or _is_last_stage()


def _is_last_stage() -> bool:
    with suppress(OSError):  # hidepid hides it from users, and `systemctl` then has the only word
        return Path("/proc/1/comm").read_bytes() == LAST_STAGE
    return False


def leave_at_sigterm(reaper: Reaper) -> None:
    """Leave when the shutdown ends all processes. Any other SIGTERM, as when craned is stopped, is passed over."""
    reaper.signals.handle(signal.SIGTERM, lambda _: leave() if _is_last_stage() else None)


def leave() -> NoReturn:
    """End as if killed. What is owed stays in the ledger, and is run at the next boot."""
    os._exit(128 + signal.SIGTERM)
