"""The process that sees a job's end through, however its extern supervisor ends.

It lives outside `crane/`, where craned does not look. It runs the Epilog and drains the node if that fails,
and it settles for supervisors that were killed.
"""

import asyncio
import json
import os
import socket
import time
from contextlib import suppress

import cgroup
from cgroup import Cgroup, CgroupError, Usage

from ..engine.context import Context, open_state
from ..engine.recovery import is_live, recover
from ..procs import linux
from ..procs.containment import CgroupContainer
from ..procs.loop import run
from ..procs.offload import first, readable
from ..procs.reaper import Reaper
from ..rules.errors import Problem
from ..rules.events import Observers
from ..store import records, schema
from ..store.ledger import Head, Ledger
from ..store.state import State
from . import gate
from .epilog import Epilog
from .files import remove_leftovers
from .handover import CLEAR, READY, Farewell, Orders
from .handshake import ignore_signals
from .log import Log
from .wire.ctld import Ctld

OTHER_STEPS_SECONDS = 300  # for steps that craned is ending to finish their task epilogs
SUPERVISOR_EXIT_SECONDS = 5
# Where systemd tracks a unit's processes: on v2; on a hybrid host; on v1.
SYSTEMD_HIERARCHIES = ("/sys/fs/cgroup", "/sys/fs/cgroup/unified", "/sys/fs/cgroup/systemd")


class Watch:
    def __init__(self, orders: Orders, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._orders, self._reader, self._writer = orders, reader, writer
        self._supervisor = orders.supervisor_pid
        self._log, self._reaper = Log(orders.node.log), Reaper()
        self._ctld = Ctld(self._reaper, orders.node, self._log)
        self._observer = Observers(self._log, self._ctld)
        self._state: State | None = None
        with suppress(Problem):  # the supervisor has logged it
            self._state = open_state(None, os.environ)
        self._epilog = Epilog(self._reaper, self._state, orders, self._log, self._observer)

    def _step(self) -> Cgroup | None:
        """The extern step's cgroup, unless its job's is gone or a requeued job has made another."""
        orders = self._orders
        step = cgroup.reopen(orders.step_cgroup) if orders.step_cgroup else None
        return step if step and tuple(step.parent.inodes()) == orders.job_inodes else None

    def _job_is_gone(self) -> bool:
        return self._reader.at_eof() or not self._step()

    async def watch(self) -> None:
        self._epilog.owe(prolog_ran=False)
        if self._orders.late:
            self._epilog.replace_predecessor()
        else:  # what earlier jobs are owed comes before this one's Prolog; a requeued one had our id
            await self._settle(others=True)
        self._writer.write(READY)
        if farewell := await self._listen():
            await self._after_shutdown(farewell)
        else:
            await self._after_kill()
        if step := self._step():  # what the supervisor had no time for
            context = Context(self._reaper, self._observer, Ledger(None, self._orders.job.id, 0, self._log))
            context.left_behind(await CgroupContainer(step.child("user")).destroy())
            if self._reader.at_eof() and self._step() and (system := step.child("system")).pids():
                context.left_behind(await CgroupContainer(system).destroy())
        await self._ctld.settled()
        self._epilog.strike()  # only now: a drain that died with us is made good by running it again

    async def _listen(self) -> Farewell | None:
        with suppress(OSError, ValueError):
            while line := await self._reader.readline():
                if (message := json.loads(line)) is not None:
                    return schema.load(Farewell, message)
                self._epilog.owe(prolog_ran=True)
        return None

    async def _after_shutdown(self, farewell: Farewell) -> None:
        for reason in farewell.drains:
            self._ctld.drain(reason)
        self._epilog.prolog_ran = farewell.prolog_ran
        supervisor_gone = asyncio.create_task(self._until_supervisor_is_gone())
        if (step := self._step()) and time.monotonic() < farewell.carry_at:
            name = self._orders.cpuset_cgroup
            cpuset = cgroup.locate(name, ["cpuset"]) if name and cgroup.version() == 1 else None
            self._epilog.start_inside(CgroupContainer(step.child("system"), cpuset))
        with self._epilog.holding_up_the_next_job():
            ending = asyncio.create_task(self._end_job(farewell.exit_status))
            await first(ending, supervisor_gone, timeout=farewell.carry_at - time.monotonic())
            await self._epilog.carry_out(self._job_is_gone)
            self._writer.write(CLEAR)
            await ending
        await first(supervisor_gone, timeout=SUPERVISOR_EXIT_SECONDS)
        await self._settle_own_job()  # it may have been killed meanwhile

    async def _after_kill(self) -> None:
        """craned may not have noticed, so the job can go on for as long as its other steps do."""
        self._log.write("error", "the extern supervisor was killed; the watcher ends the job here")
        await self._until_supervisor_is_gone()
        while await self._wait_for_other_steps(None):
            pass
        if step := self._step():
            gate.mark_ended(step.parent)
        with self._epilog.holding_up_the_next_job():
            await self._end_job(None)

    async def _until_supervisor_is_gone(self) -> None:
        with suppress(OSError):
            await self._reader.read()
        if os.getppid() == self._supervisor:  # it is still closing its other descriptors
            await _until_exit(self._supervisor)

    async def _wait_for_other_steps(self, timeout: float | None) -> bool:
        """Until the supervisors that the job has now are gone. False if it has none."""
        pids: set[int] = set()
        with suppress(OSError, CgroupError):
            if step := self._step():
                names = [name for name in os.listdir(step.parent.directory) if name.startswith("step_")]
                for name in set(names) - {"step_0"}:
                    pids |= step.parent.child(name).child("system").pids()
        if pids:
            await asyncio.wait([asyncio.create_task(_until_exit(pid)) for pid in pids], timeout=timeout)
        return bool(pids)

    async def _end_job(self, exit_status: int | None) -> None:
        job_id, usage = self._orders.job.id, self._usage()
        # cranectld ends the extern step when the primary one is over, without waiting for the rest.
        if await self._wait_for_other_steps(OTHER_STEPS_SECONDS) and self._step():
            usage = self._usage()
        await self._settle_own_job()
        with suppress(Problem, OSError):
            steps = records.steps_of(self._state.child("jobs"), job_id) if self._state else {}
            if exit_status is None and records.PRIMARY in steps:
                exit_status = steps[records.PRIMARY].exit_code
            times = [step.cpu_seconds for step in steps.values() if step.cpu_seconds is not None]
            if usage.cpu_seconds is None and times:
                usage = usage._replace(cpu_seconds=sum(times))
        await self._epilog.run(exit_status, usage, self._job_is_gone)

    def _usage(self) -> Usage:
        with suppress(CgroupError):
            if step := self._step():
                return step.parent.usage()
        return Usage()

    async def _settle_own_job(self) -> None:
        remove_leftovers(self._orders.job.id, self._orders.script_dir, None)
        await self._settle(others=False)

    async def _settle(self, *, others: bool) -> None:
        """For the killed supervisors of our job and, with `others`, of jobs that are over."""
        if not (state := self._state):
            return

        def wanted(head: Head) -> bool:
            ours = head.job.id == self._orders.job.id
            return head.under_craned and (ours or (others and not is_live(state, head)))

        with suppress(Problem, OSError):
            await recover(self._reaper, state, self._observer, wanted)


async def _until_exit(pid: int) -> None:
    identity = linux.process_identity(pid)
    while identity and linux.process_identity(pid) == identity:
        try:
            fd = os.pidfd_open(pid)
        except OSError:  # it has just exited, or the kernel is older than 5.3
            await asyncio.sleep(0.2)
        else:
            await readable(fd)
            os.close(fd)
            return


def _leave_craneds_unit() -> None:
    """Or stopping craned would wait for us, and then kill us and a running Epilog."""
    with open("/proc/self/cgroup", "rb") as file:
        if b".service" not in file.read():
            return
    for hierarchy in SYSTEMD_HIERARCHIES:
        if os.path.exists(f"{hierarchy}/cgroup.procs"):
            with suppress(CgroupError):
                own = cgroup.reopen({"": f"{hierarchy}/csupervisor"})
                own.create(exist_ok=True)
                own.adopt(os.getpid())


async def main() -> int:
    connection = socket.socket(fileno=os.dup(0))
    reader, writer = await asyncio.open_unix_connection(sock=connection, limit=1 << 30)
    orders = schema.load(Orders, json.loads(await reader.readline()))
    linux.set_title(f"csupervisor: [{orders.job.id}.0] watcher")
    linux.shield_from_oom_killer()
    _leave_craneds_unit()
    await Watch(orders, reader, writer).watch()
    return 0


if __name__ == "__main__":
    ignore_signals()
    os._exit(run(main()))
