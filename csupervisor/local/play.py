"""`run` and `alloc`, from the command line to the exit status."""

import os

from ..config import document
from ..config.hooks import Config, InRun, interpret
from ..engine.console import Console, Stderr
from ..engine.context import open_state
from ..engine.node import LocalNode
from ..engine.recovery import Recovery
from ..procs.reaper import Reaper
from ..procs.signals import job_signals
from ..rules.errors import Problem
from ..rules.outcome import Code, failure
from . import placement, plan
from .admission import NO_CGROUPS, admit, refuse_if_drained
from .allocation import Allocation
from .differences import differences
from .job import LocalJob
from .request import Request
from .steps import Cancellation, play_step
from .terminal import foreground_kept


def _load_config(request: Request, console: Console) -> Config:
    config = interpret(document.load(document.chosen_path(request.config, request.env)))
    fatal = [finding for finding in config.findings if finding.in_run is InRun.STOP]
    for finding in [f for f in config.findings if f.in_run is InRun.WARN] + fatal[:-1]:
        console.notice(str(finding))
    if fatal:
        raise Problem(str(fatal[-1]))
    return config


async def play_job(request: Request, *, hold: bool) -> int:
    stderr = Stderr()
    try:
        return await _play(
            request, Console(stderr.write, verbose=request.verbose, terminal=os.isatty(2)), hold
        )
    finally:
        stderr.flush()


async def _play(request: Request, console: Console, hold: bool) -> int:
    config = _load_config(request, console)
    user = plan.job_user(request.user)
    request = plan.as_user(request, user)
    state = open_state(request.state_dir, request.env)

    reaper, caller = Reaper(state.owner.id), plan.Caller(os.getpid())
    cancellation = Cancellation(caller.stop_signal)
    for number in job_signals():
        reaper.signals.handle(number, cancellation.on_signal)
    # What is owed under craned is left to its next job, which can drain the cluster's node.
    recovery = Recovery(reaper, state, request.inherited, console)
    await recovery.run(lambda head: None if head.under_craned else LocalNode(state, console))
    refuse_if_drained(state, request)
    if cancellation.ending.done():
        return cancellation.judge(None).exit_status

    for difference in differences(config, verbose=request.verbose):
        console.notice(f"rehearsal: {difference}")
    place = await placement.find(reaper, request.cgroup_root, devices=bool(request.gres))
    try:
        admitted = await admit(reaper, state, place, request, config, user, console)
        local = LocalJob(reaper, state, config, admitted, console, request.inherited)
        async with local.life(cancellation) as job:
            job.main_result = failure(Code.SPAWN, "internal error")
            if not place:
                console.notice(f"{NO_CGROUPS}; tracking the process tree instead")
            with foreground_kept():
                if hold:
                    result = await Allocation(local, request, cancellation).hold()
                else:
                    result = await play_step(local, request, caller, console, cancellation, request)
            job.main_result = job.failure or result
        return job.result.exit_status
    finally:
        if place:
            place.release()
