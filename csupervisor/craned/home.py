"""Our own cgroups, outside `crane/` and outside craned's unit.

    csupervisor/template
    csupervisor/worker_PID    one for each, so that no user's step can starve another's supervisor
    csupervisor/hooks         root's hooks outside a job, their daemons, and recovery
    csupervisor/epilog_*      see procs.outside

On v1 these are in the memory hierarchy alone.
"""

import os
from contextlib import suppress

import cgroup
from cgroup import Cgroup, CgroupError, Limits

from ..procs import linux

NAME = "csupervisor"
# Where systemd tracks a unit's processes, other than on v2: on a hybrid host, and on v1.
SYSTEMD_HIERARCHIES = ("/sys/fs/cgroup/unified", "/sys/fs/cgroup/systemd")
WORKER_MEMORY, TASK_MEMORY = 512 << 20, 64 << 10  # the first has room for crun's input on a tmpfs


def leave_craneds_unit(pid: int) -> None:
    """Or stopping craned would wait for that process, and then kill it, and its job or a running Epilog."""
    for hierarchy in SYSTEMD_HIERARCHIES:
        if os.path.exists(f"{hierarchy}/cgroup.procs"):
            with suppress(CgroupError):
                own = cgroup.reopen({"": f"{hierarchy}/{NAME}"})
                own.create(exist_ok=True)
                own.adopt(pid)


def top() -> Cgroup | None:
    root = cgroup.locate("", ["memory"])
    return root and root.child(NAME)


def child(name: str) -> Cgroup | None:
    """Made if need be. None if it cannot be."""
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
        group.parent.delegate(["memory"])
        group.limit(Limits(memory=(most := WORKER_MEMORY + tasks * TASK_MEMORY), memory_and_swap=most))
    except CgroupError as error:
        notes.append(f"this worker's memory has no bound: {error}")
    try:  # the last that the node's OOM killer takes, but not immune, or its own bound would hang it
        linux.write_file("/proc/self/oom_score_adj", b"-999")
    except OSError as error:
        notes.append(f"cannot lower oom_score_adj: {error.strerror}")
    return notes


def leave_as_worker() -> None:
    if group := enter("hooks"):
        own = group.parent.child(f"worker_{os.getpid()}")
        with suppress(CgroupError):
            for pid in own.pids():  # a child that has been killed, and has yet to exit
                group.adopt(pid)
        with suppress(CgroupError):
            own.remove()


def remove_dead_workers() -> None:
    parent = top()
    for name in os.listdir(parent.directory) if parent and parent.inode() else ():
        kind, _, pid = name.partition("_")
        if parent and kind == "worker" and pid.isdecimal() and not linux.process_identity(int(pid)):
            with suppress(CgroupError):
                parent.child(name).remove()
