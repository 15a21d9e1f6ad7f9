"""Our own cgroups, outside `crane/` and outside craned's unit.

    csupervisor/template
    csupervisor/worker_PID    one for each, so that no user's step can starve another's supervisor
    csupervisor/hooks         root's hooks outside a job, their daemons, and recovery
    csupervisor/epilog_*      see procs.outside

On v1 these are in the memory and pids hierarchies alone, and an epilog's is in that of devices too.
"""

import os
from contextlib import suppress
from functools import cache

import cgroup
from cgroup import Cgroup, CgroupError, Limits, files

from ..procs import linux
from ..procs.reaper import MOST_UNSTARTED, UNSTARTED_MEMORY

NAME = "csupervisor"
# Where systemd tracks a unit's processes, other than on v2: on a hybrid host, and on v1.
SYSTEMD_HIERARCHIES = ("/sys/fs/cgroup/unified", "/sys/fs/cgroup/systemd")
WORKER_MEMORY, TASK_MEMORY = 512 << 20, 64 << 10  # the first has room for crun's input on a tmpfs


def leave_craneds_unit(pid: int) -> None:
    """Move a process out, or stopping craned would wait for it and then kill it, with its job or its Epilog."""
    for hierarchy in SYSTEMD_HIERARCHIES:
        if os.path.exists(f"{hierarchy}/cgroup.procs"):
            with suppress(CgroupError):
                own = cgroup.reopen({"": f"{hierarchy}/{NAME}"})
                own.create(exist_ok=True)
                own.adopt(pid)


def top(*more_controllers: str) -> Cgroup | None:
    root = cgroup.locate("", ["memory", "pids", *more_controllers])
    return root and root.child(NAME)


def child(name: str) -> Cgroup | None:
    """Returns that cgroup, made if need be, or None if it cannot be."""
    with suppress(CgroupError):
        if parent := top():
            parent.create(exist_ok=True)
            parent.child(name).create(exist_ok=True)
            return parent.child(name)
    return None


def enter(name: str) -> Cgroup | None:
    with suppress(OSError):
        if group := child(name):
            for path in group.join_files():
                linux.write_file(path, b"0")
            return group
    return None


def enter_as_worker(tasks: int) -> list[str]:
    """Returns lines for the log."""
    notes = []
    try:
        if not (group := enter(f"worker_{os.getpid()}")):
            raise CgroupError(f"cannot enter a cgroup beneath /{NAME}")
        most = WORKER_MEMORY + tasks * TASK_MEMORY + min(tasks, MOST_UNSTARTED) * UNSTARTED_MEMORY
        group.parent.delegate(["memory"])
        group.limit(Limits(memory=most, memory_and_swap=most))
    except CgroupError as error:
        notes.append(f"this worker's memory has no bound: {error}")
    try:  # the last that the node's OOM killer takes, but not immune, or its own bound would hang it
        linux.write_file("/proc/self/oom_score_adj", b"-999")
    except OSError as error:
        notes.append(f"cannot lower oom_score_adj: {error.strerror}")
    return notes


def process_limit_of(front: int) -> dict[str, str]:
    """Returns the paths of a v1 cgroup in which our tasks have as many processes as craned's unit allows.

    In the unit itself, one job could use up those of craned and of every other job.
    """
    unit, ours = cgroup.current(["pids"], files.read(f"/proc/{front}/cgroup")), cgroup.current(["pids"])
    if not (unit and ours and (most := unit.most_processes()) and ours.parent.directory.endswith(f"/{NAME}")):
        return {}
    (group := ours.child("job")).create(exist_ok=True)
    files.write(f"{group.directory}/pids.max", most)
    return group.paths


def leave_as_worker() -> None:
    if group := enter("hooks"):
        own = group.parent.child(f"worker_{os.getpid()}")
        with suppress(CgroupError):
            for pid in own.pids():  # a child that has been killed, and has yet to exit
                group.adopt(pid)
        with suppress(CgroupError):
            own.remove()


def remove_dead_workers() -> None:
    """Each v1 hierarchy is looked at, since an earlier try may have got only as far as one."""
    roots = filter(None, (cgroup.locate("", [controller]) for controller in ("memory", "pids")))
    is_running = cache(linux.is_running)
    for parent in (root.child(NAME) for root in roots):
        for name in parent.names_of_children():
            kind, _, pid = name.partition("_")
            if kind == "worker" and pid.isdecimal() and not is_running(int(pid)):
                with suppress(CgroupError):  # a process is still in it
                    parent.child(name).remove()
