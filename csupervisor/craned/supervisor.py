"""What the supervisors of the extern step and of ordinary steps have in common: craned's calls, and the front."""

import asyncio
import fcntl
import os
import signal
import socket
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from enum import IntEnum
from typing import Any, NamedTuple

from ..engine.context import Context
from ..engine.owed import File
from ..engine.watch import Sight, Watch, sight_of
from ..procs.offload import NoAnswer
from ..procs.private_base import BaseIsFull
from ..procs.scopes import CgroupScope
from ..procs.syslog import Syslog
from ..procs.waiting import first
from ..rules.events import Observers
from ..rules.lifecycle import Event
from ..rules.outcome import Code, Result, Signalled, Status, failure
from ..rules.spec import Inherited
from ..rules.verdict import NO_ROOM
from ..store.records import Recorder
from ..store.state import state_path
from . import sockets, unreported
from .fronts import Front, SpareFront
from .setup import Worker, find_cgroups, open_ledger
from .wire import rpc
from .wire.frame import Frame
from .wire.reporter import Reporter

POLL_SECONDS = 5  # for the loss of our cgroup, on a kernel without dnotify

Reply = Mapping[str, object]


class ErrCode(IntEnum):
    SUCCESS = 0
    INVALID_PARAM = 52
    CGROUP = 61


class Handshake(NamedTuple):
    """What the handshake hands on."""

    frame: Frame
    front: Front
    spare: SpareFront
    listener: socket.socket | OSError
    presence: socket.socket | None  # an extern step's; see `engine.neighbours`
    inherited: Inherited
    notes: list[str]  # for the log


class Supervisor(ABC):
    """Every call has an answer in every state, and none waits. These are the answers of a step it is not for."""

    def __init__(self, handshake: Handshake, worker: Worker) -> None:
        self.front, self._spare, self.worker, self.log = handshake.front, handshake.spare, worker, worker.log
        frame = handshake.frame._replace(craned=unreported.craned_of(self.front.pid))
        self.frame, self.cgroups = find_cgroups(worker, frame, self.front.pid)
        ids = self.frame.spec.job.id, self.frame.spec.id
        self.reporter = Reporter(self.frame.craned_socket, *ids, self.log, worker.tasks)
        self._recorder: Recorder | None = None
        self._unrecorded_drains: list[str] = []
        self.socket, self.no_socket = File.just_made(sockets.path_of(*ids)), None
        if isinstance(error := handshake.listener, OSError):
            self.no_socket = failure(Code.SPAWN, f"cannot listen on {self.socket.path}: {error}")
            self.drain_if_sick(self.no_socket.reason, error)
        self.is_over = False  # its last report is on its way
        # Once this is set, craned is told nothing more.
        self.lost: asyncio.Future[Event] = asyncio.get_running_loop().create_future()
        self.front.died.add_done_callback(lambda _: self.lose_craned("the front was killed"))
        if self.cgroups.step:
            self._notice_removal_of(self.cgroups.step)
        self.watch = Watch(state_path(None, os.environ))
        self.watch.open(ids[0], self.frame.spec.job.user.uid, self.sight)

    def sight(self) -> Sight:
        """Returns its part of the job, for `csupervisor stat`."""
        paths = self.cgroups.job.group.paths if self.cgroups.job and not self.cgroups.job.lost else None
        return sight_of(self.frame.spec.job)._replace(cgroup=paths, front=self.front.pid)

    @property
    @abstractmethod
    def status(self) -> Status:
        """What craned has been told, or is being told, until the step is over."""

    @abstractmethod
    async def work(self) -> None:
        """Play the step, from its first report until nothing more is owed."""

    def drain_if_sick(self, reason: str, error: Exception) -> None:
        """A step has failed for something of our own. Unless that will pass by itself, no job can start here."""
        cause = error.outcome if isinstance(error, NoAnswer) else error
        if getattr(cause, "errno", None) in NO_ROOM or isinstance(cause, Signalled | BaseIsFull):
            self.log.notice(reason)
        else:
            hearers = Observers(self.log, Syslog(self.frame.spec.job.id), self.worker.ctld)
            hearers.drain(reason := f"no job can start: {reason}")
            self._unrecorded_drains.append(reason)
            self._record_drains()

    def _record_drains(self) -> None:
        while self._recorder and self._unrecorded_drains:
            self._recorder.drain(self._unrecorded_drains.pop())

    def open_ledger(self, *sockets: File, presence: socket.socket | None = None) -> tuple[Context, Recorder]:
        """Begin the step's ledger and its record, once its user is known."""
        own = [self.socket, *sockets]
        context, self._recorder = open_ledger(
            self.worker, self.frame, self.cgroups, own, self.watch, presence
        )
        self._record_drains()
        return context, self._recorder

    def lose_craned(self, why: str) -> None:
        """craned no longer hears this step, and may kill its front."""
        self._spare.start(self.worker)
        self._lose(Event.FRONT_LOST, why)

    @property
    def only_the_front_died(self) -> bool:
        """craned may then know nothing of it. Had it given the step up, it would have removed its socket."""
        return self.lost.done() and self.front.died.done() and self.socket.is_there()

    def left_alone(self, connected_for: float) -> None:  # noqa: B027
        """The last connection to our socket has closed, after so many seconds."""

    def _lose(self, event: Event, why: str) -> None:
        if not self.lost.done():
            self.log.write("error", f"{why}; ending what is left, and running what is owed")
            self.lost.set_result(event)

    def _notice_removal_of(self, step: CgroupScope) -> None:
        """craned gives a job up by removing its cgroups, without a word to us."""

        def look(again: bool = False) -> None:
            if not self.is_over and step.child("system").lost:
                self._lose(Event.CGROUP_LOST, "craned has removed the step's cgroup")
            elif again:
                asyncio.get_running_loop().call_later(POLL_SECONDS, look, True)

        self.worker.reaper.signals.handle(signal.SIGIO, lambda _: look())
        try:  # not inotify, of which root has only 128 for the whole node
            fd = os.open(step.group.directory, os.O_RDONLY | os.O_DIRECTORY)
            fcntl.fcntl(fd, fcntl.F_NOTIFY, fcntl.DN_DELETE | fcntl.DN_MULTISHOT)
        except OSError:
            return look(again=True)
        look()

    async def report(self, result: Result | None) -> None:
        """Send the last report, if there is one. craned kills the front 2 s after it."""
        self.is_over = True
        if result and not self.lost.done():
            line = f"ended {result.status.name}, code {int(result.code)} {result.reason}"
            self.log.write("info", line.rstrip())
            await first(self.reporter.send(Status.Completing, result), self.lost)

    def leave(self, *, unfinished: bool = False) -> None:
        """Have done with craned."""
        if unfinished or self.worker.ctld.delivering:
            self._spare.start(self.worker)
        self.is_over = True
        self.reporter.stop()
        self.socket.remove()
        self.front.release()

    def methods(self) -> dict[str, rpc.Method]:
        methods: dict[str, rpc.Method] = {
            "ExecuteStep": ("Empty", "Code", self.execute),
            "TerminateStep": ("Terminate", "Ok", self.terminate),
            "ChangeStepTimeConstraint": ("TimeConstraint", "Ok", self.change_time),
            "ShutdownSupervisor": ("Empty", "Empty", self.shut_down),
            "MigrateSshProcToCgroup": ("Migrate", "Code", self.adopt),
            "CheckStatus": ("Empty", "StatusReply", self.check_status),
            "QueryEnvMap": ("Empty", "EnvReply", self.query_env),
            "ReceivePmixPort": ("PmixPorts", "Ok", self.receive_ports),
            "Warn": ("Warning", "Ok", self.warn),
        }
        return {f"{rpc.SUPERVISOR}/{name}": method for name, method in methods.items()}

    def execute(self, _: Any) -> Reply:
        return {"code": ErrCode.INVALID_PARAM}

    def terminate(self, _: Any) -> Reply:
        return {"ok": True}

    def change_time(self, _: Any) -> Reply:
        return {"ok": True}

    def adopt(self, _: Any) -> Reply:
        return {"code": ErrCode.INVALID_PARAM}

    def receive_ports(self, _: Any) -> Reply:
        return {"ok": False}

    def warn(self, _: Any) -> Reply:
        return {"ok": False}

    @abstractmethod
    def shut_down(self, _: Any) -> Reply: ...

    def check_status(self, _: Any) -> Reply:
        # A restarted craned passes on a status that is ahead of cranectld's. Our report would then be a
        # second one, which cranectld takes for the step's end.
        status = Status.Configuring if self.reporter.unheard is self.status else self.status
        spec = self.frame.spec
        ids = {"job_id": spec.job.id, "step_id": spec.id, "supervisor_pid": self.front.pid}
        return {"ok": True, "status": Status.Completing if self.is_over else status, **ids}

    def query_env(self, _: Any) -> Reply:
        return env_reply(self.frame.spec.env)


def env_reply(variables: Mapping[str, str]) -> Reply:
    env = []
    for name, value in variables.items():
        with suppress(UnicodeError):  # craned would refuse the whole reply
            env.append({"name": name.encode(), "value": value.encode()})
    return {"ok": True, "env": env}
