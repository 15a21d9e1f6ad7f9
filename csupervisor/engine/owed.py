"""What a job or step makes, and so must undo. Each is an entry of its ledger, with one `undo` for every ending.

    async with owe(context, Scratch(path, user)):   # written down, used, undone, struck out

If the owner is killed, recovery reads the entries back and calls the same `undo`. A new kind is a dataclass
here, in `epilogs`, or in the feature that makes it; its door then names it to `Recovery`.
"""

import os
import zlib
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any, ClassVar, NamedTuple

import cgroup
from cgroup import CgroupError, Usage

from ..procs import marks
from ..procs.base import leave_base
from ..procs.ending import end
from ..procs.launch import Launch
from ..procs.offload import NoAnswer, output_of
from ..procs.scopes import Scope
from ..rules.errors import Problem
from ..rules.report import JobEnd
from ..rules.spec import EXTERN, User
from ..store.ledger import Head, Item, others
from .context import Context

REMOVAL_SECONDS = 30
REMOVAL = 'rm -rf -- "$0" 2>/dev/null || { chmod -R u+rwx -- "$0"; rm -rf -- "$0"; }'


class Order(IntEnum):
    """Recovery undoes entries in this order, and those of one rank side by side."""

    PROCESSES = auto()
    CONTAINERS = auto()
    LAST_WORDS = auto()
    TASK_EPILOGS = auto()
    STEPS = auto()
    CRUN_EPILOGS = auto()
    SCRATCH = auto()
    NAMESPACES = auto()
    EPILOG = auto()
    PRIVATE_ROOT = auto()
    CGROUP = auto()
    CTLD_EPILOG = auto()
    FILES = auto()


class DeadOwner(NamedTuple):
    """A supervisor that was killed, as its recovery has found it."""

    context: Context
    head: Head
    scope: Scope  # its cgroup, if that is still the very one
    same_boot: bool
    steps: dict[int, Any]  # what the entries of a step's tasks share
    end: JobEnd  # but for its usage

    def usage(self) -> Usage:
        """Returns what its tasks used. The cgroup of an extern step, which is not the job's, has none of them."""
        is_the_jobs = self.scope.group and self.scope.group.directory == self.head.job.cgroup
        return self.scope.usage() if is_the_jobs or self.head.step != EXTERN else Usage()

    def within(self, paths: dict[str, str] | None, *names: str) -> Scope | None:
        """Returns a cgroup beneath its own, if that is still there to be joined."""
        if not (paths and self.scope.group):
            return None
        scope, below = self.scope, os.path.relpath(cgroup.reopen(paths).directory, self.scope.group.directory)
        for name in (*below.split("/"), *names):
            scope = scope.child(name)
        return None if scope.lost else scope


class Entry(Item):
    ORDER: ClassVar[Order]

    def reopen(self, dead: DeadOwner) -> None:
        """Find again what its owner had only in memory. A Problem stops the recovery before it has done anything."""

    async def undo(self, context: Context) -> None:
        """It may have been undone in part, or never made. After an error it stays owed."""
        raise NotImplementedError


async def settle(context: Context, entry: Entry) -> None:
    try:
        await entry.undo(context)
    except Exception:
        context.ledger.keep(entry)
        raise
    context.ledger.drop(entry)


@asynccontextmanager
async def owe(context: Context, entry: Entry) -> AsyncIterator[None]:
    with context.ledger.if_possible():
        context.ledger.put(entry)
    try:
        yield
    finally:
        await settle(context, entry)


def _refuse_a_survivor(is_one: bool) -> None:
    if is_one:
        raise Problem("this process is a survivor of it; run `csupervisor recover` from outside")


@dataclass
class RunningHook(Entry):
    """The processes of a hook or command that no cgroup of the job may hold, until it exits."""

    KIND, ORDER, NAME_IS_ENOUGH = "running", Order.PROCESSES, True
    marks: tuple[int, ...] = ()  # release 0.2.0 kept them all in one file; now each is the id of its own

    @classmethod
    @contextmanager
    def noted(cls, context: Context, mark: int) -> Iterator[None]:
        """What it leaves when it exits may live on, so the entry is then only struck out."""
        entry = cls()
        entry.ids = (mark,)
        with context.ledger.if_possible():
            if mark:
                context.ledger.put(entry)
        try:
            yield
        finally:
            context.ledger.drop(entry)

    def _has(self, mark: int) -> bool:
        return mark in self.marks + self.ids

    def reopen(self, dead: DeadOwner) -> None:
        _refuse_a_survivor(self._has(marks.mark_of(os.getpid())))

    async def undo(self, context: Context) -> None:
        context.left_behind(marks.describe(await end(lambda: marks.find_anywhere(self._has))))


class JobProcesses(Entry):
    """All that a dead owner started in its job. The ledger's head stands for this entry and the next."""

    KIND, ORDER = "processes", Order.PROCESSES

    def reopen(self, dead: DeadOwner) -> None:
        self._scope, self._owners = dead.scope, dead.head.owners
        _refuse_a_survivor(self._has(marks.mark_of(os.getpid())) or os.getpid() in self._scope.pids())

    def _has(self, mark: int) -> bool:
        return any(marks.is_in_job(mark, owner) for owner in self._owners)

    async def undo(self, context: Context) -> None:
        self._scope.thaw()
        await self._scope.empty()  # survivors are named when it is destroyed
        for spare in context.outside.spare_cgroups_of(self._owners):
            context.left_behind(await spare.destroy())
        context.left_behind(marks.describe(await end(lambda: marks.find_anywhere(self._has))))


class JobCgroup(Entry):
    KIND, ORDER = "cgroup", Order.CGROUP

    def __init__(self, scope: Scope, head: Head | None) -> None:
        """`head` is None if it is from an earlier boot."""
        self._scope, self._head = scope, head

    async def undo(self, context: Context) -> None:
        context.left_behind(await self._scope.destroy())
        if (head := self._head) and head.cgroup and not head.inodes:
            with suppress(CgroupError):  # killed as it made it; a live job's would have children
                cgroup.reopen(head.cgroup).remove(recursive=False)
        if head and head.base:
            leave_base(head.base, vacated=head.vacated)


@dataclass
class File(Entry):
    """A file of ours. We may outlive our job, and a requeued one makes files of the same names."""

    KIND, ORDER = "file", Order.FILES
    path: str
    modified_ns: int = 0
    touchable: bool = False  # by its user, so that another time does not prove it to be another file
    inode: int = 0

    @classmethod
    def just_made(cls, path: str, *, touchable: bool = False) -> "File":
        file = cls(path, touchable=touchable)
        file.ids = (zlib.crc32(os.fsencode(path)),)
        with suppress(OSError, ValueError):  # it is then never taken to be there
            found = os.lstat(path)
            file.modified_ns, file.inode = found.st_mtime_ns, found.st_ino
        return file

    def is_there(self, *, whatever_its_time: bool = False) -> bool:
        with suppress(OSError, ValueError):
            found = os.lstat(self.path)
            same_time = whatever_its_time or found.st_mtime_ns == self.modified_ns
            return same_time and self.inode in (0, found.st_ino)
        return False

    def remove(self, *, whatever_its_time: bool = False) -> None:
        if self.is_there(whatever_its_time=whatever_its_time):
            with suppress(OSError):  # craned, or the probe for dead sockets, was quicker
                os.unlink(self.path)

    async def undo(self, context: Context) -> None:
        self.remove()
        if self.touchable and self.is_there(whatever_its_time=True) and (state := context.ledger.state):
            with suppress(Problem):  # then it may be a later run's
                ledgers = (one for one in others(state, context.job_id) if one.owner != context.ledger.owner)
                paths = [file.path for one in ledgers if one.is_live() for file in one.entries([File])]
                self.remove(whatever_its_time=self.path not in paths)


@dataclass
class Scratch(Entry):
    """A file or directory that is the user's, and that goes with the step."""

    KIND, ORDER = "scratch", Order.SCRATCH
    path: str
    user: User
    durable: bool = False

    def __post_init__(self) -> None:
        self.ids = (zlib.crc32(os.fsencode(self.path)),)

    async def undo(self, context: Context) -> None:
        """It is removed by the user, who may have put anything in it."""
        launch = Launch(["/bin/sh", "-c", REMOVAL, self.path], {"PATH": os.defpath}, self.user)
        try:
            await output_of(context.reaper, launch, REMOVAL_SECONDS)
        except NoAnswer as error:
            context.observer.notice(f"cannot remove {self.path}: {error}")
