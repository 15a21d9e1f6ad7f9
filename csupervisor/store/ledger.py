"""What a supervisor would leave undone if it were killed now.

Each supervisor owns the files `owed/<job>-<family>.<key>.json`, and holds a lock on the byte of `owed.lock`
that its family numbers. The kernel drops that lock when the process dies and no child inherits it, so
whoever can take it knows that the owner is dead and that nobody else is settling its debts.
"""

import fcntl
import os
import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import NamedTuple, TypeVar

from ..procs import marks
from ..rules.errors import Problem
from ..rules.events import Activity, Observer
from ..rules.hooks import Script
from ..rules.spec import Job, User
from .directory import Directory

T = TypeVar("T")
HEAD, RUNNING = "job", "running"


class Leftover(NamedTuple):
    """A file to remove, unless a later job has made another of that name."""

    path: str
    modified_ns: int


class Head(NamedTuple):
    job: Job
    boot: str
    families: tuple[int, ...]  # of marks: the owner's, and of those who have tried to settle for it
    under_craned: bool
    cgroup: dict[str, str]
    inodes: tuple[int, ...] = ()  # of the cgroup; empty until it has been made
    record: str = ""
    files: tuple[Leftover, ...] = ()
    vacated: bool = False  # see procs.base


class Running(NamedTuple):
    marks: tuple[int, ...]  # of hooks outside tasks


class Debt(NamedTuple):
    """A list of epilogs, with all that is needed to run it."""

    scripts: tuple[Script, ...]
    env: Mapping[str, str]
    user: User
    cwd: str = "/"
    umask: int = 0o022
    cgroup: dict[str, str] | None = None  # to run in; for a step, the parent of its tasks'
    serial: bool = False
    step_id: int | None = None


class TaskDebt(NamedTuple):
    """One task's share of its step's Debt."""

    task_id: int
    changes: dict[str, str | None]


class Ledger(Observer):
    def __init__(self, owed: Directory | None, job_id: int, family: int, log: Observer) -> None:
        """With no directory nothing is stored."""
        self._owed, self._log = owed, log
        self.job_id, self.family = job_id, family
        self._prefix = f"{job_id}-{family:x}."
        self._running: set[int] = set()
        self._complained = False

    @classmethod
    def begin(cls, state: Directory, job_id: int, log: Observer) -> "Ledger":
        if not _try_lock(state, marks.FAMILY):
            raise Problem(f"cannot lock {state.path}/owed.lock; the file system must support locks")
        return cls(state.child("owed"), job_id, marks.FAMILY, log)

    def put(self, key: str, value: NamedTuple, *, durable: bool = False) -> None:
        if self._owed:
            self._owed.write(f"{self._prefix}{key}.json", value, durable=durable)

    def try_put(self, key: str, value: NamedTuple, *, durable: bool = False) -> None:
        """For a job that is under way, which a full disk must not stop."""
        try:
            self.put(key, value, durable=durable)
        except Problem as problem:
            if not self._complained:
                self._log.notice(f"{problem}; if this process is killed, epilogs may not be run")
            self._complained = True

    def get(self, key: str, kind: type[T]) -> T | None:
        return self._owed.read(f"{self._prefix}{key}.json", kind) if self._owed else None

    def drop(self, key: str) -> None:
        if self._owed:
            self._owed.remove(f"{self._prefix}{key}.json")

    def _files(self) -> list[str]:
        return [name for name in self._owed.names() if name.startswith(self._prefix)] if self._owed else []

    def entries(self, start: str = "") -> list[str]:
        keys = [name[len(self._prefix) : -len(".json")] for name in self._files() if name.endswith(".json")]
        return [key for key in keys if key.startswith(start)]

    def close(self) -> None:
        """Nothing more is owed. The head goes last, since without it the rest cannot be read."""
        if self._owed:
            for name in sorted(self._files(), key=lambda name: name == f"{self._prefix}{HEAD}.json"):
                self._owed.remove(name)

    def began(self, activity: Activity) -> None:
        if activity.task is None:
            self._running.add(activity.mark)
            self.try_put(RUNNING, Running(tuple(self._running)))

    def ended(self, activity: Activity) -> None:
        if activity.task is None:
            self._running.discard(activity.mark)
            if self._running:
                self.try_put(RUNNING, Running(tuple(self._running)))
            else:
                self.drop(RUNNING)


@cache
def _lock_file(state: Directory) -> int:
    return state.open_lock("owed.lock")  # never closed: that would drop every lock that we hold on it


def _try_lock(state: Directory, family: int) -> bool:
    try:
        fcntl.lockf(_lock_file(state), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, family)
    except OSError:
        return False
    return True


def owners(owed: Directory) -> list[tuple[int, int]]:
    """The job id and family of each ledger, live or not."""
    matches = (re.match(r"([0-9]+)-([0-7]?[0-9a-f]{1,15})\.", name) for name in owed.names())
    return sorted({(int(match[1]), int(match[2], 16)) for match in matches if match})


def _held(state: Directory, family: int) -> bool:
    """Whether another process has the lock. Taking it to find out would put off a recovery."""
    query = struct.pack("hhqqi", fcntl.F_WRLCK, os.SEEK_SET, family, 1, 0)
    return bool(
        struct.unpack("hhqqi", fcntl.fcntl(_lock_file(state), fcntl.F_GETLK, query))[0] != fcntl.F_UNLCK
    )


def census(state: Directory) -> tuple[set[int], set[int]]:
    """The jobs that have a live supervisor other than us, and those that have a dead one."""
    live: set[int] = set()
    dead: set[int] = set()
    for job_id, family in owners(state.child("owed")):
        if family != marks.FAMILY:
            (live if _held(state, family) else dead).add(job_id)
    return live, dead


def abandoned(state: Directory, log: Observer, only_job: int | None = None) -> Iterator[Ledger]:
    """The ledgers of dead supervisors. Each is ours alone until the next is asked for."""
    owed = state.child("owed")
    for job_id, family in owners(owed):
        if family != marks.FAMILY and only_job in (None, job_id) and _try_lock(state, family):
            try:
                yield Ledger(owed, job_id, family, log)
            finally:
                fcntl.lockf(_lock_file(state), fcntl.LOCK_UN, 1, family)


def leftover(path: str) -> tuple[Leftover, ...]:
    with suppress(OSError):
        return (Leftover(path, os.lstat(path).st_mtime_ns),)
    return ()
