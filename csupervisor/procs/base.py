"""What a local job adds to the cgroup that it works beneath, and taking that away again.

Jobs go in `crane`. v2 gives controllers only to the children of a cgroup with no processes, so a supervisor
that is alone in its cgroup vacates it, for the child `supervisor`.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import cgroup
from cgroup import Cgroup, CgroupError
from cgroup.v2 import CgroupV2

JOBS, ASIDE = "crane", "supervisor"


def vacate(base: Cgroup) -> bool:
    if base.pids() != {os.getpid()}:
        return False
    try:
        base.child(ASIDE).create(exist_ok=True)
        base.child(ASIDE).adopt(os.getpid())
        base.delegate()
    except CgroupError:
        leave_base(base, vacated=True)
        return False
    return True


@contextmanager
def spare_parent(stored: dict[str, str] | None, home: Cgroup | None) -> Iterator[Cgroup | None]:
    """Lend a recovery the parent of its spare cgroups. After a reboot it is made again, if need be beneath us."""
    parent = cgroup.reopen(stored) if stored else home and home.parent
    if not (parent and parent.parent.inode()):
        own = cgroup.current(["memory", *{"devices"}.intersection(stored or ())])
        parent = own and own.child(JOBS)
    if not parent or parent.inode():
        yield parent
        return
    base, vacated = parent.parent, False
    with suppress(CgroupError):  # epilogs then run with no limit
        vacated = isinstance(base, CgroupV2) and not base.delegated() and vacate(base)
        parent.create(exist_ok=True)
        parent.delegate(["memory"])
    try:
        yield parent
    finally:
        if parent.directory.endswith(f"/{JOBS}"):
            leave_base(base, vacated=vacated)


def leave_base(base: Cgroup, *, vacated: bool) -> None:
    """`crane` goes with the last job in it."""
    for directory in base.child(JOBS).directories:
        with suppress(OSError):
            os.rmdir(directory)
    if vacated and isinstance(base, CgroupV2) and not base.child(JOBS).inodes():
        with suppress(CgroupError):
            base.undelegate()
            for pid in base.child(ASIDE).pids():  # we, and the daemons of hooks outside the job
                base.adopt(pid)
            base.child(ASIDE).remove()
