"""What a supervisor would leave undone if it were killed now.

Each supervisor owns the files `owed/<job>-<owner>.<key>.json`, and holds a lock on the byte of `owed.lock`
that its id numbers. The lock proves that it lives, and keeps two from recovering it at once. A free lock
proves nothing, since the file may have been removed or copied: only the process itself says that it is dead.
"""

import fcntl
import os
import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import NamedTuple, TypeVar

import cgroup
from cgroup import Cgroup
from cgroup.bpf import Device

from ..rules.errors import Problem
from ..rules.events import Observer
from ..rules.hooks import DEFAULT_MAX_OUTPUT, Script
from ..rules.spec import Job, User
from . import records
from .directory import FORMAT
from .state import State

T = TypeVar("T")
HEAD, RUNNING = "job", "running"
EXPORTS_HEADER = b"format %d\0" % FORMAT
_FILE = re.compile(r"/([0-9]+)-([0-7]?[0-9a-f]{1,15})\.([^/]*)")


class Leftover(NamedTuple):
    """A file to remove, unless a later job has made another of that name."""

    path: str
    modified_ns: int
    touchable: bool = False  # by its user, so that its time says nothing


class Head(NamedTuple):
    job: Job
    boot: str
    families: tuple[int, ...]  # owners' ids: its own, and of those who have tried to recover it
    under_craned: bool
    cgroup: dict[str, str]  # the job's; under craned, the step's
    inodes: tuple[int, ...] = ()  # of the cgroup; empty until it has been made
    record: str = ""
    files: tuple[Leftover, ...] = ()
    vacated: bool = False  # see procs.base
    process: str = ""  # the owner's
    step: int = 0  # 0 if it owns the job
    node: str = ""  # the cluster's name for this one
    annexes: dict[str, str] | None = None  # these two are for procs.outside
    denied: tuple[Device, ...] = ()
    stderr: str = ""  # a batch script's file, in which its user is told of our death

    @property
    def base(self) -> Cgroup | None:
        """The cgroup beneath which its owner made `crane`, if it was not craned that did."""
        return None if self.under_craned or not self.cgroup else cgroup.reopen(self.cgroup).parent.parent


class Running(NamedTuple):
    marks: tuple[int, ...]  # of hooks and commands outside tasks


class HookList(NamedTuple):
    """A hook's scripts, with all that is needed to run them."""

    scripts: tuple[Script, ...]
    env: Mapping[str, str]
    user: User
    cwd: str = "/"
    umask: int = 0o022
    cgroup: dict[str, str] | None = None  # to run in; for a step, the parent of its tasks'
    serial: bool = False
    step_id: int | None = None
    holds_node: bool = False  # the next job's Prolog waits for it
    config_path: str = ""  # beside which a companion's directory is
    job_uid: int | None = None  # for node hooks, which are told of the user's other jobs
    max_output: int = DEFAULT_MAX_OUTPUT


class OwedTask(NamedTuple):
    """A task that is owed its step's epilogs. What its prologs export is in a file beside it."""

    task_id: int
    changes: dict[str, str | None]


class Scratch(NamedTuple):
    """A directory of a user's, to be removed with all that is in it."""

    path: str
    user: User


def step_key(step_id: int) -> str:
    return f"step-{step_id}"


def task_key(step_id: int, task_id: int) -> str:
    return f"task-{step_id}-{task_id}"


def crun_key(step_id: int) -> str:
    return f"crun-{step_id}"


class Ledger:
    def __init__(self, state: State | None, job_id: int, owner: int, log: Observer) -> None:
        """With no state directory nothing is stored."""
        self.state, self._owed, self._log = state, state and state.child("owed"), log
        self.job_id, self.owner = job_id, owner
        self.unreadable: dict[str, Problem] = {}
        self._prefix = f"{job_id}-{owner:x}."
        self._running: set[int] = set()
        self._complained = False

    @classmethod
    def begin(cls, state: State, job_id: int, log: Observer) -> "Ledger":
        ledger = cls(state, job_id, state.owner.id, log)
        if not ledger._lock(fcntl.LOCK_EX | fcntl.LOCK_NB):
            raise Problem(f"cannot lock {state.path}/owed.lock; the file system must support locks")
        return ledger

    def put(self, key: str, value: NamedTuple, *, durable: bool = False) -> None:
        if self._owed:
            self._owed.write(f"{self._prefix}{key}.json", value, durable=durable)

    def try_put(self, key: str, value: NamedTuple, *, durable: bool = False) -> None:
        """For a job that is under way, which a full disk must not stop."""
        try:
            self.put(key, value, durable=durable)
        except Problem as problem:
            self._complain(problem)

    def put_task(self, key: str, task: OwedTask) -> None:
        """On a full disk an empty file, which takes no room, still tells recovery of the task."""
        try:
            self.put(key, task)
        except Problem as problem:
            self._complain(problem)
            with suppress(Problem, OSError):
                if self._owed:
                    os.close(self._owed.open_lock(f"{self._prefix}{key}.json"))

    def _complain(self, problem: Problem) -> None:
        if not self._complained:
            self._log.notice(f"{problem}; if this process is killed, epilogs may not be run")
        self._complained = True

    def add_exports(self, key: str, packed: bytes) -> None:
        """Kept as bytes: JSON would let a user's output take six times its size."""
        try:
            if self._owed:
                self._owed.append(f"{self._prefix}{key}.exports", EXPORTS_HEADER, packed)
        except Problem as problem:
            self._complain(problem)

    def exports(self, key: str) -> bytes:
        """Empty if they are absent, or have been noted as `unreadable`."""
        data = None
        try:
            data = self._owed.read_bytes(f"{self._prefix}{key}.exports") if self._owed else None
        except Problem as problem:
            self.unreadable[key] = problem
        return (data or b"").removeprefix(EXPORTS_HEADER)

    def get(self, key: str, kind: type[T]) -> T | None:
        """None if it is absent, or has been noted as `unreadable`."""
        try:
            return self._owed.read(f"{self._prefix}{key}.json", kind) if self._owed else None
        except Problem as problem:
            self.unreadable[key] = problem
            return None

    def head(self) -> Head | None:
        """With the fields that the first release did not store worked out from those that it did."""
        head = self.get(HEAD, Head)
        if not head or head.process or not self.state:
            return head
        step = re.search(r"/step_([0-9]+)$", next(iter(head.cgroup.values()), ""))
        return head._replace(
            process=records.writer_of(self.state, head.record) or "unknown",
            step=int(step[1]) if step else 0,
            files=tuple(file._replace(touchable=file.path.endswith(".sh")) for file in head.files),
        )

    def drop(self, key: str) -> None:
        self.unreadable.pop(key, None)
        for suffix in ("json", "exports"):
            if self._owed:
                self._owed.remove(f"{self._prefix}{key}.{suffix}")

    def _files(self) -> list[str]:
        return [name for name in self._owed.names() if name.startswith(self._prefix)] if self._owed else []

    def all_keys(self) -> list[str]:
        names = (name.removeprefix(self._prefix) for name in self._files())
        return [name.removesuffix(".json") for name in names if name.endswith(".json")]

    def keys_like(self, pattern: str) -> list[re.Match[str]]:
        matches = (re.fullmatch(rf"[^.]*\.({pattern})\.json", name) for name in self._files())
        return list(filter(None, matches))

    @contextmanager
    def running(self, mark: int) -> Iterator[None]:
        """Note a hook or command that no cgroup of the job may hold."""
        if not mark:
            yield
            return
        self._running.add(mark)
        self.try_put(RUNNING, Running(tuple(self._running)))
        try:
            yield
        finally:
            self._running.discard(mark)
            if self._running:
                self.try_put(RUNNING, Running(tuple(self._running)))
            else:
                self.drop(RUNNING)

    def close(self) -> None:
        """Nothing more is owed, but for what could not be read. The head goes last: the rest needs it."""
        if self._owed and not self.unreadable:
            for name in sorted(self._files(), key=lambda name: name == f"{self._prefix}{HEAD}.json"):
                self._owed.remove(name)
        self.unlock()

    def _lock(self, how: int) -> bool:
        with suppress(OSError):
            if self.state:
                fcntl.lockf(lock_file(self.state), how, 1, self.owner)
                return True
        return False

    def unlock(self) -> None:
        self._lock(fcntl.LOCK_UN)

    def take_over(self) -> bool:
        """True if its owner is dead. It is then ours alone until `close` or `unlock`."""
        if not self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB):
            return False
        if alive := self._owner_is_alive():
            self.unlock()
        return not alive

    def _owner_is_alive(self) -> bool:
        return bool(self.state and (head := self.head()) and self.state.is_alive(head.process))

    def is_live(self) -> bool:
        """Whether its owner lives, or another process is recovering it."""
        if not self.state:
            return False
        # Taking the lock to find out would put off a recovery.
        query = struct.pack("hhqqi", fcntl.F_WRLCK, os.SEEK_SET, self.owner, 1, 0)
        held = struct.unpack("hhqqi", fcntl.fcntl(lock_file(self.state), fcntl.F_GETLK, query))[0]
        return held != fcntl.F_UNLCK or self._owner_is_alive()


@cache
def lock_file(state: State) -> int:
    return state.open_lock("owed.lock")  # never closed: that would drop every lock that we hold on it


def listing(state: State) -> list[tuple[str, str, str]]:
    """The job, owner and key, with its suffix, of every ledger's files. Each job lists them all, so it is one scan."""
    return _FILE.findall("/" + "/".join(state.child("owed").names()))


def others(state: State, log: Observer, only_job: int | None = None) -> list[Ledger]:
    """Every ledger but our own, live or not."""
    found = sorted((int(job_id), int(owner, 16)) for job_id, owner in {file[:2] for file in listing(state)})
    return [
        Ledger(state, job_id, owner, log)
        for job_id, owner in found
        if owner != state.owner.id and only_job in (None, job_id)
    ]


def census(state: State) -> tuple[set[int], set[int]]:
    """The jobs that have a live supervisor other than us, and those that have a dead one."""
    live: set[int] = set()
    dead: set[int] = set()
    for ledger in others(state, Observer()):
        if ledger.is_live():
            live.add(ledger.job_id)
        elif ledger.all_keys():  # or it finished as we looked
            dead.add(ledger.job_id)
    return live, dead


def leftover(path: str, *, touchable: bool = False) -> tuple[Leftover, ...]:
    with suppress(OSError):
        return (Leftover(path, os.lstat(path).st_mtime_ns, touchable),)
    return ()
