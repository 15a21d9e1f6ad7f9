"""`run` and `alloc`, from the command line to the exit status."""

import os
import re
from contextlib import closing, suppress
from functools import partial

from ..config.document import DEFAULT_PATH, READ_SECONDS, chosen_path, load
from ..config.hooks import Config, InRun, globs
from ..config.settings import interpret_all
from ..engine.console import Console, Stderr
from ..engine.context import open_state
from ..engine.node import LocalNode, recover_local_jobs
from ..engine.recovery import Recovery
from ..engine.trial import Trial
from ..procs import helper
from ..procs.offload import NoAnswer
from ..procs.reaper import Reaper
from ..procs.signals import job_signals
from ..rules.errors import Problem
from ..rules.outcome import EXIT_FAILURE, Code, TimedOut, failure
from . import gpus, placement, plan
from .admission import NO_CGROUPS, Process, admit, refuse_if_drained
from .allocation import Allocation
from .differences import differences
from .job import LocalJob
from .request import Request
from .steps import Cancellation, LocalStep
from .terminal import foreground_kept

ADVICE_SECONDS = 2


async def _load_config(process: Process, request: Request) -> Config:
    reaper, state, _, console = process
    path, document = chosen_path(request.config, request.env), None
    try:
        if re.match("/dev/stdin$|/dev/fd/|/proc/self/fd/", path or ""):  # which a child would not have
            document = load(path)
        document = document or await helper.ask(reaper, partial(load, path), READ_SECONDS)
        config = await helper.ask(reaper, partial(interpret_all, document), READ_SECONDS)
    except NoAnswer as error:
        what = f"list the scripts ({', '.join(globs(document))}) of" if document else "read"
        reason = error.words or f"cannot {what} {path or DEFAULT_PATH}: {error}"
        if document and isinstance(error.outcome, TimedOut) and not request.trial:
            LocalNode(state, console).drain(reason)
        raise Problem(reason) from error
    fatal = [finding for finding in config.findings if finding.in_run is InRun.STOP]
    for finding in [f for f in config.findings if f.in_run is InRun.WARN] + fatal[:-1]:
        console.notice(str(finding))
    if fatal:
        raise Problem(str(fatal[-1]))
    return config


async def play_job(request: Request, *, hold: bool) -> int:
    with closing(Stderr()) as stderr:
        console = Console(stderr.write, verbose=request.verbose, terminal=os.isatty(2))
        return await _play(request, console, hold)


async def _play(request: Request, console: Console, hold: bool) -> int:
    request = plan.as_user(request, plan.job_user(request.user))
    state = open_state(request.state_dir, request.env, overflows=False)  # a full disk refuses the job

    reaper, caller = Reaper(state.owner.id), plan.Caller(os.getpid())
    process = Process(reaper, state, request.inherited, console)
    config = await _load_config(process, request)
    cancellation = Cancellation(caller.stop_signal, config.settings.kill_wait)
    for number in job_signals():
        reaper.signals.handle(number, cancellation.on_signal)
    await recover_local_jobs(Recovery(*process), only_trials=bool(request.trial))
    refuse_if_drained(state, request)
    if cancellation.ending.done():
        return cancellation.judge(None).exit_status

    with suppress(NoAnswer):  # a script that cannot be read is named when its turn comes
        advice = partial(differences, config, verbose=request.verbose)
        for line in await helper.ask(reaper, advice, ADVICE_SECONDS):
            console.notice(f"rehearsal: {line}")
    here = gpus.NodeDevices.of(config.document)
    guards_devices = bool(request.gres or here.devices)
    place = await placement.find(
        reaper, request.cgroup_root, devices=guards_devices, pids=bool(config.settings.pids)
    )
    trial = Trial() if request.trial else None
    try:
        local = LocalJob(process, config, await admit(process, place, request, config, here), trial)
        async with local.life(cancellation) as job:
            job.main_result = failure(Code.SPAWN, "internal error")
            if not place:
                console.notice(f"{NO_CGROUPS}; tracking the process tree instead")
            with foreground_kept():
                if hold:
                    result = await Allocation(local, request, cancellation).hold()
                else:
                    result = await LocalStep(local, request, caller, console, cancellation).play(request)
            job.main_result = job.failure or result
            if config.settings.job_report:
                await local.report(request, job.main_result, console)
        if job.result.code == Code.REQUEUE and not local.was_not_honoured:
            console.notice("in a cluster, a batch job would now go back to the queue; here there is none")
        return EXIT_FAILURE if trial and trial.failed else job.result.exit_status
    finally:
        if place:
            place.release()
