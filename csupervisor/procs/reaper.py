"""The one place that forks and the one that waits.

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

from ..rules.outcome import Exited, NotStarted, Outcome, Signalled, Stage
from ..rules.spec import User
from . import linux, marks
from .inheritance import ALL_SIGNALS
from .launch import Launch, become
from .signals import Signals

FDS_PER_HOOK = 2
OWN_FDS = 16  # kept free, so that we can always hear a cancel and act on it
_STAGES = {stage.encode(): stage for stage in Stage}


class Child:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.ended: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()

    @property
    def live(self) -> set[int]:
        """Its pid while that is still ours to signal."""
        return set() if self.ended.done() else {self.pid}


class Reaper:
    def __init__(self, owner: int) -> None:
        self.marks = marks.Marks(owner)
        linux.set_subreaper(1)
        linux.reset_reserved_signals()
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        self._fd_limit, self._turns = limit, asyncio.Lock()
        # Hooks wait their turn rather than run us out of descriptors.
        self.hook_slots = asyncio.Semaphore(max(1, (limit - 32) // (2 * FDS_PER_HOOK)))
        self._children: dict[int, Child] = {}
        self._failures: dict[int, NotStarted] = {}
        # All children report a failure to start here, so a running task costs no descriptor. Unlike a pipe,
        # a socket cannot be opened as /dev/fd/3 by an output path.
        self._reports, self._report_end = (
            end.detach() for end in socket.socketpair(type=socket.SOCK_SEQPACKET)
        )
        os.set_blocking(self._reports, False)
        asyncio.get_running_loop().add_reader(self._reports, self._read_reports)
        self.signals = Signals()
        self.signals.handle(signal.SIGCHLD, lambda _: self.reap())

    async def turn(self) -> None:
        """Await this before a piece of work that every task of a wide step has at once, so that calls get through."""
        async with self._turns:
            await asyncio.sleep(0)

    def pipe(self, user: User | None, *, leaving: int = 0) -> tuple[int, int]:
        """A pipe for a child, if that is `leaving` so many descriptors for others."""
        ends = os.pipe()
        if max(ends) >= self._fd_limit - OWN_FDS - leaving:
            for end in ends:
                os.close(end)
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        if user and user.uid != os.geteuid():  # /dev/stdout is opened anew, with a check of the pipe's owner
            with suppress(OSError):
                os.fchown(ends[0], user.uid, user.gid)
        return ends

    def spawn(self, launch: Launch) -> Child:
        """Start a process. This never raises or waits: failing to start is one of the outcomes."""
        parent = os.getpid()
        mask = _signal.pthread_sigmask(signal.SIG_BLOCK, ALL_SIGNALS)
        try:
            # Above every open descriptor. Closing up to the file limit is slow without close_range(2).
            bound = int(linux.own_status(b"FDSize"))
            pid = os.fork()
            if pid == 0:
                become(launch, parent, self._report_end, bound)
        except OSError as error:
            return unborn(error)
        finally:
            _signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        child = self._children[pid] = Child(pid)
        return child

    def orphans(self) -> set[int]:
        """Our children that we did not start."""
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
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = reaped[0], os.waitstatus_to_exitcode(reaped[1])
                if child := self._children.pop(pid, None):
                    if status:
                        self._read_reports()
                    outcome = Signalled(-status) if status < 0 else Exited(status)
                    child.ended.set_result(self._failures.pop(pid, outcome))


def unborn(error: OSError) -> Child:
    """A child that could not be forked."""
    child = Child(0)
    child.ended.set_result(NotStarted(Stage.FORK, "", error.errno or 0))
    return child
