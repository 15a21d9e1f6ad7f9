"""craned's share of the cgroup work, and reading back what a supervisor did.

A name is a path below `crane/`, such as `job_42/step_1/system`.
"""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

from .waiting import SLOWDOWN, until

MOUNT = Path("/sys/fs/cgroup")
V2 = (MOUNT / "cgroup.controllers").exists()
V1_CONTROLLERS = ("cpu", "memory", "freezer", "devices", "blkio")
MEMORY_FLOOR = 50 << 20
PERIOD = 65536
_counted_by_site = set()  # Jobs to which `limit_pids` has given a pids cgroup.


def directory(name, controller="memory"):
    return MOUNT / ("" if V2 else controller) / "crane" / name


def directories(name):
    if V2:
        return [directory(name)]
    counted = ["pids"] if name.partition("/")[0] in _counted_by_site else []
    return [directory(name, controller) for controller in (*V1_CONTROLLERS, *counted)]


def is_craneds(path):
    return "pids" not in path.parts or not _counted_by_site.isdisjoint(path.parts)


def of_process(pid, controller="memory"):
    return parse_membership(Path(f"/proc/{pid}/cgroup").read_text(), controller)


def parse_membership(text, controller="memory"):
    """Picks one hierarchy's path out of the text of /proc/PID/cgroup."""
    for line in text.splitlines():
        _, controllers, path = line.split(":", 2)
        if ("" if V2 else controller) in controllers.split(","):
            return path
    raise LookupError(f"no {controller} in {text!r}")


def create(name, resources, *, floor=0):
    for path in directories(name):
        path.mkdir(parents=True, exist_ok=True)
    if V2:
        for ancestor in reversed(Path(name).parents):
            (directory(ancestor) / "cgroup.subtree_control").write_text("+cpu +memory +io +cpuset")
    _limit(name, resources, floor)


def _limit(name, resources, floor):
    cpu, memory = directory(name, "cpu"), directory(name)
    if V2 and resources.cpu_ids:
        _set_cores(cpu / "cpuset.cpus", ",".join(map(str, resources.cpu_ids)))
    if quota := round(PERIOD * resources.cpu_count):
        if V2:
            (cpu / "cpu.max").write_text(f"{quota} {PERIOD}")
        else:
            (cpu / "cpu.cfs_period_us").write_text(str(PERIOD))
            (cpu / "cpu.cfs_quota_us").write_text(str(quota))
    if limit := max(resources.memory_bytes, floor):
        (memory / ("memory.max" if V2 else "memory.limit_in_bytes")).write_text(str(limit))
    if swap := max(resources.memory_sw_bytes, floor):
        v1_files = ("memory.soft_limit_in_bytes", "memory.memsw.limit_in_bytes")
        for file in ("memory.high", "memory.swap.max") if V2 else v1_files:
            with suppress(OSError):
                (memory / file).write_text(str(swap))


def limit_pids(name, count):
    """craned never does this, but a site may."""
    _counted_by_site.add(name)
    directory(name, "pids").mkdir(parents=True, exist_ok=True)
    if V2:
        for ancestor in reversed(Path(name).parents):
            (directory(ancestor) / "cgroup.subtree_control").write_text("+pids")
    (directory(name, "pids") / "pids.max").write_text(str(count))


def create_v1_cpuset(name, cpu_ids):
    """v1 has one cpuset per whole-core job, and one that the others share."""
    for path, cpus in ((directory("", "cpuset"), ()), (directory(name, "cpuset"), cpu_ids)):
        path.mkdir(exist_ok=True)
        (path / "cpuset.mems").write_text((path.parent / "cpuset.mems").read_text())
        _set_cores(
            path / "cpuset.cpus", ",".join(map(str, cpus)) or (path.parent / "cpuset.cpus").read_text()
        )


def _set_cores(file, value):
    """On a node that is declared with cores that it lacks, these writes fail and craned goes on."""
    with suppress(OSError):
        file.write_text(value)


def move(pid, name, cpuset):
    """On v1 craned writes to `tasks`, and so moves the main thread only."""
    for path in directories(name):
        (path / ("cgroup.procs" if V2 else "tasks")).write_text(str(pid))
    if not V2:
        _set_cores(directory(cpuset, "cpuset") / "cgroup.procs", str(pid))


def subtree(name, top="crane"):
    """Every directory at or below `name` in any hierarchy, craned's or not, deepest first."""
    mounts = [MOUNT] if V2 else [path for path in MOUNT.iterdir() if not path.is_symlink()]
    return [path for mount in mounts for path in _deepest_first(mount / top / name)]


def _deepest_first(top):
    return [Path(path) for path, _, _ in os.walk(top, topdown=False)]


def _members(path):
    try:
        return set(map(int, (path / "cgroup.procs").read_text().split()))
    except OSError:
        return set()


def processes(name):
    return {pid for path in subtree(name) for pid in _members(path)}


def transient():
    """The cgroups that csupervisor makes outside `crane` for one worker or one epilog."""
    return [path for path in subtree("", "csupervisor") if path.name.startswith(("worker_", "epilog_"))]


def remove(name):
    """Removes a cgroup as craned does, and returns the processes that outlived its signals.

    craned signals only the groups whose leaders are in that one directory. It then moves every survivor to
    the parent. v2 refuses that, so there the survivors stay, and their directories too.
    """
    for _ in range(5):
        if not (pids := _members(directory(name, "cpu"))):
            break
        for pid in pids:
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
        time.sleep(0.1 * SLOWDOWN)
    survivors = processes(name)
    for top in directories(name) + ([] if V2 else [directory(name, "cpuset")]):
        for path in _deepest_first(top):
            for pid in _members(path):
                with suppress(OSError):
                    (top.parent / "cgroup.procs").write_text(str(pid))
            with suppress(OSError):
                path.rmdir()
    return survivors


def destroy(name):
    """Kills everything at or below `name` and removes it, whatever state it is in."""

    def gone():
        for pid in processes(name):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        freeze(name, False)
        for path in subtree(name):
            with suppress(OSError):
                path.rmdir()
        return not subtree(name)

    until(gone, f"the removal of cgroup {name}")
    _counted_by_site.clear()


def freeze(name, frozen):
    file, value = (
        ("cgroup.freeze", str(int(frozen))) if V2 else ("freezer.state", "FROZEN" if frozen else "THAWED")
    )
    for path, _, _ in os.walk(directory(name, "freezer")):
        with suppress(OSError):
            Path(path, file).write_text(value)


def frozen(name):
    """Whether the cgroup was told to freeze, and has not been thawed."""
    file = directory(name, "freezer") / ("cgroup.freeze" if V2 else "freezer.self_freezing")
    return file.read_text() == "1\n"
