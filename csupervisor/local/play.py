"""The commands that run things: `run`, `alloc` and `recover`."""

import os

from ..config import document as siteconfig
from ..config.hooks import Config, InRun, interpret
from ..engine.console import Console, Stderr
from ..engine.context import open_state
from ..engine.recovery import recover
from ..procs.reaper import Reaper
from ..procs.stderr import to_stderr
from ..rules.errors import Problem
from ..rules.events import Observers
from ..rules.outcome import Code, failure
from ..store import sockets
from ..store.ledger import census
from ..store.state import State
from . import placement, plan
from .admission import NO_CGROUPS, admit, refuse_if_drained
from .job import Drains, LocalJob
from .request import Request
from .steps import Cancellation, play_step
from .terminal import cancel_signals, foreground_kept


def _load_config(request: Request, console: Console) -> Config:
    config = interpret(siteconfig.load(siteconfig.chosen_path(request.config, request.env)))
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

    reaper, caller = Reaper(), plan.Caller(os.getpid())
    stop = Cancellation(caller.stop_signal)
    for number in cancel_signals():
        reaper.signals.handle(number, stop.on_signal)
    # What is owed under craned is left to its next job, which can drain the cluster's node.
    await recover(
        reaper, state, Observers(console, Drains(state, console)), lambda head: not head.under_craned
    )
    refuse_if_drained(state, request)
    if stop.ending.done():
        return stop.judge(None).exit_status

    place = await placement.find(reaper, request.cgroup_root)
    try:
        admitted = await admit(reaper, state, place, request, config, user, console)
        job = LocalJob(reaper, state, config, admitted, console, stop.ending)
        result = failure(Code.SPAWN, "internal error")
        try:
            if not place:
                console.notice(f"{NO_CGROUPS}; tracking the process tree instead")
            if hold:
                from .allocation import Allocation

                result = await Allocation(job, request, stop).hold()
            else:
                with foreground_kept():
                    result = await play_step(job, request, caller, console, stop, None)
        finally:
            result = await job.release(result)
        return result.exit_status
    finally:
        if place:
            place.release()


async def recover_jobs(state: State) -> int:
    reaper, console = Reaper(), Console(to_stderr, terminal=os.isatty(2))
    for number in cancel_signals():
        reaper.signals.handle(number, lambda _: console.notice("epilogs are never cut short; please wait"))
    settled, stuck = await recover(reaper, state, Observers(console, Drains(state, console)))
    settled += len(sockets.remove_dead(census(state)[0]))
    if not settled and not stuck:
        console.notice("nothing to recover")
    return 1 if stuck else 0
