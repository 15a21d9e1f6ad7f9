"""What a worker works with, made once it knows whose step it has."""

import json
import os
import pwd
from asyncio import Future, TaskGroup
from contextlib import suppress
from typing import Any, NamedTuple

import cgroup
from cgroup import Cgroup, CgroupError

from ..engine.context import Context
from ..procs import users
from ..procs.launch import Launch
from ..procs.offload import call
from ..procs.outside import Outside
from ..procs.reaper import Reaper
from ..procs.scopes import CgroupScope
from ..procs.syslog import Syslog
from ..procs.waiting import first
from ..rules.errors import Problem
from ..rules.events import Observers
from ..rules.outcome import Code, Result, failure
from ..rules.spec import Inherited, User
from ..store import schema
from ..store.ledger import HEAD, Head, Ledger, Leftover
from ..store.records import Recorder
from ..store.state import State
from . import admission, devices, home
from .log import Log
from .step_ids import PRIMARY
from .wire.ctld import Cranectld
from .wire.frame import Frame

LOOK_UP_SECONDS = 120
EXTERN_SECONDS = 5
# On v1 a job's processes share one cpuset, which has no step or task level.
STEP_CONTROLLERS = ("memory", "freezer", "cpu", "cpuacct", "devices", "blkio", "pids")


class Node(NamedTuple):
    """What a worker has from its start."""

    reaper: Reaper
    log: Log
    state: State | None
    ctld: Cranectld
    inherited: Inherited


class Parts(NamedTuple):
    frame: Frame  # with its user
    account: User  # ours, for the extern step's hooks
    context: Context
    recorder: Recorder
    job: CgroupScope | None
    step: CgroupScope | None
    no_cgroup: Result | None  # why there is none


async def assemble(
    node: Node, frame: Frame, files: tuple[Leftover, ...], cancel: Future[Any] | None
) -> Parts:
    """It also writes the head of the ledger, for whoever clears up if we are killed."""
    known = await _user_of_the_job(frame, cancel) if frame.spec.id == PRIMARY else None
    user, account = (known, _root()) if known else await _look_up(node, frame.spec.job.user, cancel)
    frame, job, step, denied, no_cgroup = frame.with_user(user), None, None, [], None
    try:
        if not (group := cgroup.locate(frame.step_cgroup, STEP_CONTROLLERS)):
            raise CgroupError(f"craned's cgroup {frame.step_cgroup} does not exist")
        denied = devices.confine(group)
        if frame.spec.job.devices and not denied and cgroup.version() == 2:
            node.log.notice(devices.NO_RULES)
        frame, cpuset = _fit_cores(frame, node.log)
        job = CgroupScope(node.reaper, group.parent, beside=cpuset, swept=True)
        step = job.child(os.path.basename(group.directory))
        frame = frame.with_cgroup(group.parent.directory)
    except CgroupError as error:  # then nothing may run in it
        no_cgroup = failure(Code.CGROUP, str(error))

    spec, state = frame.spec, node.state
    ledger = Ledger(None, spec.job.id, 0, node.log)
    try:
        ledger = Ledger.begin(state, spec.job.id, node.log) if state else ledger
    except Problem as problem:
        node.log.notice(f"{problem}; if this process is killed, epilogs may not be run")
    recorder = Recorder.begin(state, spec.job, str(spec.id), node.log)
    outside = Outside(node.reaper, home.child("hooks"), home.top(), denied)
    if state:
        head = Head(
            job=spec.job,
            boot=state.owner.boot,
            families=(state.owner.id,),
            under_craned=True,
            cgroup=step.group.paths if step else {},
            inodes=tuple(step.group.inodes() if step else ()),
            record=recorder.file,
            files=files,
            process=state.owner.process,
            step=spec.id,
            node=frame.node.craned_id,
            annexes=outside.annexes.paths if outside.annexes else None,
            denied=outside.denied,
            stderr=frame.batch_stderr,
        )
        ledger.try_put(HEAD, head, durable=frame.owes_epilog)
    observer = Observers(node.log, recorder, Syslog(spec.job.id), node.ctld)
    context = Context(spec.job.id, node.reaper, observer, ledger, outside, node.inherited)
    return Parts(frame, account, context, recorder, job, step, no_cgroup)


async def _user_of_the_job(frame: Frame, cancel: Future[Any] | None) -> User | None:
    """As the extern step has just found them, which saves a child and a query. Later steps look afresh."""
    job = frame.spec.job
    async with TaskGroup() as tasks:
        asking = tasks.create_task(admission.send(job.id, admission.Message(user=job.user)))
        await first(asking, cancel, timeout=EXTERN_SECONDS)
        answer = None if asking.cancel() else asking.result()
    return answer.user if answer else None


def _root() -> User:
    return User("root", os.geteuid(), os.getegid(), tuple(os.getgroups()), "/root")


async def _look_up(node: Node, told: User, cancel: Future[Any] | None) -> tuple[User, User]:
    """The job's user, who has no name if the database lacks them, and us. A directory server may be slow."""

    def look_up() -> bytes:
        user = told
        with suppress(KeyError):
            user = users.from_entry(pwd.getpwuid(told.uid), told.groups)
        return json.dumps(schema.dump((user, users.ourselves()))).encode()

    try:
        user, account = json.loads(await call(node.reaper, look_up, Launch(), LOOK_UP_SECONDS, cancel))
    except OSError as error:
        node.log.notice(f"cannot look uid {told.uid} up: {error}")
        return told, _root()
    return schema.load(User, user), schema.load(User, account)


def _fit_cores(frame: Frame, log: Log) -> tuple[Frame, Cgroup | None]:
    """And the job's cpuset on v1. A node may be declared with cores that it lacks; craned then pins nothing."""
    cpuset = cgroup.locate(frame.cpuset_cgroup, ["cpuset"]) if frame.cpuset_cgroup else None
    cpuset = cpuset if cgroup.version() == 1 else None
    cores = {core for limits in (frame.spec.limits, *frame.spec.tasks.values()) for core in limits.cpu_ids}
    if cpuset and not cpuset.cores():
        log.notice(
            f"the cpuset {cpuset.directory} is empty, so this step runs unpinned; check the node's `cpu`"
        )
    elif missing := cores - cgroup.online_cores():
        log.notice(
            f"this node has no core {min(missing)}, so this step runs unpinned; check the node's `cpu`"
        )
    else:
        return frame, cpuset
    return frame.unpinned(), cpuset if cpuset and cpuset.cores() else None
