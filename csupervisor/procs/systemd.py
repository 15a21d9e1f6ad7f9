"""Asking systemd for a unit, and whether it is shutting the machine down."""

import os
import signal
from collections.abc import Mapping
from contextlib import suppress
from typing import NoReturn

from .launch import Launch
from .offload import NoAnswer, output_of
from .reaper import Reaper

ASK_SECONDS, START_SECONDS = 5, 30
LAST_STAGE = b"systemd-shutdow\n"  # the name of process 1 as it ends all others; the kernel keeps 15 bytes


def is_running() -> bool:
    return os.path.isdir("/run/systemd/system")


async def start_transient_unit(reaper: Reaper, name: str, properties: Mapping[str, str]) -> None:
    """Queue its start, or raise NoAnswer. Each property is a D-Bus signature and values, as busctl takes them."""
    argv = ["busctl", "--user" if os.geteuid() else "--system", "call", "org.freedesktop.systemd1"]
    argv += ["/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager", "StartTransientUnit"]
    argv += ["ssa(sv)a(sa(sv))", name, "fail", str(len(properties))]
    argv += [word for key, value in properties.items() for word in (key, *value.split())]
    env = {"XDG_RUNTIME_DIR": f"/run/user/{os.geteuid()}"}
    await output_of(reaper, Launch([*argv, "0"], env, search=True), START_SECONDS)


async def is_shutting_down(reaper: Reaper) -> bool:
    """What fails during a shutdown says nothing about the node."""
    try:
        if is_running() and not _is_last_stage():
            await output_of(reaper, Launch(["systemctl", "is-system-running"], search=True), ASK_SECONDS)
    except NoAnswer as answer:  # it exits 0 only if all is well
        if str(answer) == "stopping":
            return True
    return _is_last_stage()


def _is_last_stage() -> bool:
    # hidepid hides it from users, and `systemctl` then has the only word.
    with suppress(OSError), open("/proc/1/comm", "rb") as file:
        return file.read() == LAST_STAGE
    return False


def leave_at_sigterm(reaper: Reaper) -> None:
    """Leave when the shutdown ends all processes. Any other SIGTERM, as when craned is stopped, is passed over."""
    reaper.signals.handle(signal.SIGTERM, lambda _: leave() if _is_last_stage() else None)


def leave() -> NoReturn:
    """End as if killed. What is owed stays in the ledger, and is run at the next boot."""
    os._exit(128 + signal.SIGTERM)
