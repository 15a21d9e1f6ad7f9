"""Where a local job's cgroup goes: `crane/job_J` beneath the caller's own, or beneath the one named."""

import os
import re
from contextlib import suppress

import cgroup
from cgroup import Cgroup, CgroupError
from cgroup.v2 import CgroupV2

from ..procs import helper, systemd
from ..procs.base import JOBS, leave_base, vacate
from ..procs.offload import NoAnswer
from ..procs.reaper import Reaper
from ..procs.waiting import Backoff
from ..rules.errors import Problem

CONTROLLERS = ("memory", "freezer", "cpu", "cpuacct")
SYSTEMD_SECONDS = 10


class Placement:
    def __init__(self, base: Cgroup, vacated: bool = False) -> None:
        self.base, self.vacated = base, vacated
        self._crane = base.child(JOBS)

    def job(self, job_id: int) -> Cgroup:
        return self._crane.child(f"job_{job_id}")

    def create(self, job: Cgroup) -> None:
        """`crane` is removed by the last job to leave it, which can happen as we arrive."""
        for tries_left in reversed(range(100)):
            try:
                self._crane.create(exist_ok=True)
                self._crane.delegate()
                job.create()
            except CgroupError as error:
                if not (error.absent and tries_left):
                    raise
            else:
                self._crane.delegate()  # it may be a newer `crane` than the one above
                return

    def release(self) -> None:
        leave_base(self.base, vacated=self.vacated)


async def find(reaper: Reaper, option: str, *, devices: bool, pids: bool) -> Placement | None:
    """Returns None if no cgroup can be made."""
    controllers = [*CONTROLLERS, *(["devices"] if devices else []), *(["pids"] if pids else [])]
    if option:
        base = _writable(cgroup.locate(option, controllers))
        if base is None:
            raise Problem(f"--cgroup-root: {option} is not a cgroup that you may write to")
        if isinstance(base, CgroupV2):
            with suppress(CgroupError):  # it holds processes; a limit that is asked for will say so
                base.delegate()
        return Placement(base)
    own = cgroup.current(controllers)
    # Inside a job, leaving for a scope would shed that job's limits.
    if isinstance(own, CgroupV2) and not (own.delegated() or re.search(r"/crane/.*job_\d+/", own.directory)):
        await helper.dismiss()
        if placement := _vacate(own):
            return placement
        if systemd.is_running() and (scope := await _scope_from_systemd(reaper)):
            own = scope
            if placement := _vacate(scope):
                return placement
    base = _writable(own)
    return Placement(base) if base else None


def _writable(group: Cgroup | None) -> Cgroup | None:
    paths = {key: path for key, path in group.paths.items() if os.access(path, os.W_OK)} if group else {}
    return cgroup.reopen(paths) if paths else None


def _vacate(own: Cgroup) -> Placement | None:
    return Placement(own, vacated=True) if _writable(own) and vacate(own) else None


async def _scope_from_systemd(reaper: Reaper) -> Cgroup | None:
    unit = f"csupervisor-{reaper.marks.owner:x}.scope"
    properties = {"PIDs": f"au 1 {os.getpid()}", "Delegate": "b true", "CollectMode": "s inactive-or-failed"}
    with suppress(NoAnswer):  # we then stay where we are
        await systemd.start_transient_unit(reaper, unit, properties)
        async for _ in Backoff(SYSTEMD_SECONDS):  # the call only queues the move
            if (own := cgroup.current()) and own.directory.endswith(unit):
                return own
    return None
