"""What a supervisor tells `csupervisor stat`, on an abstract socket whose name has its job's id and uid.

It answers root, its own user and the job's, with one JSON value. That has only what is in memory, so a question
costs little; the asker reads the cgroups and /proc.
"""

import asyncio
import json
import os
import re
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from ..procs.linux import peer
from ..rules.devices import gpu_numbers
from ..rules.events import Activity, Observer
from ..rules.hooks import ROOT_HOOKS
from ..rules.spec import JobSpec, StepSpec
from ..rules.text import printable
from ..store import schema

NAME = re.compile(rb" @(csupervisor-stat-([0-9]{1,10})-([0-9]{1,10})-[0-9a-f]+)\n")  # in /proc/net/unix
MOST_WAITS = 20
ANSWER_BYTES = 4 << 20


class Wait(NamedTuple):
    what: str
    seconds: float
    step_id: int | None = None
    output: tuple[str, ...] = ()  # a hook's last lines so far


class StepSight(NamedTuple):
    step_id: int
    name: str
    state: str
    tasks: int
    gpus: str


class Sight(NamedTuple):
    """One supervisor's part of a job."""

    name: str
    user: str
    gpus: str
    state: str = ""  # these two only from the supervisor that owns the job
    seconds: float = 0.0
    cgroup: dict[str, str] | None = None  # the job's
    pids: tuple[int, ...] = ()  # of the job, where it has no cgroup
    front: int = 0  # which is in the job's cgroup, and is ours
    ended_cpu_seconds: float = 0.0  # of processes that have gone, for where no cgroup counts it
    steps: tuple[StepSight, ...] = ()
    waits: tuple[Wait, ...] = ()
    state_dir: str = ""


def sight_of(job: JobSpec) -> Sight:
    return Sight(printable(job.name, 200), printable(job.user.name), gpu_numbers(job.devices))


def step_sight(step: StepSpec, state: str) -> StepSight:
    return StepSight(step.id, printable(step.name, 200), state, len(step.tasks), step.gpus)


class Watch(Observer):
    def __init__(self, state_dir: str) -> None:
        self._state_dir = state_dir
        self._hooks: dict[Activity, None] = {}  # those that are running, oldest first
        self._waits: dict[str, list[float]] = {}  # since when each waiter has waited
        self._listener: socket.socket | None = None

    def began(self, activity: Activity) -> None:
        if activity.hook:
            self._hooks[activity] = None

    def ended(self, activity: Activity) -> None:
        self._hooks.pop(activity, None)

    def wait_began(self, what: str) -> None:
        self._waits.setdefault(what, []).append(time.monotonic())

    def wait_ended(self, what: str) -> None:
        self._waits[what].pop()
        if not self._waits[what]:
            del self._waits[what]

    def open(self, job_id: int, uid: int, look: Callable[[], Sight]) -> None:
        """A job that cannot be looked at runs all the same."""
        with suppress(OSError):
            listener = self._listener = socket.socket(
                socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK
            )
            listener.bind(f"\0csupervisor-stat-{job_id}-{uid}-{os.urandom(8).hex()}")
            listener.listen()
            self._listen(listener, uid, look)

    def _listen(self, listener: socket.socket, uid: int, look: Callable[[], Sight]) -> None:
        if listener is self._listener:
            asyncio.get_running_loop().add_reader(listener, self._answer, listener, uid, look)

    def close(self) -> None:
        if listener := self._listener:
            self._listener = None
            asyncio.get_running_loop().remove_reader(listener)
            listener.close()

    def _answer(self, listener: socket.socket, uid: int, look: Callable[[], Sight]) -> None:
        loop = asyncio.get_running_loop()
        try:
            connection = listener.accept()[0]
        except OSError:  # no descriptor is free, and the question would wake us without end
            loop.remove_reader(listener)
            loop.call_later(1, self._listen, listener, uid, look)
            return
        with connection, suppress(OSError):
            is_administrator = (asker := peer(connection)[1]) in (0, os.geteuid())
            if is_administrator or asker == uid:
                sight = look()._replace(
                    waits=self._what_holds_it(is_administrator), state_dir=self._state_dir
                )
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, ANSWER_BYTES)
                connection.send(json.dumps(schema.dump(sight)).encode(), socket.MSG_DONTWAIT)

    def _what_holds_it(self, is_administrator: bool) -> tuple[Wait, ...]:
        now = time.monotonic()
        waits = [
            Wait(printable(what), now - since[0]) for what, since in islice(self._waits.items(), MOST_WAITS)
        ]
        for hook in islice(self._hooks, MOST_WAITS):
            may_read = is_administrator or hook.hook not in ROOT_HOOKS
            lines = [printable(line, 200) for line in hook.output_so_far()[-5:]] if may_read else []
            waits.append(Wait(hook.title, hook.age, hook.step, tuple(lines)))
        return tuple(waits)
