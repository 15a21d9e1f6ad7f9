"""What the supervisors of the extern step and of ordinary steps have in common."""

import asyncio
import os
import socket
import traceback
from abc import ABC, abstractmethod
from collections.abc import Mapping
from enum import IntEnum
from typing import Any

import cgroup
from cgroup import CgroupError, Usage

from ..engine.context import Context, open_state
from ..procs.containment import CgroupContainer
from ..procs.linux import boot_id
from ..procs.reaper import Reaper
from ..rules.errors import Problem
from ..rules.events import Observers
from ..rules.outcome import Code, Result, Status, failure
from ..store.ledger import HEAD, Head, Ledger, leftover
from ..store.records import Recorder
from ..store.state import State
from . import devices, files
from .handshake import Start
from .log import Log
from .wire import rpc
from .wire.ctld import Ctld
from .wire.frame import decode
from .wire.reporter import Reporter

SERVICE = "/crane.grpc.supervisor.Supervisor"
# On v1 a job's processes share one cpuset, which has no step or task level.
STEP_CONTROLLERS = ("memory", "freezer", "cpu", "cpuacct", "devices", "blkio", "pids")

Reply = Mapping[str, object]


class ErrCode(IntEnum):
    SUCCESS = 0
    INVALID_PARAM = 52
    CGROUP = 61


class Supervisor(ABC):
    """Every call has an answer in every state, and none waits. These are the answers of a step it is not for."""

    def __init__(self, start: Start) -> None:
        self.start = start
        self.frame = frame = decode(start)
        start.frame = start.step = b""
        self.log = Log(frame.node.log)
        asyncio.get_running_loop().set_exception_handler(self._log_stray_error)
        for note in start.notes:
            self.log.notice(note)
        self.status = Status.Configuring
        self.usage = Usage()
        self.reporter = Reporter(start.craned_socket, start.job_id, start.step_id, self.log)

        group = cgroup.locate(start.step_cgroup, STEP_CONTROLLERS)
        cpuset = cgroup.locate(frame.cpuset_cgroup, ["cpuset"]) if frame.cpuset_cgroup else None
        self.container = CgroupContainer(group, cpuset if cgroup.version() == 1 else None) if group else None
        self.no_cgroup = failure(Code.CGROUP, f"craned's cgroup {start.step_cgroup} does not exist")
        try:
            if group:
                devices.confine(group)
        except CgroupError as error:  # then nothing may run in it
            self.container, self.no_cgroup = None, failure(Code.CGROUP, str(error))
        self.job = frame.spec.job._replace(cgroup=group.parent.directory if group else None)

        self.state: State | None = None
        ledger = Ledger(None, self.job.id, 0, self.log)
        try:
            state = open_state(None, os.environ)
            ledger = Ledger.begin(state, self.job.id, self.log)
            self.state = state
        except Problem as problem:
            self.log.notice(f"{problem}; this step keeps no record")
        self.recorder = Recorder.begin(self.state, self.job, str(start.step_id), self.log)
        reaper = Reaper()
        self.ctld = Ctld(reaper, frame.node, self.log)
        self.context = Context(reaper, Observers(self.log, self.recorder, ledger, self.ctld), ledger)
        self._files = [start.socket_path] if start.listener else []

    def own(self, *paths: str) -> None:
        """Write down our cgroup and files, for whoever clears up if we are killed."""
        self._files += paths
        ledger, group = self.context.ledger, self.container.group if self.container else None
        head = Head(
            job=self.job,
            boot=boot_id(),
            families=(ledger.family,),
            under_craned=True,
            cgroup=group.paths if group else {},
            inodes=tuple(group.inodes() if group else ()),
            record=self.recorder.file,
            files=tuple(found for path in self._files for found in leftover(path)),
        )
        ledger.try_put(HEAD, head)

    def _log_stray_error(self, _: object, details: dict[str, Any]) -> None:
        self.log.write("error", f"internal error: {details['message']}: {details.get('exception')!r}")

    @classmethod
    async def serve(cls, start: Start) -> int:
        self = cls(start)
        self.log.write("info", f"supervising step {start.job_id}.{start.step_id} of uid {self.job.user.uid}")
        try:
            if start.listener:
                await rpc.serve(socket.socket(fileno=start.listener.detach()), self._methods())
            result = await self.work()
        except Exception as error:  # craned must hear of the end all the same
            for line in traceback.format_tb(error.__traceback__):
                self.log.write("error", line)
            result = failure(Code.SPAWN, f"internal error: {error!r}")
        await self._finish(result)
        return 0

    async def _finish(self, result: Result | None) -> None:
        """Report last: craned kills us 2 s after the report."""
        self.status = Status.Completing
        for path in self._files:
            if path != self.start.socket_path:
                files.remove(path)
        self.recorder.finish(result or Result(Status.Cancelled, 0, 0, "it was never started"), self.usage)
        self.context.ledger.close()
        if result:
            self.log.write(
                "info", f"ended {result.status.name}, code {int(result.code)} {result.reason}".rstrip()
            )
            await self.reporter.send(Status.Completing, result)
            await self.after_report()
        if self.start.listener:
            files.remove(self.start.socket_path)
        self.recorder.prune()

    @abstractmethod
    async def work(self) -> Result | None:
        """The step, from its first report to its result. None ends it with no report."""

    async def after_report(self) -> None:  # noqa: B027 (most have nothing to do)
        """Has well under craned's 2 s."""

    def _methods(self) -> dict[str, rpc.Method]:
        methods: dict[str, rpc.Method] = {
            "ExecuteStep": ("Empty", "Code", self.execute),
            "TerminateStep": ("Terminate", "Ok", self.terminate),
            "ChangeStepTimeConstraint": ("TimeConstraint", "Ok", self.change_time),
            "ShutdownSupervisor": ("Empty", "Empty", self.shut_down),
            "MigrateSshProcToCgroup": ("Migrate", "Code", self.adopt),
            "CheckStatus": ("Empty", "StatusReply", self._check_status),
            "QueryEnvMap": ("Empty", "EnvReply", self._query_env),
            "ReceivePmixPort": ("Empty", "Ok", lambda _: {"ok": False}),
        }
        return {f"{SERVICE}/{name}": method for name, method in methods.items()}

    def execute(self, _: Any) -> Reply:
        return {"code": ErrCode.INVALID_PARAM}

    def terminate(self, _: Any) -> Reply:
        return {"ok": True}

    def change_time(self, _: Any) -> Reply:
        return {"ok": True}

    def adopt(self, _: Any) -> Reply:
        return {"code": ErrCode.INVALID_PARAM}

    @abstractmethod
    def shut_down(self, _: Any) -> Reply: ...

    def _check_status(self, _: Any) -> Reply:
        # A restarted craned passes on a status that is ahead of cranectld's. Our report would then be a
        # second one, which cranectld takes for the step's end.
        held_back = self.status is not Status.Completing and self.reporter.unheard is self.status
        ids = {"job_id": self.start.job_id, "step_id": self.start.step_id, "supervisor_pid": os.getpid()}
        return {"ok": True, "status": Status.Configuring if held_back else self.status, **ids}

    def _query_env(self, _: Any) -> Reply:
        env = []
        for name, value in self.frame.spec.env.items():
            try:
                env.append({"name": name.encode(), "value": value.encode()})
            except UnicodeError:  # craned would refuse the whole reply
                continue
        return {"ok": True, "env": env}
