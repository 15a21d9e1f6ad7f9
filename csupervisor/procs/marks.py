"""Finding a process's descendants without a cgroup.

A mark is a number in the soft RLIMIT_LOCKS, a limit that Linux has not enforced since 2.4. It is inherited
through fork, exec, setsid and a cleared environment, so it tells whose orphan a process is, and it cannot
match a stranger that has reused a pid. From the top bit down it holds the supervisor's random family,
whether the process belongs to the job, and a serial number.
"""

import asyncio
import os
import resource
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from itertools import count

from ..rules.text import printable
from .linux import stat_fields

RLIMIT_LOCKS = 10
_SERIAL_BITS = 24
_IN_JOB = 1 << _SERIAL_BITS

FAMILY = (int.from_bytes(os.urandom(5)) >> 3 | 1 << 36) << (_SERIAL_BITS + 1)
_serials = count(1)


def new_mark(*, in_job: bool) -> int:
    _snapshot.cache_clear()
    return FAMILY | (_IN_JOB if in_job else 0) | next(_serials) % _IN_JOB


def is_in_job(mark: int, family: int) -> bool:
    return mark >> _SERIAL_BITS == (family | _IN_JOB) >> _SERIAL_BITS


def wear(mark: int) -> None:
    with suppress(ValueError, OSError):  # a finite hard limit leaves only parentage to go by
        resource.setrlimit(RLIMIT_LOCKS, (mark, resource.getrlimit(RLIMIT_LOCKS)[1]))


def worn_by(pid: int) -> int:
    # Unlike prlimit(2), this needs no privilege over the process.
    with suppress(OSError, ValueError, IndexError), open(f"/proc/{pid}/limits", "rb") as file:
        return int(file.read().partition(b"Max file locks")[2].split()[0])
    return 0


@cache
def _snapshot() -> tuple[dict[int, int], dict[int, list[int]]]:
    """Marks by pid, and pids by parent. One scan serves all who ask in the same turn of the loop."""
    import psutil

    asyncio.get_running_loop().call_soon(_snapshot.cache_clear)
    worn: dict[int, int] = {}
    children: dict[int, list[int]] = {}
    for pid in set(psutil.pids()) - {os.getpid()}:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            with process.oneshot():
                # A process whose first thread has exited looks dead while its others run.
                if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                    children.setdefault(process.ppid(), []).append(pid)
                    worn[pid] = worn_by(pid)
    return worn, children


def children_of(pid: int) -> set[int]:
    return set(_snapshot()[1].get(pid, ()))


def is_unmarked(pid: int) -> bool:
    """Whether a live process has lost our mark, as through `ulimit -x` or the PAM session of `su`."""
    mark = _snapshot()[0].get(pid)
    return mark is not None and mark >> (_SERIAL_BITS + 1) != FAMILY >> (_SERIAL_BITS + 1)


def _with_descendants(pids: Iterable[int]) -> set[int]:
    children, found, pending = _snapshot()[1], set(), list(pids)
    while pending:
        if (pid := pending.pop()) not in found:
            found.add(pid)
            pending += children.get(pid, [])
    return found


def find(wanted: Callable[[int], bool], roots: Iterable[int] = (), *, anywhere: bool = False) -> set[int]:
    """`roots`, the live processes that have a wanted mark, and the descendants of both.

    Anyone can copy a mark, so only our own descendants count unless `anywhere`.
    """
    marked = [pid for pid, mark in _snapshot()[0].items() if wanted(mark)]
    if marked and not anywhere:
        marked = list(_with_descendants([os.getpid()]).intersection(marked))
    return _with_descendants([*roots, *marked])


def among(pids: set[int], mark: int, roots: Iterable[int]) -> set[int]:
    """As `find`, within a few known processes and so without a scan of the machine."""
    parents = {}
    for pid in pids:
        with suppress(OSError):
            parents[pid] = int(stat_fields(pid)[1])
    found = {*roots, *(pid for pid in pids if worn_by(pid) == mark)}
    while more := {pid for pid, parent in parents.items() if parent in found} - found:
        found |= more
    return found & pids


def describe(pids: Iterable[int], most: int = 5) -> str:
    """Pid, command and state of processes that would not die."""
    import psutil

    ordered, named = sorted(pids), []
    for pid in ordered[:most]:
        try:
            # Not psutil's name(), which may read the command line; that blocks on a stuck process.
            with open(f"/proc/{pid}/comm", "rb") as file:
                name = printable(file.read().rstrip(b"\n"))
            named.append(f"pid {pid} ({name}, state {psutil.Process(pid).status()})")
        except (OSError, psutil.Error):
            named.append(f"pid {pid}")
    return ", ".join(named) + (f" and {len(ordered) - most} more" if len(ordered) > most else "")
