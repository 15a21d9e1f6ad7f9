"""The one place that starts children and the one that waits.

We are a subreaper with a single waitpid loop. Anything else that waited, `subprocess` above all, could take
a status from it or lose one to it.
"""

import _signal
import asyncio
import errno
import os
import resource
import signal
import socket
from contextlib import suppress
from typing import Any

from ..rules.outcome import Exited, NotStarted, Outcome, Signalled, Stage
from ..rules.spec import User
from . import linux, marks, native
from .ending import send
from .inheritance import ALL_SIGNALS
from .launch import Launch, become
from .signals import Signals
from .waiting import Backoff, first

# A child that has not yet run its program, as while it opens a FIFO or is frozen, may hold a copy of our pages.
MOST_UNSTARTED, UNSTARTED_MEMORY = 512, 4 << 20
FORK_SLACK = 4 << 20  # what a child may add to our pages before its program starts
FDS_PER_HOOK = 2
OWN_FDS = 16  # kept free, so that we can always hear a cancel and act on it
_STAGES = {stage.encode(): stage for stage in Stage}


class Child:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.ended: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self.peak_resident = 0  # bytes, of it or of a descendant that it waited for, whichever was largest

    @property
    def live(self) -> set[int]:
        """Its pid while that is still ours to signal."""
        return set() if self.ended.done() else {self.pid}

    async def end_within(self, seconds: float | None, cancel: asyncio.Future[Any] | None = None) -> None:
        """Wait for it, and kill it if the time runs out or the cancel comes first."""
        try:
            await first(self.ended, cancel, timeout=seconds)
        finally:
            send(self.live, signal.SIGKILL)


class Reaper:
    def __init__(self, owner: int) -> None:
        self.marks = marks.Marks(owner)
        linux.set_subreaper(1)
        linux.reset_reserved_signals()
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        self.fd_limit, self._turns, self._forks = limit, asyncio.Lock(), asyncio.Lock()
        self._unstarted: set[int] = set()  # as far as we have looked
        # Hooks wait their turn rather than run us out of descriptors.
        self.hook_slots = asyncio.Semaphore(max(1, (limit - 32) // (2 * FDS_PER_HOOK)))
        self._children: dict[int, Child] = {}
        self._failures: dict[int, NotStarted] = {}
        # All children report a failure to start here, so a running task costs no descriptor. Unlike a pipe,
        # a socket cannot be opened as /dev/fd/3 by an output path.
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._reports, self._report_end = ours.detach(), theirs.detach()
        os.set_blocking(self._reports, False)
        asyncio.get_running_loop().add_reader(self._reports, self._read_reports)
        self.signals = Signals()
        self.signals.handle(signal.SIGCHLD, lambda _: self.reap())

    async def turn(self) -> None:
        """Await this before a piece of work that every task of a wide step has at once, so that calls get through."""
        async with self._turns:
            await asyncio.sleep(0)

    async def turn_to_fork(self) -> None:
        """Take a turn, once there is memory for another child."""
        async with self._forks:
            async for _ in Backoff(longest=0.5):
                if len(self._unstarted) < MOST_UNSTARTED:
                    break
                self._unstarted = set(filter(native.is_before_exec, self._unstarted))
            await self.turn()

    def pipe(self, user: User | None, *, leaving: int = 0) -> tuple[int, int]:
        """Make a pipe for a child, if that is `leaving` so many descriptors for others."""
        ends = os.pipe()
        if max(ends) >= self.fd_limit - OWN_FDS - leaving:
            for end in ends:
                os.close(end)
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        if user and user.uid != os.geteuid():  # /dev/stdout is opened anew, with a check of the pipe's owner
            with suppress(OSError):
                os.fchown(ends[0], user.uid, user.gid)
        return ends

    def spawn(self, launch: Launch) -> Child:
        """Start a process. This never raises or waits: failing to start is one of the outcomes."""
        try:
            pid = native.spawn(launch, self._report_end) or self._fork(launch)
        except OSError as error:
            return unborn(error)
        self._unstarted.add(pid)
        child = self._children[pid] = Child(pid)
        return child

    def _fork(self, launch: Launch) -> int:
        parent = os.getpid()
        mask = _signal.pthread_sigmask(signal.SIG_BLOCK, ALL_SIGNALS)
        try:
            # Above every open descriptor. Closing up to the file limit is slow without close_range(2).
            bound = int(linux.own_status(b"FDSize"))
            if (pid := os.fork()) == 0:
                become(launch, parent, self._report_end, bound)
            return pid
        finally:
            _signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def orphans(self) -> set[int]:
        """Returns our children that we did not start."""
        try:
            with open(f"/proc/self/task/{os.getpid()}/children", "rb") as file:
                children = set(map(int, file.read().split()))
        except OSError:  # not every kernel has that file
            children = marks.children_of(os.getpid())
        return children - self._children.keys()

    def _read_reports(self) -> None:
        with suppress(BlockingIOError):
            while True:
                pid, stage, code, subject = os.read(self._reports, 4096).split(b",", 3)
                self._failures[int(pid)] = NotStarted(_STAGES[stage], os.fsdecode(subject), int(code))

    def reap(self) -> None:
        with suppress(ChildProcessError):
            while (reaped := os.wait4(-1, os.WNOHANG))[0]:
                pid, status = reaped[0], os.waitstatus_to_exitcode(reaped[1])
                self._unstarted.discard(pid)
                if child := self._children.pop(pid, None):
                    if status:
                        self._read_reports()
                    child.peak_resident = reaped[2].ru_maxrss << 10
                    outcome = Signalled(-status) if status < 0 else Exited(status)
                    child.ended.set_result(self._failures.pop(pid, outcome))


def if_measurable(peak_resident: int) -> int | None:
    """The kernel counts our memory, in which a child begins, and that hides any smaller peak."""
    return peak_resident if peak_resident > (int(linux.own_status(b"VmHWM")) << 10) + FORK_SLACK else None


def unborn(error: OSError) -> Child:
    """Returns a child that could not be forked."""
    child = Child(0)
    child.ended.set_result(NotStarted(Stage.FORK, "", error.errno or 0))
    return child
