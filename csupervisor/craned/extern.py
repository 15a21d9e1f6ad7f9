"""The supervisor of a job's extern (daemon) step: RunInJob hooks, and the adoption of ssh logins.

craned kills us about 2 s after `ShutdownSupervisor`, so all that can take longer is left to the watcher.
"""

import asyncio
import os
import signal
from contextlib import suppress
from typing import Any

from cgroup import CgroupError

from ..engine.debts import setting_for
from ..engine.hooks import Runner, Setting
from ..procs import users
from ..procs.containment import CgroupContainer, kill_all
from ..procs.offload import first
from ..procs.reaper import send
from ..rules.environment import epilog_facts, node_hook_env
from ..rules.errors import Problem
from ..rules.hooks import Hook
from ..rules.outcome import SUCCESS, Code, Result, Status, failure
from ..store.ledger import Debt, census
from . import files
from .gate import Gate
from .handover import Farewell, Orders, Watcher, wait_for_epilogs
from .handshake import Start
from .supervisor import ErrCode, Reply, Supervisor

# Seconds from ShutdownSupervisor.
LOGINS_GONE_BY = 0.3
EPILOG_CARRIED_AT = 1.0
WATCHER_CLEAR_BY = 1.45
SWEPT_BY = 1.5


class ExternSupervisor(Supervisor):
    def __init__(self, start: Start) -> None:
        super().__init__(start)
        self._loop = asyncio.get_running_loop()
        self._shutdown: asyncio.Future[float] = self._loop.create_future()
        self._account = users.ourselves()
        self._system = self.container.child("system") if self.container else None
        self._logins: CgroupContainer | None = None
        self._watcher: Watcher | None = None
        self._failure: Result | None = None
        self._prolog_ran = False

    async def work(self) -> Result:
        self.recorder.save()
        starting = asyncio.create_task(self._start_job())
        if not self.start.listener:  # so nobody can shut us down
            await starting
            self.shut_down(None)
        await first(starting, self._shutdown)
        if starting.done():
            starting.result()
        began = await self._shutdown
        # A Prolog that is still running has been told to stop. There is no time for its full grace.
        await first(starting, timeout=began + LOGINS_GONE_BY - self._loop.time())
        if starting.cancel() and self._system and self._prolog_ran:
            send(self._system.pids() - {os.getpid()}, signal.SIGKILL)
        await self._end_job(began)
        return self._failure or SUCCESS

    def _epilog(self) -> Debt:
        env = node_hook_env(self.job, Hook.EPILOG, self._account)
        group = self._system.group.paths if self._system else None
        return Debt(self.frame.hooks.scripts(Hook.EPILOG), env, self._account, cgroup=group)

    def _new_watcher(self, *, late: bool) -> Watcher:
        group = self.container.group if self.container else None
        orders = Orders(
            job=self.job,
            node=self.frame.node,
            epilog=self._epilog(),
            step_cgroup=group.paths if group else {},
            job_inodes=tuple(group.parent.inodes() if group else ()),
            supervisor_pid=os.getpid(),
            late=late,
            script_dir=os.path.dirname(self.frame.script_path),
            cpuset_cgroup=self.frame.cpuset_cgroup,
        )
        return Watcher(self.context.reaper, orders, self.start.home)

    async def _start_job(self) -> None:
        prologs = self.frame.hooks.scripts(Hook.PROLOG)
        files.remove(files.gate_path(self.job.id))  # of an earlier job with this id
        gate = Gate(self.job.id) if prologs else None
        self.own(*([gate.path] if gate else []))
        live, dead = self._census()
        if self.frame.hooks.scripts(Hook.EPILOG) or dead - (live or set()) or self.job.id in dead:
            self._watcher = self._new_watcher(late=False)
            await first(self._watcher.ready, self._shutdown)
        if self.state:
            await wait_for_epilogs(self.context.reaper, self.state, self.log, self._shutdown)
        if not self.start.listener:
            self._failure = failure(Code.SPAWN, f"cannot listen on {self.start.socket_path}")
        elif self.frame.spec.refusal:
            self._failure = self.frame.spec.refusal
        elif prologs and not self._shutdown.done():
            self._failure = await self._run_prolog()

        if self._failure:
            barred = gate and gate.bar()
            if await self.ctld.fail_job(self.job.id, self._failure):
                return
            if gate and not barred:
                self.log.write(
                    "error", "the job stays Configuring: nothing else keeps its steps from starting"
                )
                return
            self.log.write("error", "reporting Running as a last resort; each step of the job will fail here")
        if self._shutdown.done():
            return
        if gate and not self._failure:
            gate.open()
        self.status = Status.Running
        self.reporter.send(Status.Running)

    async def _run_prolog(self) -> Result | None:
        if not self._system:
            return self.no_cgroup
        self._prolog_ran = True
        if self._watcher:
            self._watcher.tell_prolog_ran()
        env = node_hook_env(self.job, Hook.PROLOG, self._account)
        failed = await Runner(self.context).run(
            self.frame.hooks.scripts(Hook.PROLOG),
            Setting(self._account, container=self._system),
            lambda _: env,
            cancel=self._shutdown,
        )
        return failed.result(self.job.id) if failed else None

    def _census(self) -> tuple[set[int] | None, set[int]]:
        """The jobs with other live supervisors, if that is known, and those that a dead one has left debts in."""
        with suppress(Problem, OSError):
            if self.state:
                return census(self.state)
        return None, set()

    async def _end_job(self, began: float) -> None:
        def left(limit: float) -> float:
            return max(0.0, began + limit - self._loop.time())

        if self.container:
            self.usage = self.container.group.parent.usage()
        logins_stuck = False
        if self._logins:
            ending = asyncio.create_task(self._logins.destroy())
            await first(ending, timeout=max(0.1, left(LOGINS_GONE_BY)))
            logins_stuck = not ending.done() or bool(ending.result())
            ending.cancel()

        epilog = self._epilog()
        live, dead = self._census()
        files.remove_leftovers(self.job.id, os.path.dirname(self.frame.script_path), live)
        if self._watcher or logins_stuck or self.ctld.undelivered or self.job.id in dead:
            if not (self._watcher and self._watcher.alive):
                self._watcher = self._new_watcher(late=True)
            exit_status = self._failure.exit_status if self._failure else None
            farewell = Farewell(
                self._prolog_ran, exit_status, self.ctld.hand_over(), began + EPILOG_CARRIED_AT
            )
            self._watcher.tell(farewell)
            await first(self._watcher.clear, timeout=left(WATCHER_CLEAR_BY))
            if self._watcher.never_started and epilog.scripts:
                self.log.write(
                    "error", "the watcher could not be started, so craned may cut the Epilog short"
                )
                env = {**epilog.env, **epilog_facts(self._prolog_ran, exit_status, self.usage)}
                await Runner(self.context).run(
                    epilog.scripts, setting_for(epilog, self._system), lambda _: env
                )
                await self.ctld.settled()
            elif not self._watcher.clear.done():
                return  # the Epilog may still be in here; the watcher sweeps up when we are gone
        if (system := self._system) and self._prolog_ran | bool(epilog.scripts):
            sweep = asyncio.create_task(kill_all(lambda: system.pids() - {os.getpid()}))
            await first(sweep, timeout=max(0.05, left(SWEPT_BY)))

    def shut_down(self, _: Any) -> Reply:
        if not self._shutdown.done():
            self._shutdown.set_result(self._loop.time())
        return {}

    def adopt(self, request: Any) -> Reply:
        if request.pid <= 0 or request.pid == os.getpid():  # to a cgroup, 0 means the writer
            return {"code": ErrCode.INVALID_PARAM}
        try:
            if self._shutdown.done() or self._failure or not self.container:
                raise CgroupError("the job is not running on this node")
            logins = self._logins = self._logins or self.container.child("user")
            logins.create(self.frame.spec.limits, leaf=True, shared=True)
            logins.adopt(request.pid)
        except CgroupError as error:
            self.log.notice(f"cannot adopt pid {request.pid}: {error}")
            return {"code": ErrCode.CGROUP}
        self.log.write("info", f"adopted pid {request.pid}")
        return {"code": ErrCode.SUCCESS}
