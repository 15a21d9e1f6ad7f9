"""Letting a job onto the node: its id, its cgroup, and its entry in the ledger."""

import errno
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from cgroup import Cgroup, CgroupError
from cgroup.bpf import Device

from ..config.hooks import Config
from ..procs.reaper import Reaper
from ..procs.scopes import CgroupScope, Scope
from ..rules.errors import Problem
from ..rules.events import Observer
from ..rules.spec import Inherited, JobSpec
from ..store import records
from ..store.ledger import Head, Ledger, others
from ..store.node import Node
from ..store.records import FIRST_JOB_ID
from ..store.state import State
from . import gpus, plan
from .placement import Placement
from .request import Request

NO_CGROUPS = "no cgroup can be made here (that needs root or delegation)"


class Process(NamedTuple):
    """What `run` or `alloc` has before it has a job."""

    reaper: Reaper
    state: State
    inherited: Inherited
    console: Observer


class Admitted(NamedTuple):
    job: JobSpec
    scope: Scope
    ledger: Ledger
    recorder: records.Recorder
    denied: tuple[Device, ...]
    gpus: gpus.Lender


def refuse_if_drained(state: State, request: Request) -> None:
    """A trial is played all the same: it is how a mended hook is tried."""
    if not request.trial and (reasons := Node(state).reasons()):
        option = f" --state-dir {state.path}" if request.state_dir else ""
        advice = f"To take jobs again: csupervisor node resume{option}"
        raise Problem(f"the node is drained: {'; '.join(reasons)}. {advice}")


async def admit(
    process: Process, placement: Placement | None, request: Request, config: Config, here: gpus.NodeDevices
) -> Admitted:
    """Either the job is admitted, with its limits in force, or nothing of it remains."""
    (reaper, state, _, log), user = process, plan.job_user(request.user)
    limits = plan.limits(request)
    flags = " and ".join(flag for flag, asked in (("-c", limits.cpus), ("--mem", limits.memory)) if asked)
    if flags and not placement:
        raise Problem(f"{flags} cannot be enforced: {NO_CGROUPS}")
    if config.settings.pids and not placement:
        raise Problem(f"{config.path}: Limits: pids cannot be enforced: {NO_CGROUPS}")
    with Node(state).locked():
        refuse_if_drained(state, request)
        share = gpus.choose(request.gres, here, state, placement.base if placement else None, log)
        for job_id in _free_ids(state, request.job_id):
            group = placement.job(job_id) if placement else None
            job = plan.job(job_id, request, config, user, group.directory if group else None, share)
            recorder = records.Recorder.begin(None if request.trial else state, job, records.WHOLE_JOB, log)
            ledger = Ledger.begin(state, job_id, log)
            head = Head.of(state.owner, job, group, recorder.file)
            head.trial = bool(request.trial)
            if not (placement and group):
                break
            head.vacated, head.spare_parent = placement.vacated, group.parent.paths
            head.denied = share.denied
            if _make_cgroup(placement, group, ledger, head):
                break
        else:
            raise Problem(f"--job-id: {request.job_id} is taken by a job that has not ended")
        scope = CgroupScope(reaper, group) if group else Scope(reaper)
        try:
            ledger.put(replace(head, inodes=tuple(group.inodes() if group else ())))
            scope.create(limits, shared=True)
            if group:
                share.confine(group)
            scope.child("step_0").create()
            recorder.save()
            return Admitted(job, scope, ledger, recorder, head.denied, gpus.Lender(share, request.gres))
        except Problem as error:
            problem = error
        except CgroupError as error:
            problem = Problem(f"{flags} cannot be enforced: {error}" if flags else str(error))
    await scope.destroy()
    ledger.close()
    raise problem


def _free_ids(state: State, wanted: int | None) -> Iterator[int]:
    busy = {ledger.job_id for ledger in others(state)}
    start = (records.last_job_id(state) or FIRST_JOB_ID - 1) + 1
    candidates = [wanted] if wanted else chain(range(start, 2**32), range(FIRST_JOB_ID, start))
    return (job_id for job_id in candidates if job_id not in busy)


def _make_cgroup(placement: Placement, group: Cgroup, ledger: Ledger, head: Head) -> bool:
    """Returns False if a job of another state directory has the name."""
    if group.inodes():
        return False
    try:
        ledger.put(head)
        placement.create(group)
    except (CgroupError, Problem) as error:
        ledger.close()
        if getattr(error, "errno", None) == errno.EEXIST:
            return False
        raise Problem(str(error)) from error
    return True
