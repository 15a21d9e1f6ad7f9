"""A RunInJob Epilog, as the watcher runs it: begun inside the job, and carried out before craned empties that."""

import asyncio
import fcntl
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import cgroup
from cgroup import CgroupError, Usage

from ..engine.context import Context
from ..engine.debts import setting_for
from ..engine.hooks import Runner
from ..procs import linux, marks
from ..procs.containment import Attempts, Container
from ..procs.reaper import Reaper
from ..rules.environment import epilog_facts
from ..rules.errors import Problem
from ..rules.events import Activity, Observer, Observers
from ..rules.hooks import Hook
from ..rules.outcome import SUCCESS, Signalled
from ..store.ledger import HEAD, Head, Ledger, abandoned
from ..store.records import WATCHER, Recorder
from ..store.state import State
from .handover import EPILOG_LOCKS, Orders
from .log import Log

CARRY_SECONDS = 5
NEWS_SECONDS = 0.1  # for word of the supervisor's death to catch up with that of a script's


class Epilog(Observer):
    """It observes its own scripts, to hold a drain back until the failure is known to be the script's."""

    def __init__(self, reaper: Reaper, state: State | None, orders: Orders, log: Log, node: Observer) -> None:
        self._reaper, self._state, self._log, self._node = reaper, state, log, node
        self._job, self._debt = orders.job, orders.epilog._replace(cgroup=None)
        self._setting = setting_for(self._debt, None)
        self._running: Activity | None = None
        self._exposed = self._killed = False  # the last script: within craned's reach; ended by SIGKILL
        self._drains: list[str] = []
        self.prolog_ran = False
        self._ledger = Ledger(None, self._job.id, 0, log)
        with suppress(Problem):  # the supervisor has logged it
            if state and self._debt.scripts:
                self._ledger = Ledger.begin(state, self._job.id, log)
        self._recorder = Recorder.begin(state if self._debt.scripts else None, self._job, WATCHER, log)
        self._ledger.try_put(HEAD, self._head(self._ledger.family, self._recorder.file), durable=True)

    def _head(self, family: int, record: str) -> Head:
        return Head(self._job, linux.boot_id(), (family,), under_craned=True, cgroup={}, record=record)

    def owe(self, *, prolog_ran: bool) -> None:
        """Write it down, for the next job's watcher to run if we are killed or the node goes down."""
        self.prolog_ran = prolog_ran
        env = {**self._debt.env, **epilog_facts(prolog_ran, None, Usage())}
        self._ledger.try_put(Hook.EPILOG, self._debt._replace(env=env), durable=True)

    def replace_predecessor(self) -> None:
        if self._state:
            with suppress(Problem):
                for ledger in abandoned(self._state, self._log, self._job.id):
                    head = ledger.get(HEAD, Head)
                    if (
                        head
                        and head == self._head(ledger.family, head.record)
                        and ledger.entries(Hook.EPILOG)
                    ):
                        ledger.close()

    def strike(self) -> None:
        self._ledger.close()

    def began(self, activity: Activity) -> None:
        self._running, self._exposed = activity, self._setting.container is not None
        self._log.began(activity)

    def ended(self, activity: Activity) -> None:
        self._running, self._killed = None, activity.verdict == str(Signalled(signal.SIGKILL))
        self._log.ended(activity)

    def notice(self, text: str) -> None:
        self._log.notice(text)

    def drain(self, reason: str) -> None:
        self._drains.append(reason)

    def start_inside(self, container: Container) -> None:
        self._setting.container = container

    async def run(self, exit_status: int | None, usage: Usage, job_is_gone: Callable[[], bool]) -> None:
        if not self._debt.scripts:
            return
        env = {**self._debt.env, **epilog_facts(self.prolog_ran, exit_status, usage)}
        runner = Runner(Context(self._reaper, Observers(self._recorder, self._ledger, self), self._ledger))
        failed = False
        for script in self._debt.scripts:
            await runner.run([script], self._setting, lambda _: env)
            if self._exposed and self._killed:
                await asyncio.sleep(NEWS_SECONDS)
            if self._exposed and self._killed and job_is_gone():
                self._log.notice(f"craned emptied the job under {script.path}; running it again outside")
                self._setting.container, self._drains = None, []
                await runner.run([script], self._setting, lambda _: env)
            while self._drains:
                self._node.drain(self._drains.pop(0))
                failed = True
        self._recorder.finish(SUCCESS, usage)
        if not failed:
            self.strike()

    async def carry_out(self, job_is_gone: Callable[[], bool]) -> None:
        """Move the running script and its descendants to our own cgroup. Later scripts start there."""
        inside, self._setting.container = self._setting.container, None
        home, activity = cgroup.current(), self._running
        if not (inside and home and activity):
            return
        self._log.write("info", f"{activity.title} is still running; carrying it out of the job")
        async for _ in Attempts(CARRY_SECONDS):
            if self._running is not activity:
                return
            entering = any(map(linux.is_before_exec, activity.pids))  # it may not have joined the job yet
            family = marks.among(inside.pids(), activity.mark, activity.pids)
            if not family and not entering:
                # Once the supervisor is gone, craned may have listed the script for killing before we moved it.
                self._exposed = job_is_gone() or not any(map(linux.process_identity, activity.pids))
                return
            for pid in family:
                with suppress(CgroupError):  # it has exited
                    home.adopt(pid)

    @contextmanager
    def holding_up_the_next_job(self) -> Iterator[None]:
        name, locks, fd = f"{self._job.id}-{os.getpid()}", None, None
        try:
            if self._state and self._debt.scripts:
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
