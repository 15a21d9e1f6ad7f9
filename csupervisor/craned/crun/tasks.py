"""The pipes or pty of each task of a crun step, and its exit status after its last output."""

import asyncio
import os
import termios
from functools import partial

from ...engine.streams import Stdio, Streams, input_file, output_file
from ...procs.launch import Session, Stream
from ...rules import patterns
from ...rules.outcome import Code, Result
from ...rules.patterns import Route
from ...rules.spec import StepSpec
from ..setup import Worker
from ..wire.frame import Io
from .inbox import Inbox
from .outbox import Item, Outbox, Type

HOOK_FDS = 8  # so that the tasks which hold the rest can have their epilogs


class ForwardedStreams(Streams):
    def __init__(self, worker: Worker, spec: StepSpec, io: Io, outbox: Outbox, inbox: Inbox) -> None:
        self._spec, self._pty, self._outbox, self._inbox = spec, io.pty, outbox, inbox
        self._reaper, self._tasks, self._total_tasks = worker.reaper, worker.tasks, io.total_tasks
        self._window = io.window
        self._last_words: dict[int, bytes] = {}
        self._forwarded: dict[int, list[bool]] = {}
        plan: dict[int, Stdio] = {}
        for task_id in spec.tasks:
            options = ("", "", "") if io.pty else (io.input, io.output, io.error)
            routes = [self._route(option, task_id) for option in options]
            self._forwarded[task_id] = [route is Route.FORWARD for route in routes]
            stdin = input_file(routes[0]) if isinstance(routes[0], str) else None
            output = partial(output_file, append=io.append)
            stdout, stderr = (output(route) if isinstance(route, str) else None for route in routes[1:])
            plan[task_id] = (stdin, stdout, stdout if routes[2] is Route.NULL else stderr)
        super().__init__(plan, Session.TERMINAL if io.pty else Session.NEW)
        for task_id in (task_id for task_id in spec.tasks if not self._forwarded[task_id][0]):
            inbox.tasks.pop(task_id).close()
        loop = asyncio.get_running_loop()
        self._over = {task_id: loop.create_future() for task_id in spec.tasks}
        self._pumps: dict[int, list[asyncio.Task[None]]] = {task_id: [] for task_id in spec.tasks}
        self._child_ends: list[int] = []
        self._statuses: list[asyncio.Task[None]] = []

    def _route(self, option: str, task_id: int) -> Route | str:
        """A path is a file on this node. crun opens any other file itself."""
        if route := patterns.route(option, task_id, self._total_tasks):
            return route
        is_ours = patterns.is_node_local(option)
        return patterns.expand(option, self._spec, task_id) if is_ours else Route.FORWARD

    def _pump(self, task_id: int, fd: int, type: Type) -> None:
        pump = self._outbox.pump(fd, type, task_id if type is Type.STDOUT else 0, self._over[task_id])
        self._pumps[task_id].append(self._tasks.create_task(pump))

    def open(self, task_id: int) -> Stdio:
        if self._pty:
            return self._open_terminal(task_id)
        stdio: list[Stream] = list(super().open(task_id))
        for number, type in enumerate((None, Type.STDOUT, Type.STDERR)):
            if self._forwarded[task_id][number]:
                read_end, write_end = self._reaper.pipe(self._spec.job.user, leaving=HOOK_FDS)
                stdio[number] = end = write_end if type else read_end
                self._child_ends.append(end)
                if type:
                    self._pump(task_id, read_end, type)
                else:
                    self._inbox.tasks[task_id].attach(write_end)
        return stdio[0], stdio[1], stdio[2]

    def _open_terminal(self, task_id: int) -> Stdio:
        master, slave = os.openpty()
        self._child_ends.append(slave)
        termios.tcsetwinsize(slave, self._window)
        self._pump(task_id, master, Type.STDOUT)
        self._inbox.tasks[task_id].attach(os.dup(master))
        os.fchown(slave, self._spec.job.user.uid, -1)
        os.fchmod(slave, os.fstat(slave).st_mode & 0o620)  # its group is the one that devpts is mounted with
        return slave, slave, slave

    def stderr(self, task_id: int) -> object:
        return self._outbox if self._forwarded[task_id][2] else super().stderr(task_id)

    def say(self, task_id: int, words: bytes, *, at_once: bool = False) -> bool:
        if (forwarded := self._forwarded[task_id][2]) and at_once:
            self._write(task_id, words)
        elif forwarded:
            self._last_words[task_id] = self._last_words.get(task_id, b"") + words
        return forwarded

    def _write(self, task_id: int, words: bytes) -> None:
        where = (Type.STDOUT, task_id) if self._pty else (Type.STDERR, 0)
        self._outbox.write(*where, words.replace(b"\n", b"\r\n") if self._pty else words)

    def spawned(self, task_id: int) -> None:
        while self._child_ends:
            os.close(self._child_ends.pop())

    def finished(self, task_id: int, result: Result) -> None:
        if sink := self._inbox.tasks.get(task_id):
            sink.close()
        self._over[task_id].set_result(None)
        self._statuses.append(self._tasks.create_task(self._send_status(task_id, result)))

    async def _send_status(self, task_id: int, result: Result) -> None:
        await asyncio.gather(*self._pumps.pop(task_id))
        if words := self._last_words.pop(task_id, b""):
            self._write(task_id, words)
        signalled = Code.SIGNAL_BASE < result.code <= Code.TERMINATED
        self._outbox.put(Item(Type.EXIT, task_id, result.exit_status, signalled))

    async def flushed(self) -> None:
        """Wait until the last exit status is in the outbox."""
        await asyncio.gather(*self._statuses)
