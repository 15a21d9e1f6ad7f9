"""What a new process is to be, and the code that makes it so between fork and exec.

The order is the contract: join the cgroup and the job's namespaces, reset what was inherited, become the user, and
only then touch anything that the user named. In the packages, `native` has a C program do the same for most launches.
"""

import _signal
import errno
import fcntl
import os
import resource
import termios
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from enum import Enum
from itertools import pairwise
from typing import NamedTuple, NoReturn

from ..rules.outcome import Stage
from ..rules.settings import Rlimit
from ..rules.spec import Inherited, User
from . import inheritance, linux, marks, passage

DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"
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
    inherited: Inherited = Inherited()
    # The program's size and mtime in ns. If it has others, the launch fails with ESTALE.
    version: tuple[int, int] | None = None
    pass_fds: Mapping[int, int] = {}  # its descriptors from 4 up, and ours for each
    session: Session | int = Session.NEW  # a number is a process group to join, in our session
    preamble: Sequence[tuple[int, bytes]] = ()  # written to those descriptors before the exec
    search: bool = False  # look for argv[0] in PATH
    detached: bool = False  # outlives us
    title: str = ""  # what `ps` shows in place of argv[0]
    oom_score: int = 0
    ignored_signals: Sequence[int] = ()
    action: Callable[[], object] | None = None  # run in place of argv
    is_native_helper: bool = False  # with no argv: the C program's helper runs in place of `action`
    last_look: "Callable[[Launch], Launch] | None" = None  # run as the user, just before the exec


@contextmanager
def _doing(stage: Stage, subject: str = "") -> Iterator[None]:
    """An error in this block is reported as a failure of that stage, and ends the child."""
    try:
        yield
    except (OSError, ValueError, OverflowError) as error:  # the last two: a NUL, an impossible id
        code, named = getattr(error, "errno", None) or errno.EINVAL, os.fsencode(subject)[:1000]
        os.write(REPORT_FD, b"%d,%b,%d,%b" % (os.getpid(), stage.encode(), code, named))
        os._exit(126)


def become(launch: Launch, parent: int, report: int, fd_bound: int) -> NoReturn:
    """Run in the child, with all signals blocked. A failure to start is written to `report`."""
    try:
        _arrange_descriptors(launch, report, fd_bound)
        _enter(launch)
        site_limits = _confine(launch, launch.user) if launch.user else ()
        _drop_privileges(launch, parent)
        _open_files(launch)
        for fd, data in launch.preamble:
            with suppress(OSError):
                write_all(fd, data)
        with _doing(Stage.CHDIR, launch.cwd):
            os.chdir(launch.cwd)
        inheritance.apply(launch.inherited, pinned=bool(launch.cpu_ids), site=site_limits)
        for limit in site_limits:
            with _doing(Stage.LIMIT, str(limit)):
                resource.setrlimit(limit.resource, (limit.soft, limit.hard))
        if launch.action:
            launch.action()
        elif launch.argv:
            with _doing(Stage.EXEC, launch.argv[0]):
                _execute(launch.last_look(launch) if launch.last_look else launch)
        os._exit(0)
    finally:
        os._exit(126)


def write_all(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(fd, view) :]


def _arrange_descriptors(launch: Launch, report: int, bound: int) -> None:
    """Everything else is closed now, not at exec: opening the user's files may block for ever."""
    wanted = {n: s for n, s in enumerate(launch.streams) if isinstance(s, int)}
    wanted |= {REPORT_FD: report, **launch.pass_fds}
    kept = sorted({-1, *wanted.values(), bound})
    for below, above in pairwise(kept):  # first of all, since our parent may have had none to spare
        if above > below + 1:
            os.closerange(below + 1, above)
    null, top = os.open(os.devnull, os.O_RDWR), max(wanted) + 1
    sources = {0: null, 1: null, 2: null} | wanted
    lifted = {target: fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, top) for target, fd in sources.items()}
    os.closerange(0, top)
    for target, fd in lifted.items():
        os.dup2(fd, target, inheritable=target != REPORT_FD)
    os.closerange(top, max(bound, max(lifted.values()) + 1))


def _enter(launch: Launch) -> None:
    if launch.mark:
        marks.set_own(launch.mark)
    for path in launch.join:
        with _doing(Stage.CGROUP, path):
            linux.write_file(path, b"0")
    if launch.cpu_ids:
        with _doing(Stage.AFFINITY, ",".join(map(str, launch.cpu_ids))):
            os.sched_setaffinity(0, launch.cpu_ids)
    inheritance.set_oom_score(launch.oom_score)
    os.umask(launch.inherited.umask)
    with _doing(Stage.TERMINAL):
        if isinstance(launch.session, Session):
            os.setsid()
            _forget_group_signals()
        elif launch.session != os.getpgrp():
            os.setpgid(0, launch.session)
        if launch.session is Session.TERMINAL:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def _confine(launch: Launch, user: User) -> Sequence[Rlimit]:
    """Do what needs our privileges. Returns the limits that are to be set last, when they can hinder only the user."""
    private, limits = user.confinement
    for limit in limits:
        with _doing(Stage.LIMIT, str(limit)):
            inheritance.allow(limit)
    if private:
        with _doing(Stage.PRIVATE):
            files = (stream.path for stream in launch.streams if isinstance(stream, File))
            passage.enter(private, user, [launch.cwd, *launch.argv[:1], *files])
    return limits


def _forget_group_signals() -> None:
    """A Ctrl-C that came between fork and setsid was meant for our parent, and must not kill an epilog."""
    for number in _signal.sigpending():
        sender = _signal.sigtimedwait([number], 0)
        if sender and sender.si_pid == os.getppid():
            os.kill(os.getpid(), number)


def user_to_become(launch: Launch) -> User | None:
    return user if (user := launch.user) and (os.geteuid() == 0 or os.geteuid() != user.uid) else None


def has_other_groups(user: User) -> bool:
    """Only then are they set, since a user namespace refuses even a needless call."""
    return set(os.getgroups()) != set(user.groups)


def _drop_privileges(launch: Launch, parent: int) -> None:
    if user := user_to_become(launch):
        with _doing(Stage.IDENTITY, f"uid {user.uid}"):
            if has_other_groups(user):
                os.setgroups(user.groups)
            os.setresgid(user.gid, user.gid, user.gid)
            os.setresuid(user.uid, user.uid, user.uid)
            if os.getresuid() != (user.uid,) * 3 or os.getresgid() != (user.gid,) * 3:
                raise ValueError  # an id of -1 means "unchanged"
    if not launch.detached:
        linux.set_parent_death_signal(_signal.SIGKILL)  # only now: setuid clears it
        if os.getppid() != parent:
            os._exit(126)
    inheritance.reset_signals(launch.ignored_signals)


def files_to_open(launch: Launch) -> list[tuple[int, File | None]]:
    """Returns each with its descriptor. stderr is first, so that it can tell of the others; None is the same again."""
    files = [(fd, stream) for fd in (2, 1, 0) if isinstance(stream := launch.streams[fd], File)]
    return [(fd, None if fd == 1 and file == launch.streams[2] else file) for fd, file in files]


def _open_files(launch: Launch) -> None:
    for target, file in files_to_open(launch):
        if file:
            with _doing(Stage.OPEN, file.path):
                fd = os.open(file.path, file.flags | os.O_NOCTTY, 0o644)
            os.dup2(fd, target)
            os.close(fd)
        else:
            os.dup2(2, target)


def paths_to_try(launch: Launch) -> list[str]:
    """Returns where its program may be, by the new environment's PATH."""
    if not (launch.argv and (name := launch.argv[0])):
        return []
    if launch.search and "/" not in name:
        return [os.path.join(place, name) for place in launch.env.get("PATH", DEFAULT_PATH).split(":")]
    return [name]


def _execute(launch: Launch) -> NoReturn:
    """Do as execvp(3) does."""
    name, *arguments = launch.argv
    if launch.version and ((found := os.stat(name)).st_size, found.st_mtime_ns) != launch.version:
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
    paths, code = paths_to_try(launch), errno.ENOENT
    for path in paths:
        try:
            os.execve(path, [launch.title or name, *arguments], launch.env)
        except OSError as error:
            if error.errno == errno.ENOEXEC and _is_text(path):
                os.execve("/bin/sh", ["/bin/sh", path, *arguments], launch.env)
            if len(paths) == 1 or error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.EACCES):
                raise
            if error.errno == errno.EACCES and os.path.isfile(path):
                code = errno.EACCES
    raise OSError(code, os.strerror(code))


def _is_text(path: str) -> bool:
    with open(path, "rb") as file:
        return b"\0" not in file.readline(256)
