"""The cgroup beneath which the runtime makes a pod's or a container's own.

With the cgroupfs driver it is inside the job's. The systemd driver takes only slices, so there it is a slice
with the same limits.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import PurePath
from typing import NamedTuple

import cgroup
from cgroup import Cgroup, Limits, files

from ..procs import systemd
from ..procs.launch import Launch
from ..procs.reaper import Reaper
from ..procs.scopes import CgroupScope
from ..rules.errors import Problem
from .children import in_words, run

ROOT = "/sys/fs/cgroup"  # compiled into craned and runc


class Parent(NamedTuple):
    path: str  # within each hierarchy
    # On v1 runc makes the path in every hierarchy, craned's or not, and removes only its last part.
    new_ancestors: tuple[str, ...] = ()
    # If craned removes the job's cgroup while runc is at work, runc makes that again too.
    job_inodes: dict[str, int] = {}  # noqa: RUF012 (never changed)

    @property
    def slice(self) -> str:
        name = os.path.basename(self.path)
        return name if name.endswith(".slice") else ""

    @property
    def group(self) -> Cgroup:
        if cgroup.version() == 2:
            return cgroup.reopen({"": ROOT + self.path})
        names = [entry.name for entry in os.scandir(ROOT) if entry.is_dir()]
        return cgroup.reopen({name: f"{ROOT}/{name}{self.path}" for name in names})

    def child_slice(self, name: str) -> "Parent":
        return Parent(f"{self.path}/{self.slice.removesuffix('.slice')}-{name}.slice")


def beneath(group: Cgroup, name: str) -> Parent:
    """Returns a new child of one of a job's cgroups."""
    inside = os.path.relpath(group.directory, ROOT)
    path = f"/{inside if cgroup.version() == 2 else inside.partition('/')[2]}/{name}"
    absent, above = [], Parent(path).group
    for _ in range(path.count("/") - 2):  # `crane` stays, as craned's own does
        above = above.parent
        absent += [directory for directory in above.directories if not os.path.isdir(directory)]
    return Parent(path, tuple(absent), _inodes(above.directories))


def _inodes(directories: Iterable[str]) -> dict[str, int]:
    found = {}
    for directory in directories:
        with suppress(FileNotFoundError):
            found[directory] = os.stat(directory).st_ino
    return found


def _made_again(parent: Parent) -> list[str]:
    """Returns the ancestors, deepest first, of what the runtime has made since craned let the job go."""
    if _inodes(parent.job_inodes) == parent.job_inodes:
        return []
    levels, found = parent.path.count("/") - 2, _inodes(parent.group.directories)
    return [str(above) for directory in found for above in PurePath(directory).parents[:levels]]


async def start_slice(reaper: Reaper, name: str, limits: Limits, pids: int = 0) -> None:
    """Start a transient slice, of which nothing remains once it is stopped."""
    values = {"TasksMax": pids} if pids else {}
    if limits.memory:
        values["MemoryMax"] = limits.memory
        if limits.memory_and_swap:
            values["MemorySwapMax"] = max(0, limits.memory_and_swap - limits.memory)
    if limits.cpus:
        values["CPUQuotaPerSecUSec"] = int(limits.cpus * 1e6)
    properties = {key: f"t {value}" for key, value in values.items()}
    await in_words(f"start {name}", systemd.start_transient_unit(reaper, name, properties))


async def remove(reaper: Reaper, parent: Parent) -> None:
    scope, made_again = CgroupScope(reaper, parent.group), _made_again(parent)
    if parent.slice and not scope.lost:
        await scope.empty()
        await run(reaper, f"stop {parent.slice}", ["systemctl", "--quiet", "stop", parent.slice], Launch())
    if left := await scope.destroy():
        raise Problem(f"cannot remove {left}")
    for directory in (*made_again, *parent.new_ancestors):
        with suppress(OSError):  # never made, or another step's container is beneath it
            os.rmdir(directory)


def cpus_of(group: Cgroup) -> str:
    """Returns the list of CPUs of a cpuset."""
    name = "cpuset.cpus.effective" if cgroup.version() == 2 else "cpuset.cpus"
    return files.read(f"{group.directory}/{name}").strip()


class OomWatch:
    """Whether the kernel has killed a process of a container for want of memory.

    v1 counts a kill only in the container's own cgroup, which the runtime removes moments after the exit. If
    it is too late to read that, the kernel's notice that the limit was hit has to do.
    """

    def __init__(self, group: Cgroup) -> None:
        self._group, self._notices = group, -1
        self._inode = group.inode()
        if memory := group.paths.get("memory"):
            self._notices = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            with open(f"{memory}/memory.oom_control") as control:
                files.write(f"{memory}/cgroup.event_control", f"{self._notices} {control.fileno()}")

    def killed(self) -> bool:
        """Call it as soon as the container has exited."""
        if self._group.oom_kills():
            return True
        if self._notices < 0 or len(files.subtree(self._group.directory)) > 1 or self._is_gone():
            return False
        try:
            return os.eventfd_read(self._notices) > 0
        except BlockingIOError:
            return False

    def _is_gone(self) -> bool:
        """The kernel gives the same notice when the cgroup is removed."""
        return self._group.inode() != self._inode

    def close(self) -> None:
        if self._notices >= 0:
            os.close(self._notices)
