"""The interface that both versions implement, and what they have in common."""

import errno
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from contextlib import suppress
from signal import SIGKILL
from typing import NamedTuple, Self

from . import files
from .bpf import Device

CPU_PERIOD_US = 65536
MIN_CPU_QUOTA_US = 1000  # the kernel refuses less


class Limits(NamedTuple):
    """Zero or empty leaves a resource unlimited."""

    cpus: float = 0.0
    cpu_ids: tuple[int, ...] = ()
    memory: int = 0
    memory_and_swap: int = 0

    @property
    def cpu_quota_us(self) -> int:
        return max(MIN_CPU_QUOTA_US, int(self.cpus * CPU_PERIOD_US))


class Usage(NamedTuple):
    """What a cgroup and its descendants have used; None where the kernel does not say."""

    cpu_seconds: float | None = None
    peak_memory: int | None = None


class LimitHits(NamedTuple):
    """The kernel's counts of limits getting in the way."""

    oom_kills: int = 0
    memory_stalls: int = 0
    throttled_seconds: float = 0.0
    refused_forks: int = 0

    def since(self, before: "LimitHits") -> "LimitHits":
        return LimitHits._make(max(0, now - then) for now, then in zip(self, before, strict=True))


class Cgroup(ABC):
    """One cgroup: a directory on v2, and one in each of several hierarchies on v1.

    An instance is only a name. No method waits, so after `kill` the caller watches `pids`.
    """

    def __init__(self, paths: dict[str, str]) -> None:
        self.paths = paths  # directory by controller; v2 has the one key ""
        self.directories = list(dict.fromkeys(paths.values()))

    @property
    def directory(self) -> str:
        """The one directory to show to people."""
        return self.paths.get("memory") or self.directories[0]

    @property
    def parent(self) -> Self:
        return type(self)({key: os.path.dirname(path) for key, path in self.paths.items()})

    def child(self, name: str) -> Self:
        return type(self)({key: f"{path}/{name}" for key, path in self.paths.items()})

    def names_of_children(self) -> list[str]:
        with suppress(FileNotFoundError), os.scandir(self.directory) as entries:
            return [entry.name for entry in entries if entry.is_dir()]
        return []

    def children(self) -> dict[str, Self]:
        return {name: self.child(name) for name in self.names_of_children()}

    def inode(self) -> int | None:
        """Returns the inode of `directory`, if that exists."""
        with suppress(FileNotFoundError):
            return os.stat(self.directory).st_ino
        return None

    def inodes(self) -> list[int]:
        """Returns what tells this cgroup from a later one of the same name, or nothing if it does not exist."""
        found = []
        for directory in self.directories:
            with suppress(FileNotFoundError):
                found.append(os.stat(directory).st_ino)
        return found

    def create(self, *, exist_ok: bool = False) -> None:
        """Make the cgroup in its existing parent: in every hierarchy, or in none."""
        made: list[str] = []
        for directory in self.directories:
            try:
                os.mkdir(directory, 0o755)
                made.append(directory)
            except OSError as error:
                if exist_ok and error.errno == errno.EEXIST:
                    continue
                for path in made:
                    with suppress(OSError):
                        os.rmdir(path)
                raise files.failure(f"create {directory}", error) from error

    def remove(self, *, recursive: bool = True) -> None:
        """Remove it, deepest first. Already gone counts as removed; in use is EBUSY."""
        for directory in self.directories:
            for path in files.subtree(directory) if recursive else [directory]:
                try:
                    os.rmdir(path)
                except OSError as error:
                    if error.errno not in (errno.ENOENT, errno.ENODEV):
                        raise files.failure(f"remove {path}", error) from error

    def pids(self) -> set[int]:
        """Returns the processes in it and below it."""
        paths = (path for directory in self.directories for path in files.subtree(directory))
        pids = {int(pid) for path in paths for pid in files.read(f"{path}/cgroup.procs").split()}
        return pids - {0}  # which stands for one in another pid namespace

    def adopt(self, pid: int) -> None:
        """Move a running process in, with all of its threads."""
        for directory in self.directories:
            files.write(f"{directory}/cgroup.procs", pid)

    def kill(self) -> None:
        """Send SIGKILL to everything in it, frozen first so that no fork slips past."""
        self._freeze()
        try:
            for pid in self.pids():
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, SIGKILL)
        finally:
            self.thaw()

    def _process_limits(self) -> list[tuple[str, int | None]]:
        """Returns its directory and its ancestors', where they count processes, each with its limit."""
        path, found = self.paths.get("pids") or self.paths.get(""), []
        while path and os.path.exists(f"{path}/cgroup.procs"):
            if limit := files.read(f"{path}/pids.max").strip():
                found.append((path, None if limit == "max" else int(limit)))
            path = os.path.dirname(path)
        return found

    def refused_forks(self) -> int:
        """Kernels count them where the fork was, or else where the limit is."""
        places = (path for index, (path, limit) in enumerate(self._process_limits()) if limit or not index)
        return sum(files.counter(f"{path}/pids.events", "max") or 0 for path in places)

    def most_processes(self) -> int | None:
        return min((limit for _, limit in self._process_limits() if limit), default=None)

    def is_short_of_processes(self) -> bool:
        """Returns whether nine tenths of a limit that holds here are in use."""
        limits = ((path, limit) for path, limit in self._process_limits() if limit)
        return any((files.number(f"{path}/pids.current") or 0) >= 0.9 * limit for path, limit in limits)

    def cores(self) -> set[int]:
        """Returns the cores that its cpuset names."""
        return files.cores(f"{self.paths.get('cpuset') or self.directory}/cpuset.cpus")

    def memory_stalls(self) -> int:
        """Returns how often it was slowed for being over `memory.high`, which only v2 has."""
        return 0

    @abstractmethod
    def throttled_seconds(self) -> float:
        """Returns for how long its own CPU quota has held it back."""

    @abstractmethod
    def _freeze(self) -> None: ...

    @abstractmethod
    def thaw(self) -> None:
        """Thaw it, and all below it that were frozen on their own."""

    @abstractmethod
    def is_frozen(self) -> bool:
        """Returns whether it is frozen, on its own or from above."""

    @abstractmethod
    def has_cpuset(self) -> bool: ...

    def has_devices(self) -> bool:
        """Returns whether `deny` can work."""
        return "" in self.paths or "devices" in self.paths

    @abstractmethod
    def deny(self, devices: Sequence[Device]) -> None:
        """Keep it, and the cgroups that are then made below it, from these."""

    @abstractmethod
    def join_files(self) -> list[str]:
        """A single-threaded process enters the cgroup by writing `0` to each of these."""

    @abstractmethod
    def delegate(self, only: Collection[str] = ()) -> None:
        """Let its children have limits and counters. On v2 it can then hold no process itself."""

    @abstractmethod
    def limit(self, limits: Limits) -> None:
        """Apply every limit, or raise. Only swap is passed over where the kernel lacks it."""

    @abstractmethod
    def usage(self) -> Usage: ...

    @abstractmethod
    def memory_in_use(self) -> int | None:
        """Returns its anonymous and shared memory now, which is all but page cache and the kernel's own."""

    @abstractmethod
    def memory_limit(self) -> int | None: ...

    @abstractmethod
    def limit_processes(self, most: int, *, beneath: "Cgroup") -> None:
        """Bound its processes and threads, or raise. On v2, all from `beneath` down must hand the controller on."""

    @abstractmethod
    def oom_kills(self) -> int:
        """Returns how many processes in it and below it the OOM killer has taken."""
