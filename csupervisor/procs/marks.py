"""Finding a process's descendants without a cgroup.

A mark is a number in the soft RLIMIT_LOCKS, a limit that Linux has not enforced since 2.4. It is inherited
through fork, exec, setsid and a cleared environment, so it tells whose orphan a process is, and it cannot
match a stranger that has reused a pid. From the top bit down it holds its owner's id, whether the process
belongs to the job, and a serial number. Under a finite hard limit it is only the serial number, which tells
our own descendants apart but is of no use to recovery.
"""

import asyncio
import os
import resource
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from itertools import count

import psutil

from ..rules.spec import Owner
from ..rules.text import printable
from .linux import boot_id, process_identity, stat_fields

RLIMIT_LOCKS = 10
_SERIAL_BITS = 24
_IN_JOB = 1 << _SERIAL_BITS
_LOWEST_OWNER = 1 << 61


def new_owner() -> Owner:
    random = int.from_bytes(os.urandom(5)) >> 4 << (_SERIAL_BITS + 1)
    return Owner(_LOWEST_OWNER | random, process_identity(os.getpid()), boot_id())


class Marks:
    def __init__(self, owner: int) -> None:
        self.owner, self._serials = owner, count(1)
        soft, hard = resource.getrlimit(RLIMIT_LOCKS)
        self._small = None if hard < 0 or hard > 2 * _LOWEST_OWNER else range(1, soft)

    def new(self, *, in_job: bool) -> int:
        _snapshot.cache_clear()
        serial = next(self._serials)
        if self._small is None:
            return self.owner | (_IN_JOB if in_job else 0) | serial % _IN_JOB
        return self._small[-serial % len(self._small)] if self._small else 0

    def is_unmarked(self, pid: int) -> bool:
        """Returns whether a live process lacks our mark, as after `ulimit -x` or the PAM session of `su`."""
        if (mark := _snapshot()[0].get(pid)) is None:
            return False
        ours = range(self.owner, self.owner + 2 * _IN_JOB) if self._small is None else self._small
        return mark not in ours


def is_in_job(mark: int, owner: int) -> bool:
    return mark >> _SERIAL_BITS == (owner | _IN_JOB) >> _SERIAL_BITS


def set_own(mark: int) -> None:
    resource.setrlimit(RLIMIT_LOCKS, (mark, resource.getrlimit(RLIMIT_LOCKS)[1]))


def mark_of(pid: int) -> int:
    # Unlike prlimit(2), this needs no privilege over the process.
    with suppress(OSError, ValueError, IndexError), open(f"/proc/{pid}/limits", "rb") as file:
        return int(file.read().partition(b"Max file locks")[2].split()[0])
    return 0


@cache
def _snapshot() -> tuple[dict[int, int], dict[int, list[int]]]:
    """Returns marks by pid, and pids by parent. One scan serves all who ask in the same turn of the loop."""
    asyncio.get_running_loop().call_soon(_snapshot.cache_clear)
    marks: dict[int, int] = {}
    children: dict[int, list[int]] = {}
    for pid in set(psutil.pids()) - {os.getpid()}:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            with process.oneshot():
                # A process whose first thread has exited looks dead while its others run.
                if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                    children.setdefault(process.ppid(), []).append(pid)
                    marks[pid] = mark_of(pid)
    return marks, children


def children_of(pid: int) -> set[int]:
    return set(_snapshot()[1].get(pid, ()))


def _with_descendants(pids: Iterable[int]) -> set[int]:
    children, found, pending = _snapshot()[1], set(), list(pids)
    while pending:
        if (pid := pending.pop()) not in found:
            found.add(pid)
            pending += children.get(pid, [])
    return found


def find(wanted: Callable[[int], bool], roots: Iterable[int] = (), session: int | None = None) -> set[int]:
    """Returns `roots`, our descendants with a wanted mark or in that session, and the descendants of both."""
    marks, ours = _snapshot()[0], _with_descendants([os.getpid()]) - {os.getpid()}
    found = [pid for pid in ours if wanted(marks[pid]) or (session and _session(pid) == session)]
    return _with_descendants([*roots, *found])


def find_anywhere(wanted: Callable[[int], bool]) -> set[int]:
    """Returns the marked processes of the whole machine, since a dead supervisor's are not our children."""
    marks, _ = _snapshot()
    return _with_descendants(pid for pid, mark in marks.items() if mark > _LOWEST_OWNER and wanted(mark))


def _session(pid: int) -> int | None:
    with suppress(OSError):
        return os.getsid(pid)
    return None


def descendants_among(pids: set[int], roots: set[int]) -> set[int]:
    """Returns `roots` and their descendants among a few known processes, with no scan of the machine."""
    parents = {}
    for pid in pids if roots else ():
        with suppress(OSError):
            parents[pid] = int(stat_fields(pid)[1])
    found = set(roots)
    while more := {pid for pid, parent in parents.items() if parent in found} - found:
        found |= more
    return found


def describe(pids: Iterable[int], most: int = 5) -> str:
    """Returns the pid, command and state of processes that would not die."""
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
