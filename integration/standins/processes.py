"""The node's processes. The pid namespace is private, so a title can belong to nothing but the test."""

import os
import signal
from contextlib import suppress
from pathlib import Path

from . import cgroups
from .waiting import until


def alive(pid):
    """A zombie is not."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] not in b"ZX"
    except OSError:
        return False


def pids():
    return {int(name) for name in os.listdir("/proc") if name.isdigit() and alive(name)}


def title(pid):
    try:
        return Path(f"/proc/{pid}/cmdline").read_text(errors="replace").replace("\0", " ").strip()
    except OSError:
        return ""


def describe(pid):
    try:
        return f"{title(pid)} in {cgroups.of_process(pid)}"
    except OSError:
        return "gone since"


def template():
    """The oldest of that title, since a new worker bears it for a moment too."""
    return min((pid for pid in pids() if title(pid) == "csupervisor: template"), default=None)


def end(pid, number=signal.SIGKILL):
    with suppress(ProcessLookupError):
        os.kill(pid, number)
    until(lambda: not alive(pid), f"process {pid} to end")


def wait_until_idle():
    """Until every other process sleeps and has stayed asleep: whatever they would do at once, they have done."""
    looks = [None]

    def look(pid):
        with suppress(OSError):
            lines = Path(f"/proc/{pid}/status").read_text().splitlines()
            return [line for line in lines if line.startswith(("State:", "voluntary_ctxt_switches:"))]

    def idle():
        looks.append({pid: look(pid) for pid in pids() - {os.getpid()}})
        return looks[-1] == looks[-2] and all(
            seen and seen[0].endswith("(sleeping)") for seen in looks[-1].values()
        )

    until(idle, "the node to be idle")


def pending_signals(pid):
    try:
        status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    except OSError:
        return set()
    mask = int(status["SigPnd"], 16) | int(status["ShdPnd"], 16)
    return {number for number in signal.Signals if mask >> (number - 1) & 1}
