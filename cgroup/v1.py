"""cgroup v1: one directory in each hierarchy. cgroupspy writes the limits."""

import os
from collections.abc import Collection, Sequence
from types import SimpleNamespace
from typing import Any

from cgroupspy import controllers

from . import files
from .base import CPU_PERIOD_US, Cgroup, Limits, Usage
from .bpf import Device


class CgroupV1(Cgroup):
    def create(self, *, exist_ok: bool = False) -> None:
        super().create(exist_ok=exist_ok)
        if path := self.paths.get("cpuset"):
            # A new cpuset is empty, and takes no process until it has both.
            for name in ("cpuset.mems", "cpuset.cpus"):
                if not files.read(f"{path}/{name}").strip():
                    files.write(f"{path}/{name}", files.read(f"{os.path.dirname(path)}/{name}"))

    def deny(self, devices: Sequence[Device]) -> None:
        for kind, major, minor, _ in devices:
            files.write(f"{self.paths['devices']}/devices.deny", f"{'abc'[kind]} {major}:{minor} rwm")

    def join_files(self) -> list[str]:
        # Moving the calling thread through `tasks` skips a global lock that can stall `cgroup.procs`.
        return [f"{directory}/tasks" for directory in self.directories]

    def delegate(self, only: Collection[str] = ()) -> None:
        path = self.paths.get("memory")
        # Before Linux 5.11 a memory limit does not cover children unless asked to.
        if path and files.number(f"{path}/memory.use_hierarchy") == 0:
            files.write(f"{path}/memory.use_hierarchy", 1)

    def limit(self, limits: Limits) -> None:
        if limits.cpu_ids:
            self._set("cpuset", "CpuSetController", cpus=set(limits.cpu_ids))
        if limits.cpus:
            self._set("cpu", "CpuController", cfs_period_us=CPU_PERIOD_US, cfs_quota_us=limits.cpu_quota_us)
        if limits.memory:
            swap_file = f"{self.paths.get('memory')}/memory.memsw.limit_in_bytes"
            if limits.memory_and_swap and "memory" in self.paths:
                files.write_if_present(swap_file, -1)  # it may never be below the other limit
            self._set("memory", "MemoryController", limit_in_bytes=limits.memory)
            if limits.memory_and_swap:
                files.write_if_present(swap_file, max(limits.memory, limits.memory_and_swap))

    def _set(self, controller: str, kind: str, **values: Any) -> None:
        path = self.paths.get(controller)
        if path is None:
            raise files.CgroupError(f"the {controller} controller is not available for {self.directory}")
        # Its Tree() walks the whole hierarchy; a controller needs only this one path.
        target = getattr(controllers, kind)(SimpleNamespace(full_path=os.fsencode(path)))
        for name, value in values.items():
            try:
                setattr(target, name, value)
            except OSError as error:
                raise files.failure(f"write '{value}' to {path}/{controller}.{name}", error) from error

    def usage(self) -> Usage:
        cpu, memory = self.paths.get("cpuacct"), self.paths.get("memory")
        nanoseconds = files.number(f"{cpu}/cpuacct.usage") if cpu else None
        peak = files.number(f"{memory}/memory.max_usage_in_bytes") if memory else None
        return Usage(None if nanoseconds is None else nanoseconds / 1e9, peak)

    def memory_in_use(self) -> int | None:
        path = self.paths.get("memory")
        return files.total(f"{path}/memory.stat", "total_rss", "total_shmem") if path else None

    def memory_limit(self) -> int | None:
        limit = (path := self.paths.get("memory")) and files.number(f"{path}/memory.limit_in_bytes")
        return limit if limit and limit < 1 << 62 else None

    def limit_processes(self, most: int, *, beneath: Cgroup) -> None:
        if "pids" not in self.paths:
            raise files.CgroupError(f"the pids controller is not available for {self.directory}")
        files.write(f"{self.paths['pids']}/pids.max", most)

    def oom_kills(self) -> int:
        # v1 counts a kill only in the victim's own cgroup.
        paths = files.subtree(self.paths["memory"]) if "memory" in self.paths else []
        return sum(files.counter(f"{path}/memory.oom_control", "oom_kill") or 0 for path in paths)

    def throttled_seconds(self) -> float:
        path = self.paths.get("cpu")
        return ((path and files.counter(f"{path}/cpu.stat", "throttled_time")) or 0) / 1e9

    def has_cpuset(self) -> bool:
        return "cpuset" in self.paths

    def _freeze(self) -> None:
        if top := self.paths.get("freezer"):
            files.write_if_present(f"{top}/freezer.state", "FROZEN")

    def thaw(self) -> None:
        for path in files.subtree(self.paths["freezer"]) if "freezer" in self.paths else []:
            files.write_if_present(f"{path}/freezer.state", "THAWED")

    def is_frozen(self) -> bool:
        return "freezer" in self.paths and files.read(f"{self.paths['freezer']}/freezer.state")[:2] == "FR"
