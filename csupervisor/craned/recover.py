"""Recovery on a cluster's node.

A front whose worker has died runs `recover JOB.STEP LOG SCRIPT`, and the Epilog's companion `recover --epilog JOB`.
"""

import os
import sys
from collections.abc import Callable
from contextlib import suppress

from ..config import cluster
from ..containers.claims import Claims
from ..engine.context import open_state
from ..engine.locks import wait_for_owner, wait_for_steps
from ..engine.recovery import Recovery, owes_epilog
from ..procs import inheritance, linux, shutdown
from ..procs.loop import run
from ..procs.reaper import Reaper
from ..rules.errors import Problem
from ..rules.events import Observer
from ..store.ledger import Head, census, others
from ..store.state import State
from . import files, home, sockets
from .log import Log, LogSettings
from .peers import end_orphaned_steps
from .wire.ctld import Cranectld


def remove_leftovers(state: State | None, ended_job: int | None = None, script_dir: str = "") -> int:
    """The sockets, scripts and cgroups of dead workers that had no ledger. Returns how many sockets there were."""
    live = None
    with suppress(Problem, OSError):
        live = census(state)[0] if state else None
    home.remove_dead_workers()
    return remove_sockets(live, ended_job, script_dir)


def remove_sockets(live: set[int] | None, ended_job: int | None, script_dir: str) -> int:
    """Those that `sockets.remove_dead` finds, and their steps' scripts."""
    dead = sockets.remove_dead(live, ended_job)
    for job_id, step_id in dead if script_dir else ():
        files.remove(files.script_path(script_dir, job_id, step_id))
    return len(dead)


class ClusterNode:
    """For a process that craned has told nothing, and that so goes by config.yaml."""

    def __init__(self, reaper: Reaper, state: State, log: Observer) -> None:
        self._state = state
        self.ctld = Cranectld(reaper, state, log, "", lambda: cluster.tls(os.environ))

    def of(self, head: Head) -> Observer:
        self.ctld.node = head.node or head.job.env.get("SLURMD_NODENAME") or self.ctld.node
        return self.ctld

    def remove_leftovers(self) -> int:
        return remove_leftovers(self._state)

    async def drains_taken(self) -> bool:
        self.ctld.deliver()
        return await self.ctld.settled()


async def main(name: str, log_path: str, script_path: str) -> int:
    """After the death of the worker of step `name`."""
    job_id, step_id = map(int, name.split("."))
    log, script_dir = Log(LogSettings(log_path)), os.path.dirname(script_path)
    log.write("error", "the worker was killed")
    if not (recovery := await _begin(name, log)):
        remove_leftovers(None, job_id, script_dir)
        return 1
    node = ClusterNode(recovery.reaper, recovery.state, log)
    await _recover(recovery, node, job_id, step_id)
    remove_leftovers(recovery.state, job_id, script_dir)
    node.ctld.deliver()  # the dead worker may have been waiting for cranectld
    await node.ctld.delivered()
    return 0


async def see_epilog_run(job_id: int) -> int:
    """For `companion`, when the extern step has died. Returns 0 once some recovery has run the Epilog."""
    log = Log(LogSettings())
    if not (recovery := await _begin(f"{job_id}.0", log)):
        return 1
    reaper, state = recovery.reaper, recovery.state
    node = ClusterNode(reaper, state, log)
    while True:
        await _recover(recovery, node, job_id, 0)
        owing = [ledger for ledger in others(state, log, job_id) if owes_epilog(ledger)]
        if not (live := [ledger for ledger in owing if ledger.is_live()]):
            break
        await wait_for_owner(reaper, state, live[0])
    remove_leftovers(state, job_id)
    await node.drains_taken()
    return 1 if any(map(owes_epilog, owing)) else 0


async def _begin(name: str, log: Log) -> Recovery | None:
    """Leave the job and craned behind. None if there is no state directory to recover from."""
    os.setsid()
    linux.set_title(f"csupervisor: [{name}] recovery")
    home.leave_craneds_unit(os.getpid())
    hooks, inherited = home.enter("hooks"), inheritance.take()
    try:
        state = open_state(None, os.environ)
    except Problem as problem:
        log.notice(str(problem))
        return None
    reaper = Reaper(state.owner.id)
    shutdown.leave_at_sigterm(reaper)
    if await shutdown.is_under_way(reaper):
        shutdown.leave()
    return Recovery(reaper, state, inherited, log, hooks)


async def _recover(recovery: Recovery, node: ClusterNode, job_id: int, step_id: int) -> None:
    reaper, state, log = recovery.reaper, recovery.state, recovery.log

    async def recover(wanted: Callable[[int], bool]) -> None:
        await Claims(state, reaper, log).sweep(job_id)
        await recovery.run(
            lambda head: node.of(head) if head.under_craned and wanted(head.step) else None, job_id
        )

    if step_id == 0:
        await end_orphaned_steps(job_id)
        await wait_for_steps(reaper, state, job_id, log)
        await recover(lambda step: step != 0)
        await wait_for_steps(reaper, state, job_id, log)  # a step's own recovery may have got there first
    await recover(lambda step: step_id in (0, step))


if __name__ == "__main__":
    os._exit(run(see_epilog_run(int(sys.argv[2])) if sys.argv[1] == "--epilog" else main(*sys.argv[1:])))
