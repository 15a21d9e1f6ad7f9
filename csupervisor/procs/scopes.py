"""Holding the processes of a job, step or task so that all can be signalled, and seen to be gone."""

import asyncio
import errno
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import cache
from typing import Self

import cgroup
from cgroup import Cgroup, CgroupError, LimitHits, Limits, Usage

from . import marks
from .ending import KILL_WAIT_SECONDS, end, send
from .launch import Launch
from .reaper import Reaper
from .waiting import Backoff

SWEEP_SECONDS = 3  # from craned's SIGKILL to its removal of the cgroup


class Scope:
    """This base is a process tree, known by marks, for want of a cgroup."""

    group: Cgroup | None = None
    lost = False  # its cgroup has been removed
    frozen = False
    has_all_devices = False  # the job's device rules do not hold in it

    def __init__(self, reaper: Reaper) -> None:
        self._reaper = reaper
        self._chain: list[Scope] = [self]  # and its ancestors
        self._marks: set[int] = set()
        # Orphans with no mark could be any running step's, so the last of those takes them.
        self._adopters: set[Scope] = set()  # shared with its children
        self._older_strays: set[int] = set()

    def child(self, name: str) -> Self:
        child = copy(self)
        child._chain, child._marks = [child, *self._chain], set()
        return child

    def create(self, limits: Limits = Limits(), *, leaf: bool = False, shared: bool = False) -> None:
        """Make it afresh, unless it is `shared` and so may exist. Only a leaf takes processes."""
        if any(limits):
            raise CgroupError("a CPU or memory limit cannot be enforced without cgroups")

    def place(self, launch: Launch) -> Launch:
        """Returns the launch, changed so that it starts in here."""
        return self._note(launch._replace(mark=launch.mark or self._reaper.marks.new(in_job=True)))

    def _note(self, launch: Launch) -> Launch:
        for scope in self._chain if launch.mark else ():
            scope._marks.add(launch.mark)
        return launch

    def forget(self, mark: int) -> None:
        """The processes with this mark have been moved out."""
        for scope in self._chain:
            scope._marks.discard(mark)

    def pids(self, roots: set[int] | None = None) -> set[int]:
        """Returns all that is in it. `roots` are our running children in it, which may not have entered yet."""
        last = self._adopters == {self}
        orphans = self._reaper.orphans() if self._marks or last else set()
        if not roots and not orphans:
            return set()
        strays = filter(self._reaper.marks.is_unmarked, orphans - self._chain[-1]._older_strays)
        return marks.find(self._marks.__contains__, [*(roots or ()), *(strays if last else ())])

    def whole_tree(self) -> set[int]:
        """Returns all that has one of its marks, our running children included, and their descendants."""
        return marks.find(self._marks.__contains__)

    def adopt_strays(self) -> None:
        """From now on, an orphan that comes to us without a mark counts as being in here."""
        if not self._adopters:
            self._chain[-1]._older_strays = self._reaper.orphans()
        self._adopters.add(self)

    def kill(self) -> None:
        pids = self.pids()
        for pid in pids:  # a chain of forks outruns a scan, but not a signal to its group
            with suppress(OSError):
                if os.getsid(pid) != os.getsid(0):
                    os.killpg(os.getpgid(pid), signal.SIGKILL)
        send(pids, signal.SIGKILL)

    def thaw(self) -> None:
        """Thaw all that is in it and, if it is frozen itself, its whole job: nothing can end in a frozen one."""

    def limit_hits(self) -> LimitHits:
        """Returns how often, so far, the limits that hold here have been in the way."""
        own = _own_cgroup()
        return LimitHits(refused_forks=own.refused_forks() if own else 0)

    async def wait_for_processes(self) -> bool:
        """Wait while others use nearly all the processes that our own cgroup allows. Returns whether they did."""
        own, pauses, waited = _own_cgroup(), Backoff(shortest=0.05, longest=1), False
        while own and own.is_short_of_processes():
            waited = True
            await pauses.pause()
        return waited

    async def is_swept(self, *, killed: bool) -> bool:
        """Returns whether its cgroup is gone or, after a SIGKILL that was not ours, is about to go."""
        return False

    def usage(self) -> Usage:
        return Usage()

    async def empty(self) -> str:
        """Kill what is in it. Returns what could not be got rid of, in words."""
        return marks.describe(await end(self.pids, kill=self.kill))

    async def destroy(self) -> str:
        """Empty it and remove it."""
        try:
            return await self.empty()
        finally:
            self._adopters.discard(self)


@cache
def _own_cgroup() -> Cgroup | None:
    return cgroup.current(["pids"])


class CgroupScope(Scope):
    """If its cgroup is removed, it falls back on the process tree."""

    group: Cgroup

    def __init__(
        self, reaper: Reaper, group: Cgroup, beside: Cgroup | None = None, *, swept: bool = False
    ) -> None:
        """Processes also join `beside`, such as the one cpuset of a job on v1. craned may remove a `swept` one."""
        super().__init__(reaper)
        self.group, self._beside, self._swept = group, beside, swept
        self.spared: set[int] = set()  # in the cgroup, but not ours to end
        self.removals_wait: Callable[[], float] = float  # seconds more; children that are then made share it
        self._top, self._inode, self._cpu_ids = self, group.inode(), tuple[int, ...]()

    @property
    def _is_ours(self) -> bool:
        """We can outlive our job, and a requeued one makes cgroups of the same names."""
        return self._top.group.inode() in (self._top._inode, None)

    @property
    def lost(self) -> bool:  # type: ignore[override]
        return not (self.group.inode() and self._is_ours)

    @property
    def frozen(self) -> bool:  # type: ignore[override]
        return self._is_ours and self.group.is_frozen()

    def child(self, name: str) -> Self:
        child = super().child(name)
        child.group, child.spared = self.group.child(name), set()
        return child

    def create(self, limits: Limits = Limits(), *, leaf: bool = False, shared: bool = False) -> None:
        if not self._is_ours:
            raise CgroupError(f"{self._top.group.directory} now belongs to another job")
        self.group.create(exist_ok=shared)
        if limits.cpu_ids and not self.group.has_cpuset():
            self._cpu_ids, limits = limits.cpu_ids, limits._replace(cpu_ids=())
        if not leaf:
            self.group.delegate()
        self.group.limit(limits)

    def place(self, launch: Launch) -> Launch:
        join = self.group.join_files() + (self._beside.join_files() if self._beside else [])
        launch = launch._replace(join=join, cpu_ids=self._cpu_ids)
        # On v1 craned moves a job's survivors out of it, where recovery knows them only by a mark.
        return super().place(launch) if self._swept and cgroup.version() == 1 else self._note(launch)

    def also_join(self, paths: dict[str, str]) -> None:
        """Have its processes join these v1 cgroups too, in place of any others in the same hierarchies."""
        self._beside = cgroup.reopen((self._beside.paths if self._beside else {}) | paths)

    def adopt(self, pid: int) -> None:
        for group in filter(None, (self.group, self._beside)):
            group.adopt(pid)

    def pids(self, roots: set[int] | None = None) -> set[int]:
        return super().pids(roots) if self.lost else (self.group.pids() | (roots or set())) - self.spared

    def kill(self) -> None:
        if self.spared or self.lost:
            super().kill()
        else:
            self.group.kill()
        self.thaw()

    def thaw(self) -> None:
        if self._is_ours:
            (self._top if self.frozen else self).group.thaw()

    def limit_hits(self) -> LimitHits:
        groups = [scope.group for scope in self._chain if scope.group]
        counting_forks = self.group, self._beside, _own_cgroup()
        return LimitHits(
            oom_kills=self.group.oom_kills(),
            memory_stalls=sum(group.memory_stalls() for group in groups),
            throttled_seconds=sum(group.throttled_seconds() for group in groups),
            refused_forks=sum(group.refused_forks() for group in counting_forks if group),
        )

    async def is_swept(self, *, killed: bool) -> bool:
        async for _ in Backoff(SWEEP_SECONDS * (killed and self._swept)):
            if self.lost or (self._beside and not self._beside.inode()):
                return True
        return False

    def usage(self) -> Usage:
        return self.group.usage() if self._is_ours else Usage()

    def _removed(self) -> bool:
        try:
            if self._is_ours:
                self.group.remove()
        except CgroupError as error:
            if error.errno != errno.EBUSY:
                raise
            return False
        return True

    async def destroy(self) -> str:
        try:
            await self._reaper.turn()
            if os.getpid() in (found := self.pids()):
                raise CgroupError(f"cannot empty {self.group.directory}: this process is in it")
            async for _ in Backoff(KILL_WAIT_SECONDS):
                if found and (survivors := await self.empty()):
                    return survivors
                while (seconds := self.removals_wait()) > 0:
                    await asyncio.sleep(seconds)
                if self._removed():
                    return ""
                found = self.pids()
            return f"{self.group.directory}, which stays busy"
        except CgroupError as error:
            return str(error)
        finally:
            self._adopters.discard(self)
