"""The process that sees a job's end through, however its extern supervisor ends.

It lives outside `crane/`, where craned does not look. It starts the Epilog inside the job, carries it out if
it is still running when craned's patience nears its end, and drains the node if it fails.
"""

import asyncio
import fcntl
import json
import os
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import cgroup
from cgroup import Cgroup, CgroupError, Usage

from ..engine.context import Context
from ..engine.debts import setting_for
from ..engine.hooks import Runner
from ..engine.recovery import is_live, recover
from ..errors import Problem
from ..procs import linux, marks
from ..procs.containment import CgroupContainer, attempts
from ..procs.loop import run
from ..procs.offload import first, readable
from ..procs.reaper import Reaper
from ..rules.environment import epilog_facts
from ..rules.events import Activity, Observer, Observers
from ..rules.outcome import SUCCESS, Signalled, Stage
from ..store import records, schema
from ..store.directory import Directory, state_path
from ..store.ledger import Ledger
from .ctld import Ctld
from .handover import CLEAR, EPILOG_LOCKS, READY, Farewell, Orders
from .handshake import ignore_signals
from .log import Log

JOIN_SECONDS = 0.1  # for a script that was just forked to have entered the job, so that it can be carried out
CARRY_SECONDS = 5


class _Progress(Observer):
    """Follows the Epilog's scripts. A drain is held until it is known that the failure was the script's own."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self.running: Activity | None = None
        self.evicted = False  # the last script may have been lost to craned's emptying of the job
        self.drains: list[str] = []

    def began(self, activity: Activity) -> None:
        self.running = activity
        self._log.began(activity)

    def ended(self, activity: Activity) -> None:
        self.running = None
        self.evicted = activity.verdict.startswith(
            (str(Signalled(signal.SIGKILL)), f"not started: cannot {Stage.CGROUP}")
        )
        self._log.ended(activity)

    def notice(self, text: str) -> None:
        self._log.notice(text)

    def drain(self, reason: str) -> None:
        self.drains.append(reason)


class Watch:
    def __init__(self, orders: Orders, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._orders, self._reader, self._writer = orders, reader, writer
        self._log, self._reaper = Log(orders.node.log), Reaper()
        self._ctld = Ctld(self._reaper, orders.node, self._log)
        self._observer = Observers(self._log, self._ctld)
        self._setting = setting_for(orders.epilog, None)
        self._progress = _Progress(self._log)
        self._state: Directory | None = None
        with suppress(Problem):  # the supervisor has logged it
            self._state = Directory(state_path(None, os.environ))

    def _step(self) -> Cgroup | None:
        """The extern step's cgroup, unless it is gone or a requeued job has made another."""
        orders = self._orders
        group = cgroup.reopen(orders.step_cgroup) if orders.step_cgroup else None
        return group if group and tuple(group.inodes()) == orders.step_inodes else None

    async def watch(self) -> None:
        self._writer.write(READY)
        farewell, prolog_ran = None, False
        with suppress(OSError, ValueError):
            while not farewell and (line := await self._reader.readline()):
                if (message := json.loads(line)) is None:
                    prolog_ran = True
                else:
                    farewell = schema.load(Farewell, message)
        if farewell:
            await self._after_shutdown(farewell)
        else:
            self._log.write("error", "the extern supervisor was killed; the watcher ends the job here")
            await self._wait_for_other_steps()
            with self._holding_up_the_next_job():
                await self._end_job(prolog_ran, None)
        await self._sweep()
        await self._ctld.settled()

    async def _after_shutdown(self, farewell: Farewell) -> None:
        for reason in farewell.drains:
            self._ctld.drain(reason)
        supervisor_gone = asyncio.create_task(self._until_end_of_file())
        if (step := self._step()) and time.monotonic() < farewell.carry_at - JOIN_SECONDS:
            name = self._orders.cpuset_cgroup
            cpuset = cgroup.locate(name, ["cpuset"]) if name and cgroup.version() == 1 else None
            self._setting.container = CgroupContainer(step.child("system"), cpuset)
        with self._holding_up_the_next_job():
            ending = asyncio.create_task(self._end_job(farewell.prolog_ran, farewell.exit_status))
            await first(ending, supervisor_gone, timeout=farewell.carry_at - JOIN_SECONDS - time.monotonic())
            await self._carry_out(ending)
            self._writer.write(CLEAR)
            await ending
        await first(supervisor_gone, timeout=CARRY_SECONDS)

    async def _until_end_of_file(self) -> None:
        with suppress(OSError):
            await self._reader.read()

    async def _carry_out(self, ending: asyncio.Task[None]) -> None:
        inside, self._setting.container = self._setting.container, None
        home, activity = cgroup.current(), self._progress.running
        if not (inside and home and activity):
            return
        self._log.write("info", f"{activity.title} is still running; carrying it out of the job")
        for _ in range(2):
            async for _ in attempts(CARRY_SECONDS):
                if not (family := marks.find(activity.mark.__eq__, activity.pids) & inside.pids()):
                    break
                for pid in family:
                    with suppress(CgroupError):  # it has exited
                        home.adopt(pid)
            await first(ending, timeout=max(0.0, activity.started + JOIN_SECONDS - time.time()))

    async def _wait_for_other_steps(self) -> None:
        """The job can outlive its extern supervisor, and its Epilog must not run under it."""
        while step := self._step():
            job = step.parent
            with suppress(OSError):
                names = [
                    name
                    for name in os.listdir(job.directory)
                    if name.startswith("step_") and name != "step_0"
                ]
                if pids := [pid for name in names for pid in job.child(name).child("system").pids()]:
                    await _until_exit(pids[0])
                    continue
            return

    @contextmanager
    def _holding_up_the_next_job(self) -> Iterator[None]:
        name, locks, fd = f"{self._orders.job.id}-{os.getpid()}", None, None
        try:
            if self._state and self._orders.epilog.scripts:
                locks = self._state.child(EPILOG_LOCKS)
                # A waiter that opened it before we locked it has removed it.
                while fd is None or not os.fstat(fd).st_nlink:
                    fd = locks.open_lock(name)
                    fcntl.flock(fd, fcntl.LOCK_EX)
        except (Problem, OSError) as problem:
            self._log.notice(f"the next job will not wait for this Epilog: {problem}")
        try:
            yield
        finally:
            if locks and fd is not None:
                locks.remove(name)
                os.close(fd)

    async def _end_job(self, prolog_ran: bool, exit_status: int | None) -> None:
        job, epilog, state = self._orders.job, self._orders.epilog, self._state
        usage, jobs = Usage(), None
        with suppress(CgroupError):
            usage = step.parent.usage() if (step := self._step()) else usage
        with suppress(Problem, OSError):
            if state:
                await recover(
                    self._reaper, state, self._observer, lambda h: h.under_craned and h.job.id == job.id
                )
                jobs = state.child("jobs")
                steps = records.steps_of(jobs, job.id)
                if exit_status is None and records.PRIMARY in steps:
                    exit_status = steps[records.PRIMARY].exit_code
                times = [step.cpu_seconds for step in steps.values() if step.cpu_seconds is not None]
                if usage.cpu_seconds is None and times:
                    usage = usage._replace(cpu_seconds=sum(times))
        if not epilog.scripts:
            return
        env = {**epilog.env, **epilog_facts(prolog_ran, exit_status, usage)}
        recorder = records.Recorder.begin(jobs, job, records.WATCHER, self._log)
        ledger, progress = Ledger(None, job.id, 0, self._log), self._progress
        runner = Runner(Context(self._reaper, Observers(recorder, progress), ledger))
        for script in epilog.scripts:
            inside = self._setting.container
            await runner.run([script], self._setting, lambda _: env)
            if inside and progress.evicted and (self._reader.at_eof() or not self._step()):
                self._log.notice(f"craned emptied the job under {script.path}; running it again outside")
                self._setting.container = None
                progress.drains.clear()
                await runner.run([script], self._setting, lambda _: env)
            while progress.drains:
                self._observer.drain(progress.drains.pop(0))
        recorder.finish(SUCCESS, usage)

    async def _sweep(self) -> None:
        """What the supervisor had no time for, and the debts of other jobs that nobody has settled."""
        if step := self._step():
            context = Context(self._reaper, self._observer, Ledger(None, self._orders.job.id, 0, self._log))
            context.left_behind(await CgroupContainer(step.child("user")).destroy())
            if self._reader.at_eof() and self._step() and (system := step.child("system")).pids():
                context.left_behind(await CgroupContainer(system).destroy())
        if state := self._state:
            with suppress(Problem, OSError):
                await recover(
                    self._reaper, state, self._observer, lambda h: h.under_craned and not is_live(state, h)
                )


async def _until_exit(pid: int) -> None:
    try:
        fd = os.pidfd_open(pid)
    except OSError:  # it has, or the kernel is older than 5.3
        await asyncio.sleep(1)
        return
    await readable(fd)
    os.close(fd)


async def main() -> int:
    connection = socket.socket(fileno=os.dup(0))
    reader, writer = await asyncio.open_unix_connection(sock=connection, limit=1 << 30)
    orders = schema.load(Orders, json.loads(await reader.readline()))
    linux.set_title(f"csupervisor: [{orders.job.id}.0] watcher")
    linux.shield_from_oom_killer()
    await Watch(orders, reader, writer).watch()
    return 0


if __name__ == "__main__":
    ignore_signals()
    os._exit(run(main()))
