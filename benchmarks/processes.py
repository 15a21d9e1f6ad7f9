"""Timing a command, and watching processes through /proc."""

import os
import re
import resource
import select
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from integration.standins import V2, alive, until

from .hooks import Failure

ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8", "HOME": "/root"}
COMMAND_SECONDS = 120
OPEN_FILES = 1024
QUIET_SECONDS, QUIET_CPU_SECONDS = 0.03, 0.001  # leaves room for a subject that polls


def timed(argv, env=()) -> float:
    """Seconds from spawn to exit. The command must succeed."""
    with tempfile.TemporaryFile() as output, _few_open_files():
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        started = time.monotonic()
        process = subprocess.Popen(argv, env=ENVIRONMENT | dict(env), cwd="/", **streams)
        # Popen.wait polls when it is given a timeout.
        with open(os.pidfd_open(process.pid), "rb", buffering=0) as exited:
            in_time = select.select([exited], [], [], COMMAND_SECONDS)[0]
            seconds = time.monotonic() - started
        if not in_time:
            process.kill()
        if process.wait():
            output.seek(0)
            verdict = f"ended with {process.returncode}" if in_time else f"took over {COMMAND_SECONDS} s"
            raise Failure(f"{Path(argv[0]).name} {verdict}: {output.read(300).decode(errors='replace')}")
    return seconds


def duration(call) -> float:
    started = time.monotonic()
    call()
    return time.monotonic() - started


@contextmanager
def _few_open_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(OPEN_FILES, hard), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def others() -> set[int]:
    """Every live process of the private node but this one."""
    return {int(name) for name in os.listdir("/proc") if name.isdigit() and alive(name)} - {os.getpid()}


def of_root(pids: set[int]) -> set[int]:
    return {pid for pid in pids if _status(pid).get("Uid", "").startswith("0\t")}


def named(name: str, pids: set[int]) -> set[int]:
    return {pid for pid in pids if _status(pid).get("Name") == name}


def _status(pid: int) -> dict[str, str]:
    """Empty once the process has gone."""
    try:
        return dict(re.findall(r"^(\w+):\t(.*)", Path(f"/proc/{pid}/status").read_text(), re.MULTILINE))
    except OSError:
        return {}


def cpu_seconds() -> float:
    """Used so far by every process of the private node, living or dead, but this one."""
    own = time.process_time()  # first, since it brings this thread's share of the cgroup's count up to date
    if V2:
        return _total("usage_usec", Path("/sys/fs/cgroup/cpu.stat").read_text()) / 1e6 - own
    return int(Path("/sys/fs/cgroup/cpuacct/cpuacct.usage").read_text()) / 1e9 - own


def settle() -> None:
    """Returns once the node's other processes are asleep, and have used next to no CPU for a moment."""

    def quiet():
        before = _cpu_by_process()
        time.sleep(QUIET_SECONDS)
        after = _cpu_by_process()
        return (
            before.keys() == after.keys()
            and sum(after.values()) - sum(before.values()) < QUIET_CPU_SECONDS
            and not any(map(_busy, after))
        )

    until(quiet, "the node to go quiet")


def _cpu_by_process() -> dict[int, float]:
    found = {}
    for pid in others():
        with suppress(OSError):
            found[pid] = time.clock_gettime(~pid << 3 | 2)  # clock_getcpuclockid(3), which Python lacks
    return found


def _busy(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] in b"RD"
    except OSError:
        return True


def wakeups(groups: list[set[int]], seconds: float) -> list[float]:
    """Per second, of all the threads in each group of processes."""
    settle()
    time.sleep(1)
    before = _context_switches(set().union(*groups))
    time.sleep(seconds)
    return [
        sum(count - before.get(thread, 0) for thread, count in _context_switches(pids).items()) / seconds
        for pids in groups
    ]


def memory(pids: set[int], field: str) -> int:
    """Bytes in the fields of smaps_rollup that match."""
    return 1024 * sum(_total(field, Path(f"/proc/{pid}/smaps_rollup").read_text()) for pid in pids)


def peak_memory(pids: set[int]) -> int:
    return 1024 * sum(_total("VmHWM", Path(f"/proc/{pid}/status").read_text()) for pid in pids)


def _context_switches(pids: set[int]) -> dict[Path, int]:
    threads = [thread for pid in pids for thread in Path(f"/proc/{pid}/task").iterdir()]
    return {thread: _total(r"\w+_ctxt_switches", (thread / "status").read_text()) for thread in threads}


def _total(field: str, text: str) -> int:
    return sum(map(int, re.findall(rf"^{field}:?\s+(\d+)", text, re.MULTILINE)))
