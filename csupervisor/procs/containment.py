"""Holding a set of processes so that all of them can be signalled, and seen to be gone."""

import asyncio
import errno
import math
import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from cgroup import Cgroup, CgroupError, Limits, Usage

from . import marks
from .launch import Launch
from .reaper import Reaper, send

KILL_WAIT_SECONDS = 10


class Attempts:
    """Yields at once, and then ever less often until the time is up. v1 has no event for an empty cgroup.

    Not a generator: leaving one of those early costs a task.
    """

    def __init__(self, seconds: float) -> None:
        self._end, self._pause = time.monotonic() + seconds, 0.0

    def __aiter__(self) -> "Attempts":
        return self

    async def __anext__(self) -> None:
        if self._pause:
            if time.monotonic() >= self._end:
                raise StopAsyncIteration
            await asyncio.sleep(self._pause)
        self._pause = min(self._pause * 2, 0.1) or 0.001


_unkillable: set[int] = set()  # waited for once; the step and the job around them do not wait again


async def kill_all(pids: Callable[[], set[int]], kill: Callable[[], None] | None = None) -> set[int]:
    """SIGKILL until there are no more, for a bounded time. Returns those that SIGKILL does not end."""
    killed_at: dict[int, float] = {}
    async for _ in Attempts(KILL_WAIT_SECONDS):
        if not (left := pids()):
            return left
        killed_at = {pid: killed_at.get(pid, time.monotonic()) for pid in left}
        if kill:
            kill()
        else:
            send(left, signal.SIGKILL)
        if left <= _unkillable:
            return left
    # One that has only just appeared says nothing about the node, and any user can make those.
    survivors = {
        pid for pid in pids() if killed_at.get(pid, math.inf) < time.monotonic() - KILL_WAIT_SECONDS / 2
    }
    _unkillable.update(survivors)
    return survivors


class _Strays:
    """Orphans that have lost their mark could be any running step's, so the last of those takes them."""

    def __init__(self) -> None:
        self.claimants: set[Container] = set()
        self.older: set[int] = set()


class Container:
    """The processes of a job, step or task. This base tracks them by mark, for want of a cgroup."""

    group: Cgroup | None = None

    def __init__(self, reaper: Reaper, parent: "Container | None" = None) -> None:
        self._reaper, self._parent = reaper, parent
        self._marks: set[int] = set()
        self._strays: _Strays = parent._strays if parent else _Strays()

    def child(self, name: str) -> "Container":
        return Container(self._reaper, self)

    def create(self, limits: Limits = Limits(), *, leaf: bool = False, shared: bool = False) -> None:
        """Make it afresh, unless it is `shared` and so may exist. Only a leaf takes processes."""
        if any(limits):
            raise CgroupError("a CPU or memory limit cannot be enforced without cgroups")

    def place(self, launch: Launch) -> Launch:
        """The launch, changed so that it starts in here."""
        mark = launch.mark or marks.new_mark(in_job=True)
        container: Container | None = self
        while container:
            container._marks.add(mark)
            container = container._parent
        return launch._replace(mark=mark)

    def pids(self, roots: set[int] | None = None) -> set[int]:
        """All that is in it. `roots` are our running children in it, which may not have entered yet."""
        orphans = self._reaper.orphans() if self._marks else set()
        if not roots and not orphans:
            return set()
        last = self._strays.claimants == {self}
        strays = filter(marks.is_unmarked, orphans - self._strays.older) if last else ()
        return marks.find(self._marks.__contains__, [*(roots or ()), *strays])

    def claim_strays(self) -> None:
        """From now on, an orphan that comes to us without a mark counts as being in here."""
        if not self._strays.claimants:
            self._strays.older = self._reaper.orphans()
        self._strays.claimants.add(self)

    def kill(self) -> None:
        pids = self.pids()
        for pid in pids:  # a chain of forks outruns a scan, but not a signal to its group
            with suppress(OSError):
                if os.getsid(pid) != os.getsid(0):
                    os.killpg(os.getpgid(pid), signal.SIGKILL)
        send(pids, signal.SIGKILL)

    def oom_kills(self) -> int:
        return 0

    def usage(self) -> Usage:
        return Usage()

    async def destroy(self) -> str:
        """Kill what is in it and remove it. Returns what could not be got rid of, in words."""
        left = await kill_all(self.pids, self.kill)
        self._strays.claimants.discard(self)
        return marks.describe(left) if left else ""


class CgroupContainer(Container):
    group: Cgroup

    def __init__(self, group: Cgroup, cpuset: Cgroup | None = None) -> None:
        """`cpuset` is for craned's v1 layout, where a job's processes share one that is not ours to divide."""
        self.group, self._cpuset = group, cpuset
        self._cpu_ids: Sequence[int] = ()

    def child(self, name: str) -> "CgroupContainer":
        child = CgroupContainer(self.group.child(name), self._cpuset)
        child._cpu_ids = self._cpu_ids
        return child

    def create(self, limits: Limits = Limits(), *, leaf: bool = False, shared: bool = False) -> None:
        self.group.create(exist_ok=shared)
        if "" not in self.group.paths and "cpuset" not in self.group.paths:
            self._cpu_ids = limits.cpu_ids or self._cpu_ids
            limits = limits._replace(cpu_ids=())
        if not leaf:
            self.group.delegate()
        self.group.limit(limits)

    def place(self, launch: Launch) -> Launch:
        join = self.group.join_files() + (self._cpuset.join_files() if self._cpuset else [])
        return launch._replace(join=join, cpu_ids=self._cpu_ids)

    def adopt(self, pid: int) -> None:
        self.group.adopt(pid)
        if self._cpuset:
            self._cpuset.adopt(pid)

    def pids(self, roots: set[int] | None = None) -> set[int]:
        return self.group.pids() | (roots or set())

    def claim_strays(self) -> None:
        """Nothing strays from a cgroup."""

    def kill(self) -> None:
        self.group.kill()

    def oom_kills(self) -> int:
        return self.group.oom_kills()

    def usage(self) -> Usage:
        return self.group.usage()

    def _removed(self) -> bool:
        try:
            self.group.remove()
        except CgroupError as error:
            if error.errno != errno.EBUSY:
                raise
            return False
        return True

    async def destroy(self) -> str:
        try:
            if os.getpid() in (found := self.pids()):
                raise CgroupError(f"cannot empty {self.group.directory}: this process is in it")
            async for _ in Attempts(KILL_WAIT_SECONDS):
                if found and (survivors := await kill_all(self.pids, self.kill)):
                    return marks.describe(survivors)
                if self._removed():
                    return ""
                found = self.pids()
            return f"{self.group.directory}, which stays busy"
        except CgroupError as error:
            return str(error)
