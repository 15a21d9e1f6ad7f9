"""The one recipe for recovery on a cluster's node, for a front, an extern step, a companion and `recover`.

A front whose worker has died runs `recover JOB.STEP LOG SCRIPT`, and the Epilog's companion `recover --epilog JOB`.
"""

import asyncio
import os
import sys
from contextlib import suppress

from ..containers import claims
from ..engine.context import open_state
from ..engine.epilogs import Epilog
from ..engine.locks import wait_for_owner
from ..engine.recovery import ENGINE_KINDS, LOST, Recovery
from ..procs import inheritance, linux, systemd
from ..procs.loop import run
from ..procs.reaper import Reaper
from ..procs.waiting import owned_tasks
from ..rules.errors import Problem
from ..rules.events import Observer
from ..rules.spec import EXTERN
from ..store.drains import BY_EPILOGS, OWED, Drains
from ..store.ledger import Head, Ledger, Unannounced, dead_ledgers, live_jobs, others
from ..store.state import State
from . import home, sockets, unreported
from .log import Log, LogSettings
from .peers import end_orphaned_steps
from .process_limit import PidsCgroup
from .wire.ctld import Cranectld
from .wire.reporter import Reporter

KINDS = (*ENGINE_KINDS, claims.Claim, PidsCgroup)


async def recover(
    recovery: Recovery, ctld: Cranectld, job_id: int | None, *, only: bool = False
) -> list[bool]:
    """Recover that job's dead supervisors and, unless `only`, those of all jobs that have no live one.

    Returns whether all was done for each.
    """
    state = recovery.state

    def node_of(head: Head) -> Observer | None:
        is_over = head.job.id == job_id or not any(ledger.is_live() for ledger in others(state, head.job.id))
        if head.under_craned is False or not is_over:
            return None
        ctld.node = ctld.node or head.node or head.job.env.get("SLURMD_NODENAME", "")
        return ctld

    def is_due(claim: claims.Claim) -> bool:
        """One that has been given up may cost a wait for the runtime, which no other job is made to pay."""
        return job_id in (None, claim.job_id) or (bool(claim.owner) and not only)

    removed = await claims.retry(state, recovery.reaper, recovery.log, is_due)
    results = await recovery._replace(kinds=KINDS).run(node_of, job_id if only else None)
    for directory in (OWED, BY_EPILOGS) if results else ():
        Drains(state, directory, recovery.log).finish_drafts()
    ctld.deliver()  # a dead worker may have been waiting for cranectld
    return removed + results


def remove_leftovers(state: State | None, ended_job: int | None = None, script_dir: str = "") -> bool:
    """Remove the sockets, scripts and cgroups of dead workers that had no ledger. Returns whether there were any."""
    live = None
    with suppress(Problem):  # then only the job that has ended is known to be over
        live = live_jobs(state) if state else None
    home.remove_dead_workers()
    removed = sockets.remove_dead(live, ended_job, script_dir)
    if script_dir and live is not None:
        sockets.remove_scripts_of_earlier_boots(live, script_dir)
    return removed


class ClusterNode:
    """Recovery by a process that craned has told nothing, and that so goes by config.yaml."""

    def __init__(self, recovery: Recovery, tasks: asyncio.TaskGroup) -> None:
        self._recovery = recovery
        self.ctld = Cranectld(recovery.reaper, recovery.state, recovery.log, tasks, None)

    async def recover(self, job_id: int | None = None, script_dir: str = "") -> list[bool]:
        state = self._recovery.state
        results = await recover(self._recovery, self.ctld, job_id, only=bool(job_id))
        if remove_leftovers(state, job_id, script_dir):
            results.append(True)
        return results + [False for claim in claims.set_aside(state, self._recovery.log) if not claim.owner]

    async def drains_taken(self) -> bool:
        return await self.ctld.settled()


def _dead_step(state: State, job_id: int, step_id: int) -> tuple[Ledger, Head] | tuple[None, None]:
    with suppress(Problem):  # recovery tells of it
        for ledger in dead_ledgers(state, job_id):
            if (head := ledger.get(Head)) and (head.step, head.boot) == (step_id, state.owner.boot):
                return ledger, head
    return None, None


async def main(name: str, log_path: str = "", script_path: str = "", *, for_companion: bool = False) -> int:
    """See to a job after the death of the worker of step `name`. A companion needs the Epilog to have run."""
    job_id, step_id = map(int, name.split("."))
    log, script_dir = Log(LogSettings(log_path)), os.path.dirname(script_path)
    log.write("error", "the worker was killed")
    os.setsid()
    linux.set_title(f"csupervisor: [{name}] recovery")
    home.leave_craneds_unit(os.getpid())
    hooks, inherited = home.enter("hooks"), inheritance.take()
    try:
        state = open_state(None, os.environ)
    except Problem as problem:
        log.notice(str(problem))
        remove_leftovers(None, job_id, script_dir)
        return 1
    systemd.leave_at_sigterm(reaper := Reaper(state.owner.id))
    if await systemd.is_shutting_down(reaper):
        systemd.leave()
    async with owned_tasks() as tasks:
        node = ClusterNode(Recovery(reaper, state, inherited, log, hooks), tasks)
        dead, head = (None, None) if for_companion else _dead_step(state, job_id, step_id)
        if step_id == EXTERN:
            await end_orphaned_steps(job_id)
        unannounced = dead and dead.has(Unannounced())
        while True:
            await node.recover(job_id, script_dir)
            owing = [ledger for ledger in others(state, job_id) if for_companion and ledger.keys(Epilog)]
            if not (live := [ledger for ledger in owing if ledger.is_live()]):
                break
            await wait_for_owner(reaper, state, live[0])
        node.ctld.deliver()  # another recovery may have just run the Epilog, and stored its drain
        if unannounced:
            await unreported.fail_unannounced_job(node.ctld, job_id)
        elif head and step_id != EXTERN:
            await node.drains_taken()
            reporter = Reporter(head.craned_socket, job_id, step_id, log, tasks)
            await unreported.report_if_unwatched(head.craned, reporter, LOST)
        await (node.drains_taken() if for_companion else node.ctld.delivered())
    return int(any(ledger.refresh().keys(Epilog) for ledger in owing))


if __name__ == "__main__":
    if sys.argv[1] == "--epilog":
        os._exit(run(main(f"{sys.argv[2]}.{EXTERN}", for_companion=True)))
    os._exit(run(main(*sys.argv[1:])))
