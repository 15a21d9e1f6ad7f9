"""cgroup v2: one directory in the unified hierarchy."""

import os
from collections.abc import Collection, Sequence

from . import bpf, files
from .base import CPU_PERIOD_US, Cgroup, Limits, Usage

CONTROLLERS = ("cpu", "cpuset", "memory")


class CgroupV2(Cgroup):
    def _file(self, name: str) -> str:
        return f"{self.directory}/{name}"

    def available(self) -> set[str]:
        """Returns those of our controllers that its parent has given it."""
        return set(CONTROLLERS).intersection(files.read(self._file("cgroup.controllers")).split())

    def delegated(self) -> set[str]:
        """Returns those of our controllers that its children get."""
        return set(CONTROLLERS).intersection(files.read(self._file("cgroup.subtree_control")).split())

    def delegate(self, only: Collection[str] = ()) -> None:
        self._control("+", self.available().intersection(only or CONTROLLERS) - self.delegated())

    def undelegate(self) -> None:
        self._control("-", set(files.read(self._file("cgroup.subtree_control")).split()))

    def _control(self, sign: str, names: set[str]) -> None:
        if names:
            files.write(self._file("cgroup.subtree_control"), " ".join(sign + name for name in sorted(names)))

    def deny(self, devices: Sequence[bpf.Device]) -> None:
        bpf.deny(self.directory, devices)

    def join_files(self) -> list[str]:
        return [self._file("cgroup.procs")]

    def limit(self, limits: Limits) -> None:
        if limits.cpu_ids:
            self._set("cpuset.cpus", ",".join(map(str, limits.cpu_ids)))
        if limits.cpus:
            self._set("cpu.max", f"{limits.cpu_quota_us} {CPU_PERIOD_US}")
        if limits.memory:
            self._set("memory.max", limits.memory)
            if limits.memory_and_swap:
                swap = max(0, limits.memory_and_swap - limits.memory)
                files.write_if_present(self._file("memory.swap.max"), swap)

    def _set(self, name: str, value: object) -> None:
        if not files.write_if_present(self._file(name), value):
            controller = name.partition(".")[0]
            raise files.CgroupError(f"the {controller} controller is not available for {self.directory}")

    def usage(self) -> Usage:
        microseconds = files.counter(self._file("cpu.stat"), "usage_usec")
        peak = files.number(self._file("memory.peak"))
        return Usage(None if microseconds is None else microseconds / 1e6, peak)

    def memory_in_use(self) -> int | None:
        return files.total(self._file("memory.stat"), "anon", "shmem")

    def memory_limit(self) -> int | None:
        limit = files.read(self._file("memory.max")).strip()
        return int(limit) if limit.isdigit() else None

    def limit_processes(self, most: int, *, beneath: Cgroup) -> None:
        self._have_pids_handed_down(beneath)
        self._set("pids.max", most)

    def _have_pids_handed_down(self, beneath: Cgroup) -> None:
        if self.directory.startswith(f"{beneath.directory}/") and not os.path.exists(self._file("pids.max")):
            self.parent._have_pids_handed_down(beneath)
            self.parent._control(
                "+", {"pids"}.intersection(files.read(self.parent._file("cgroup.controllers")).split())
            )

    def oom_kills(self) -> int:
        return files.counter(self._file("memory.events"), "oom_kill") or 0

    def kill(self) -> None:
        if not files.write_if_present(self._file("cgroup.kill"), 1):  # Linux 5.14
            super().kill()

    def memory_stalls(self) -> int:
        return files.counter(self._file("memory.events"), "high") or 0

    def throttled_seconds(self) -> float:
        return (files.counter(self._file("cpu.stat"), "throttled_usec") or 0) / 1e6

    def has_cpuset(self) -> bool:
        return "cpuset" in self.available()

    def _freeze(self) -> None:
        files.write_if_present(self._file("cgroup.freeze"), 1)

    def thaw(self) -> None:
        for path in files.subtree(self.directory):
            files.write_if_present(f"{path}/cgroup.freeze", 0)

    def is_frozen(self) -> bool:
        # Not by cgroup.events, which says "frozen 0" for as long as a process in it is dying.
        directory = self.directory
        while (asked := files.number(f"{directory}/cgroup.freeze")) == 0:
            directory = os.path.dirname(directory)
        return bool(asked)
