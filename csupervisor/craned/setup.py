"""What a worker works with: from its start, once it has found its cgroups, and once it knows its user."""

import asyncio
import os
import socket
from contextlib import suppress
from typing import NamedTuple

import cgroup
from cgroup import Cgroup, CgroupError
from cgroup.bpf import Device

from ..engine.context import Context
from ..engine.devices import of_others
from ..engine.owed import File
from ..engine.watch import Watch
from ..procs import users
from ..procs.offload import Cancel, NoAnswer
from ..procs.outside import Outside
from ..procs.reaper import Reaper
from ..procs.scopes import CgroupScope
from ..procs.syslog import Syslog
from ..rules.events import Observers
from ..rules.outcome import Code, Result, failure
from ..rules.spec import EXTERN, Inherited, User
from ..store.ledger import Head, Ledger, Whose
from ..store.records import Recorder
from ..store.state import State
from . import devices, home
from .admission import Answer
from .log import Log
from .wire.ctld import Cranectld
from .wire.frame import Frame

# On v1 a job's processes share one cpuset, which has no step or task level.
STEP_CONTROLLERS = ("memory", "freezer", "cpu", "cpuacct", "devices", "blkio", "pids")


class Worker(NamedTuple):
    reaper: Reaper
    log: Log
    state: State | None
    ctld: Cranectld
    inherited: Inherited
    tasks: asyncio.TaskGroup  # for work that may last as long as the process


class Cgroups(NamedTuple):
    """Those that craned has made."""

    job: CgroupScope | None = None
    step: CgroupScope | None = None
    denied: tuple[Device, ...] = ()
    refusal: Result | None = None  # why no task may run in them
    cpuset: Cgroup | None = None  # one that we have made for the step on v1

    def remove_own(self) -> None:
        with suppress(CgroupError):  # it then goes with the job's
            if self.cpuset and self.step and not self.step.lost:
                self.cpuset.remove()


def find_cgroups(worker: Worker, frame: Frame, front: int) -> tuple[Frame, Cgroups]:
    """Returns the frame as the cgroups change it, and them."""
    try:
        if not (group := cgroup.locate(frame.step_cgroup, STEP_CONTROLLERS)):
            raise CgroupError(f"craned's cgroup {frame.step_cgroup} does not exist")
        denied = devices.confine(group)
        if frame.spec.job.devices and not denied and not devices.rules_are_inherited():
            worker.log.notice(devices.NO_RULES)
        frame, cpuset = _fit_cores(frame, worker.log)
        if own_cpuset := cpuset and _own_cpuset(frame, cpuset):
            group, cpuset = cgroup.reopen(group.paths | own_cpuset.paths), None
        beside = cpuset.paths if cpuset else {}
        if frame.spec.id != EXTERN and cgroup.version() == 1 and "pids" not in group.paths:
            beside = beside | home.process_limit_of(front)
    except CgroupError as error:  # then nothing may run in it
        return frame, Cgroups(refusal=failure(Code.CGROUP, str(error)))
    job = CgroupScope(worker.reaper, group.parent, cgroup.reopen(beside) if beside else None, swept=True)
    step = job.child(os.path.basename(group.directory))
    return frame.with_job(cgroup=group.parent.directory), Cgroups(job, step, tuple(denied), cpuset=own_cpuset)


def _own_cpuset(frame: Frame, of_job: Cgroup) -> Cgroup | None:
    """Returns a cpuset for a step or tasks with only some of the job's cores. A program can undo mere affinity."""
    asked = [set(one.cpu_ids) for one in (frame.spec.limits, *frame.spec.tasks.values()) if one.cpu_ids]
    is_shared = not frame.step_cgroup.startswith(f"{frame.cpuset_cgroup}/")
    if frame.spec.id == EXTERN or is_shared or not asked:
        return None
    cores = of_job.cores()
    if all(one == cores for one in asked) or not all(one <= cores for one in asked):
        return None
    (own := of_job.child(os.path.basename(frame.step_cgroup))).create(exist_ok=True)
    return own


def _fit_cores(frame: Frame, log: Log) -> tuple[Frame, Cgroup | None]:
    """Returns the frame, unpinned if the node lacks its cores as craned then leaves it, and the job's cpuset on v1."""
    on_v1 = frame.cpuset_cgroup and cgroup.version() == 1
    cpuset = cgroup.locate(frame.cpuset_cgroup, ["cpuset"]) if on_v1 else None
    cores = {core for limits in (frame.spec.limits, *frame.spec.tasks.values()) for core in limits.cpu_ids}
    if cpuset and not cpuset.cores():
        fault, cpuset = f"the cpuset {cpuset.directory} is empty", None
    elif missing := cores - cgroup.online_cores():
        fault = f"this node has no core {min(missing)}"
    else:
        return frame, cpuset
    log.notice(f"{fault}, so this step runs unpinned; check the node's `cpu`")
    return frame.unpinned(), cpuset


async def look_user_up(worker: Worker, frame: Frame, cancel: Cancel) -> tuple[Frame, User, Result | None]:
    """Returns the frame with its user's name and groups, our own account, and why the user is unknown if so."""
    told = frame.spec.job.user
    account = User("root", os.geteuid(), os.getegid(), tuple(os.getgroups()), "/root")
    try:
        user, account = await users.look_up(worker.reaper, told, cancel)
        if user:
            return frame.with_user(user), account, None
        reason = f"uid {told.uid} is not in this node's user database"
    except NoAnswer as error:
        reason = f"cannot look uid {told.uid} up: {error}"
    worker.log.notice(reason)
    return frame, account, failure(Code.PERMISSION_DENIED, reason)


async def take_what_the_job_gives(
    worker: Worker, frame: Frame, cgroups: Cgroups, given: Answer
) -> tuple[Frame, Cgroups]:
    """Give a step its Prolog's exports and the site's settings, and keep it from the devices of its job's others."""
    own = frame.spec.job
    frame = frame._replace(spec=frame.spec.provided(given.provision)._replace(needs=(frame.script_path,)))
    frame = frame.with_job(devices=given.devices or own.devices, comment=given.comment or own.comment)
    if not cgroups.step:
        return frame, cgroups
    if given.pids_cgroup:
        cgroups.step.also_join({"pids": given.pids_cgroup})
    try:
        spec, denied = await devices.hold_to_its_own(worker.reaper, frame, own.devices, cgroups.step.group)
    except (NoAnswer, CgroupError) as error:
        reason = f"cannot keep the step from its job's other devices: {error}"
        return frame, cgroups._replace(refusal=failure(Code.CGROUP, reason))
    return frame._replace(spec=spec), cgroups._replace(denied=cgroups.denied + denied)


def open_ledger(
    worker: Worker,
    frame: Frame,
    cgroups: Cgroups,
    sockets: list[File],
    watch: Watch,
    presence: socket.socket | None = None,
) -> tuple[Context, Recorder]:
    """Begin the step's ledger and its record."""
    spec, state, log = frame.spec, worker.state, worker.log
    recorder = Recorder.begin(state, spec.job, str(spec.id), log)
    top, others = home.top("devices"), of_others(worker.reaper, spec.job.devices, frame.node.craned_id, log)
    outside = Outside(worker.reaper, home.child("hooks"), top, cgroups.denied, others)
    ledger = Ledger(None, spec.job.id, 0, log)
    with ledger.if_possible():
        ledger = Ledger.begin(state, spec.job.id, log) if state else ledger
    if state:
        head = Head.of(state.owner, spec.job, cgroups.step.group if cgroups.step else None, recorder.file)
        head.under_craned, head.step, head.node = True, spec.id, frame.node.craned_id
        head.spare_parent, head.denied = top.paths if top else None, cgroups.denied
        head.stderr, head.craned, head.craned_socket = frame.batch_stderr, frame.craned, frame.craned_socket
        with ledger.if_possible():
            for item in (head, Whose(spec.job.user.uid), *sockets):
                ledger.put(item)
    observer = Observers(log, recorder, Syslog(spec.job.id), worker.ctld, watch)
    return Context(worker.reaper, observer, ledger, outside, worker.inherited, presence), recorder
