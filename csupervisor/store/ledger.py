"""What a supervisor would leave undone if it were killed now.

Each supervisor owns the files `owed/<job>-<owner>.<kind>[-<id>...].json`, and holds a lock on the byte of
`owed.lock` that its id numbers. The lock proves that it lives, and keeps two from recovering it at once. A free
lock proves nothing, since the file may have been removed or copied: only the process itself says that it is dead.
"""

import fcntl
import os
import re
import struct
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import ClassVar, NamedTuple, TypeVar

import cgroup
from cgroup import Cgroup
from cgroup.bpf import Device

from ..rules.errors import Problem
from ..rules.events import Observer
from ..rules.spec import EXTERN, JobSpec, Owner
from .directory import FORMAT, Blank, Damaged
from .state import State

EXPORTS_HEADER = b"format %d\0" % FORMAT
_LEDGER = re.compile(r"([0-9]+)-([0-7]?[0-9a-f]{1,15})")
_KEY = re.compile(r"([A-Za-z]+)((?:-[0-9]+)*)\.json")


class Item:
    """A file of a ledger. Each kind is a dataclass, whose fields are stored unless they are keyword-only."""

    KIND: ClassVar[str]
    NAME_IS_ENOUGH: ClassVar[bool] = False  # its fields' defaults can stand in for a damaged file
    ids: tuple[int, ...] = ()  # tell it from others of its kind
    durable = False  # it is still owed after a reboot, and so is synced


T = TypeVar("T", bound=Item)


class FileInHead(NamedTuple):
    path: str
    modified_ns: int
    touchable: bool = False


@dataclass
class Head(Item):
    """Says whose ledger this is, and where that owner's processes are."""

    KIND = "job"
    job: JobSpec
    boot: str
    owners: tuple[int, ...]  # its own id, and the ids of those who have tried to recover it
    under_craned: bool | None  # None if the first head was lost, and nothing else tells
    cgroup: dict[str, str]  # the job's; under craned, the step's
    inodes: tuple[int, ...] = ()  # of the cgroup; empty until it has been made
    record: str = ""
    vacated: bool = False  # see procs.base
    process: str = ""  # the owner's
    step: int = EXTERN  # which owns the whole job
    node: str = ""  # the cluster's name for this one
    spare_parent: dict[str, str] | None = None  # these two are for procs.outside
    denied: tuple[Device, ...] = ()
    stderr: str = ""  # a batch script's file, in which its user is told of our death
    files: tuple[FileInHead, ...] = ()  # earlier releases kept these here; now each is an entry
    craned: str = ""  # the process that spawned the step; these two are for `craned.unreported`
    craned_socket: str = ""
    trial: bool = False  # see `engine.trial`

    @classmethod
    def of(cls, owner: Owner, job: JobSpec, group: Cgroup | None, record: str) -> "Head":
        paths, inodes = (group.paths, tuple(group.inodes())) if group else ({}, ())
        return cls(job, owner.boot, (owner.id,), False, paths, inodes, record, process=owner.process)

    @property
    def base(self) -> Cgroup | None:
        """The cgroup beneath which its owner made `crane`, if it was not craned that did."""
        return None if self.under_craned or not self.cgroup else cgroup.reopen(self.cgroup).parent.parent


class Note(Item):
    """An empty file, which says all by being there and leaves nothing to undo."""


class Ending(Note):
    """The job has reached its Epilog."""

    KIND = "ending"


class BeforeProlog(Note):
    """No Prolog script has been started. Taking this back needs no room on the disk."""

    KIND = "unstarted"


class Unannounced(Note):
    """The extern step has not yet told the cluster whether its job may start."""

    KIND = "unannounced"


class StartedProlog(Note):
    """A Prolog script of this file name has been started. The name may be too long for ours, so it is hashed."""

    KIND = "started"

    def __init__(self, name: str) -> None:
        self.ids = zlib.crc32(os.fsencode(name)), zlib.adler32(os.fsencode(name))


class Whose(Note):
    """The uid of the job's user. Every job on the node asks for it, and a name costs less to read than a head."""

    KIND = "user"

    def __init__(self, uid: int) -> None:
        self.ids = (uid,)


_NOT_OWED = (Head.KIND, Ending.KIND, BeforeProlog.KIND, Unannounced.KIND, StartedProlog.KIND, Whose.KIND)
_WHOSE = re.compile(rf"/{Whose.KIND}-([0-9]+)\.json/")


def _name(kind: str, ids: tuple[int, ...], suffix: str = "json") -> str:
    return "-".join([kind, *map(str, ids)]) + f".{suffix}" if ids else f"{kind}.{suffix}"


class Ledger:
    def __init__(self, state: State | None, job_id: int, owner: int, log: Observer) -> None:
        """With no state directory, nothing is stored."""
        self.state, self._owed, self._log = state, state and state.child("owed"), log
        self.job_id, self.owner, self._prefix = job_id, owner, f"{job_id}-{owner:x}."
        self.names: set[str] = set()  # of its files, without the prefix
        self.unreadable: dict[str, Problem] = {}
        self.kept: set[str] = set()  # of those whose undo has failed
        self._warned = False

    @classmethod
    def begin(cls, state: State, job_id: int, log: Observer) -> "Ledger":
        ledger = cls(state, job_id, state.owner.id, log)
        ledger._lock()
        return ledger

    def put(self, item: Item, *, durable: bool = False) -> None:
        self.names.add(name := _name(item.KIND, item.ids))
        if not self._owed:
            return
        try:
            if not isinstance(item, Note):
                self._owed.write(self._prefix + name, item, durable=durable or item.durable)
        finally:
            if isinstance(item, Note) or item.NAME_IS_ENOUGH:  # this fits on a full disk
                self._owed.touch(self._prefix + name)
        if item.durable and self._owed.status(head := self._prefix + _name(Head.KIND, ())):
            self._owed.sync(head)

    @contextmanager
    def if_possible(self) -> Iterator[None]:
        """Writes in this block may fail, since a full disk must not stop a job that is under way."""
        try:
            yield
        except Problem as problem:
            if not self._warned:
                self._log.notice(f"{problem}; if this process is killed, epilogs may not be run")
            self._warned = True

    def sync(self) -> None:
        """Put on the disk which items there are."""
        if self._owed:
            self._owed.sync()

    def add_exports(self, item: Item, packed: bytes) -> None:
        """Store bytes beside an item, on the disk. JSON would let a user's output take six times its size."""
        if self._owed:
            self.names.add(name := _name(item.KIND, item.ids, "exports"))
            self._owed.append(self._prefix + name, packed, EXPORTS_HEADER)
            self._owed.sync(self._prefix + name)
            self._owed.sync()

    def exports(self, item: Item) -> bytes:
        data = self._owed and self._owed.read_bytes(self._prefix + _name(item.KIND, item.ids, "exports"))
        return (data or b"").removeprefix(EXPORTS_HEADER)

    def keep(self, item: Item) -> None:
        """Leave it, and the whole ledger, to a recovery after we have gone."""
        self.kept |= {_name(item.KIND, item.ids)} & self.names

    def drop(self, item: Item) -> None:
        if _name(item.KIND, item.ids) not in self.kept:
            self._remove(_name(item.KIND, item.ids), _name(item.KIND, item.ids, "exports"))

    def _remove(self, *names: str) -> None:
        for name in names:
            if self._owed and name in self.names:
                self._owed.strike(self._prefix + name)
            self.names.discard(name)

    def has(self, item: Item) -> bool:
        return _name(item.KIND, item.ids) in self.names

    def keys(self, *kinds: type[Item]) -> list[tuple[str, tuple[int, ...]]]:
        """Returns the kind and ids of each item of these kinds or, with none given, of all that is owed."""
        matches = filter(None, map(_KEY.fullmatch, sorted(self.names)))
        found = [(match[1], tuple(map(int, match[2].split("-")[1:]))) for match in matches]
        if kinds:
            return [key for key in found if any(key[0] == kind.KIND for kind in kinds)]
        return [key for key in found if key[0] not in _NOT_OWED]

    def get(self, kind: type[T], *ids: int) -> T | None:
        """Returns None if it is absent, or has been noted as `unreadable`."""
        name = _name(kind.KIND, ids)
        try:
            item = self._owed.read(self._prefix + name, kind) if self._owed else None
        except Problem as problem:
            self.unreadable[name] = problem
            item = kind() if kind.NAME_IS_ENOUGH and isinstance(problem, Damaged) else None
        if item:
            item.ids = ids
        return item

    def uid(self) -> int | None:
        """Returns that of the job's user, if it can be told."""
        if match := _WHOSE.search("/".join(["", *self.names, ""])):
            return int(match[1])
        return head.job.user.uid if (head := self.get(Head)) else None

    def entries(self, kinds: Iterable[type[T]]) -> list[T]:
        """Returns all of these kinds that can be read."""
        return [item for kind in kinds for _, ids in self.keys(kind) if (item := self.get(kind, *ids))]

    def drop_blank_files(self, kinds: Iterable[type[Item]]) -> None:
        """Give up the files that a power cut has emptied, unless their names are enough."""
        for kind in (kind for kind in kinds if not kind.NAME_IS_ENOUGH):
            self._remove(*(_name(*key) for key in self.keys(kind) if self.is_lost(kind, *key[1])))

    def is_lost(self, kind: type[Item], *ids: int) -> bool:
        """Returns whether that file is absent or blank, so that nobody can mend it."""
        name = _name(kind.KIND, ids)
        item, problem = self.get(kind, *ids), self.unreadable.get(name)
        return not item and (problem is None or isinstance(problem, Blank))

    def still_owed(self) -> str:
        return ", ".join(_name(*key).removesuffix(".json") for key in self.keys()) or "nothing"

    def close(self) -> None:
        """Remove it. The head goes after all that needs it, and before the note that keeps it from counting."""
        last = [_name(Head.KIND, ()), _name(Ending.KIND, ())]
        if not self.kept:
            self._remove(*self.names.difference(last), *last)
        self.unlock()

    def _lock(self) -> None:
        assert self.state
        try:
            fcntl.lockf(lock_file(self.state), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, self.owner)
        except OSError as error:
            why = "the file system must be writable, and support locks"
            raise Problem(f"cannot lock {self.state.path}/owed.lock: {why}") from error

    def unlock(self) -> None:
        if self.state:
            fcntl.lockf(lock_file(self.state), fcntl.LOCK_UN, 1, self.owner)

    def take_over(self) -> bool:
        """Returns whether its owner is dead. It is then ours alone until `close` or `unlock`."""
        try:
            self._lock()
        except Problem as problem:
            if isinstance(problem.__cause__, BlockingIOError | PermissionError):
                return False
            raise
        if alive := self._owner_is_alive():
            self.unlock()
        return not alive

    def _owner_is_alive(self) -> bool:
        return bool(self.state and (head := self.get(Head)) and self.state.is_alive(head.process))

    def is_live(self) -> bool:
        """Returns whether its owner lives, or another process is recovering it."""
        # Taking the lock to find out would put off a recovery.
        query = struct.pack("hhqqi", fcntl.F_WRLCK, os.SEEK_SET, self.owner, 1, 0)
        with suppress(Problem):  # a lock that cannot be opened is nobody's
            answer = fcntl.fcntl(lock_file(self.state), fcntl.F_GETLK, query)
            if struct.unpack("hhqqi", answer)[0] != fcntl.F_UNLCK:
                return True
        return self._owner_is_alive()

    def refresh(self) -> "Ledger":
        """List its files again, since its owner may have worked on after the last look."""
        names = self._owed.standing(self._prefix) if self._owed else []
        self.names = {name.removeprefix(self._prefix) for name in names}
        self.unreadable.clear()
        return self


@cache
def lock_file(state: State) -> int:
    return state.open_lock("owed.lock")  # never closed: that would drop every lock that we hold on it


def ledgers(state: State, only_job: int | None = None) -> list[Ledger]:
    """Every job asks for this as it starts and ends, so it does little for each file."""
    files: defaultdict[str, set[str]] = defaultdict(set)
    for name in state.child("owed").standing("" if only_job is None else f"{only_job}-"):
        whose, _, rest = name.partition(".")
        files[whose].add(rest)
    found, silent = [], Observer()
    for match in filter(None, map(_LEDGER.fullmatch, files)):
        found.append(ledger := Ledger(state, int(match[1]), int(match[2], 16), silent))
        ledger.names = files[match[0]]
    return sorted(found, key=attrgetter("job_id", "owner"))


def others(state: State, only_job: int | None = None) -> list[Ledger]:
    """Returns every ledger but our own, live or not."""
    return [ledger for ledger in ledgers(state, only_job) if ledger.owner != state.owner.id]


def live_jobs(state: State) -> set[int]:
    """Returns the jobs that have a live supervisor other than us."""
    return {ledger.job_id for ledger in others(state) if ledger.is_live()}


def dead_ledgers(state: State, only_job: int | None = None) -> list[Ledger]:
    # One with no file left was closed as we looked.
    return [ledger for ledger in others(state, only_job) if not ledger.is_live() and ledger.refresh().names]
