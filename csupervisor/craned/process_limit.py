"""The site's bound on a job's processes. craned leaves the pids controller alone, so on v1 the cgroup is ours."""

import os
from dataclasses import dataclass

import cgroup
from cgroup import Cgroup, CgroupError

from ..engine.context import Context
from ..engine.owed import Entry, Order


@dataclass
class PidsCgroup(Entry):
    """It has the job's own path, and so has the job's containers beneath it."""

    KIND, ORDER = "pids", Order.CGROUP
    path: str
    inode: int

    async def undo(self, context: Context) -> None:
        if (group := cgroup.reopen({"pids": self.path})).inode() == self.inode:
            group.remove()


def limit_processes(context: Context, job: Cgroup, most: int) -> PidsCgroup | None:
    """Returns a cgroup that the job's processes must also join, if its own will not do."""
    if not (top := cgroup.locate("", ["pids"])):
        raise CgroupError("the pids controller is not mounted")
    if cgroup.version() == 2 or "pids" in job.paths:
        job.limit_processes(most, beneath=top)
        return None
    for name in ("crane", os.path.basename(job.directory)):
        (top := top.child(name)).create(exist_ok=True)
    made = PidsCgroup(top.directory, top.inode() or 0)
    with context.ledger.if_possible():
        context.ledger.put(made)
    top.limit_processes(most, beneath=top)
    return made
