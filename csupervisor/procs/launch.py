"""What a new process is to be, and the code that makes it so between fork and exec.

The order is the contract: join the cgroup, reset what was inherited, become the user, and only then touch
anything that the user named.
"""

import _signal  # `signal` wraps each call in enum lookups, which cost more than the calls here
import errno
import fcntl
import os
import resource
import termios
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from typing import NamedTuple, NoReturn

from ..rules.outcome import NotStarted, Stage
from ..rules.spec import User
from ..rules.text import message
from . import linux, marks

DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"
ALL_SIGNALS = _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP}
INHERITED_FILE_LIMIT = resource.getrlimit(resource.RLIMIT_NOFILE)
REPORT_FD = 3


class File(NamedTuple):
    """A file that the child opens, as its user."""

    path: str
    flags: int


Stream = int | File | None  # one of our descriptors, a file, or /dev/null


class Session(Enum):
    NEW = "new"
    TERMINAL = "terminal"  # a new one, with stdin as its terminal


class Launch(NamedTuple):
    argv: Sequence[str] = ()
    env: Mapping[str, str] = {}
    user: User | None = None  # None stays who we are
    cwd: str = "/"
    streams: tuple[Stream, Stream, Stream] = (None, None, None)
    join: Sequence[str] = ()
    cpu_ids: Sequence[int] = ()
    mark: int = 0
    umask: int = 0o022
    session: Session | int = Session.NEW  # a number is a process group to join, in our session
    preamble: Sequence[tuple[int, bytes]] = ()  # written to those descriptors before the exec
    search: bool = False  # look for argv[0] in PATH
    explain: bool = False  # tell a failure to start on its stderr too
    detached: bool = False  # outlives us
    action: Callable[[], object] | None = None  # run in place of argv


class _Failed(Exception):
    pass


class _Doing:
    """Turns an OSError into a failure of one stage."""

    def __init__(self, stage: Stage, subject: str = "") -> None:
        self.stage, self.subject = stage, subject

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError | ValueError | OverflowError):  # the last two: a NUL, an impossible id
            raise _Failed(NotStarted(self.stage, self.subject, getattr(error, "errno", None) or errno.EINVAL))


def become(launch: Launch, parent: int, report: int, fd_bound: int) -> NoReturn:
    """Run in the child, with all signals blocked. A failure to start is written to `report`."""
    try:
        _arrange_descriptors(launch.streams, report, fd_bound)
        _enter(launch)
        _drop_privileges(launch, parent)
        _open_files(launch.streams)
        for fd, data in launch.preamble:
            with suppress(OSError):
                write_all(fd, data)
        with _Doing(Stage.CHDIR, launch.cwd):
            os.chdir(launch.cwd)
        resource.setrlimit(resource.RLIMIT_NOFILE, INHERITED_FILE_LIMIT)
        if launch.action:
            launch.action()
        elif launch.argv:
            with _Doing(Stage.EXEC, launch.argv[0]):
                _execute(launch)
        os._exit(0)
    except _Failed as failed:
        why: NotStarted = failed.args[0]
        subject = os.fsencode(why.subject)[:1000]
        os.write(REPORT_FD, b"%d,%b,%d,%b" % (os.getpid(), why.stage.encode(), why.errno, subject))
        if launch.explain:
            os.write(2, message(str(why)))
    finally:
        os._exit(126)


def write_all(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(fd, view) :]


def _arrange_descriptors(streams: Sequence[Stream], report: int, fd_bound: int) -> None:
    # Everything else is closed now, not at exec: opening the user's files may block for ever.
    null = os.open(os.devnull, os.O_RDWR)
    sources = [stream if isinstance(stream, int) else null for stream in streams] + [report]
    lifted = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, REPORT_FD + 1) for fd in sources]
    for target, fd in enumerate(lifted):
        os.dup2(fd, target, inheritable=target != REPORT_FD)
    os.closerange(REPORT_FD + 1, max(fd_bound, max(lifted) + 1))


def _write_file(path: str, data: bytes) -> None:
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, data)
    finally:
        os.close(fd)


def _enter(launch: Launch) -> None:
    if launch.mark:
        marks.wear(launch.mark)
    for path in launch.join:
        with _Doing(Stage.CGROUP, path):
            _write_file(path, b"0")
    if launch.cpu_ids:
        with _Doing(Stage.AFFINITY, ",".join(map(str, launch.cpu_ids))):
            os.sched_setaffinity(0, launch.cpu_ids)
    with suppress(OSError):  # lowering it takes a privilege, and then there is no immunity to shed
        _write_file("/proc/self/oom_score_adj", b"0")
    os.umask(launch.umask)
    with _Doing(Stage.TERMINAL):
        if isinstance(launch.session, Session):
            os.setsid()
            _forget_group_signals()
        elif launch.session != os.getpgrp():
            os.setpgid(0, launch.session)
        if launch.session is Session.TERMINAL:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def _forget_group_signals() -> None:
    """A Ctrl-C that came between fork and setsid was meant for our parent, and must not kill an epilog."""
    for number in _signal.sigpending():
        sender = _signal.sigtimedwait([number], 0)
        if sender and sender.si_pid == os.getppid():
            os.kill(os.getpid(), number)


def _drop_privileges(launch: Launch, parent: int) -> None:
    if (user := launch.user) and (os.geteuid() == 0 or os.geteuid() != user.uid):
        with _Doing(Stage.IDENTITY, f"uid {user.uid}"):
            if set(os.getgroups()) != set(
                user.groups
            ):  # refused in a user namespace even if it changes nothing
                os.setgroups(user.groups)
            os.setresgid(user.gid, user.gid, user.gid)
            os.setresuid(user.uid, user.uid, user.uid)
            if os.getresuid() != (user.uid,) * 3 or os.getresgid() != (user.gid,) * 3:
                raise ValueError  # an id of -1 means "unchanged"
    if not launch.detached:
        linux.set_parent_death_signal(_signal.SIGKILL)  # only now: setuid clears it
        if os.getppid() != parent:
            os._exit(126)
    _signal.set_wakeup_fd(-1)
    for number in ALL_SIGNALS:
        if _signal.getsignal(number) != _signal.SIG_DFL:
            _signal.signal(number, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())


def _open_files(streams: Sequence[Stream]) -> None:
    for target in (2, 1, 0):  # stderr first, so that it can tell of the others
        stream = streams[target]
        if target == 1 and isinstance(stream, File) and stream == streams[2]:
            os.dup2(2, 1)
        elif isinstance(stream, File):
            with _Doing(Stage.OPEN, stream.path):
                fd = os.open(stream.path, stream.flags | os.O_NOCTTY, 0o644)
            os.dup2(fd, target)
            os.close(fd)


def _execute(launch: Launch) -> NoReturn:
    """As execvp(3), with the new environment's PATH."""
    name = launch.argv[0]
    paths = [name]
    if launch.search and "/" not in name:
        paths = [os.path.join(place, name) for place in launch.env.get("PATH", DEFAULT_PATH).split(":")]
    code = errno.ENOENT
    for path in paths if name else ():
        try:
            os.execve(path, list(launch.argv), launch.env)
        except OSError as error:
            if error.errno == errno.ENOEXEC and _is_text(path):
                os.execve("/bin/sh", ["/bin/sh", path, *launch.argv[1:]], launch.env)
            if len(paths) == 1 or error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.EACCES):
                raise
            if error.errno == errno.EACCES and os.path.isfile(path):
                code = errno.EACCES
    raise OSError(code, os.strerror(code))


def _is_text(path: str) -> bool:
    with open(path, "rb") as file:
        return b"\0" not in file.readline(256)
