"""Starting a child through the packages' C program, `package/native` at the top of the repository.

A fork copies the interpreter's page tables, and both sides then fault their pages in again. posix_spawn(3) does
neither. A launch that the program cannot make, and every launch under pip, is left to a fork.
"""

import fcntl
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain, count

from . import inheritance, linux
from .launch import (
    REPORT_FD,
    Launch,
    Session,
    files_to_open,
    has_other_groups,
    paths_to_try,
    user_to_become,
    write_all,
)

PROGRAM = os.path.join(os.path.dirname(__file__), "csupervisor")
COMMAND = b"csupervisor-new"  # the name that it gives itself
SESSIONS = {Session.NEW: -1, Session.TERMINAL: -2}
IDS = range((1 << 32) - 1)


def _open_program() -> int | None:
    """It is never one of the three streams, which our caller may have closed."""
    with suppress(OSError), open(PROGRAM, "rb", buffering=0) as file:
        return fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, REPORT_FD)
    return None


# It is held from the import on, so that an upgrade cannot give this release's words to the next one's program.
_program = _open_program()


def is_present() -> bool:
    return _program is not None


def spawn(launch: Launch, report: int) -> int | None:
    """Returns the child's pid, or None if there is no child. A fork then meets the same fault, and names it."""
    needs_python = launch.action or launch.last_look or (launch.user and launch.user.confinement.private)
    if _program is None or not (launch.is_native_helper or (launch.argv and not needs_python)):
        return None
    try:
        description = linux.memory_file("launch")  # not arguments, which every user could read
        try:
            write_all(description, _describe(launch))
            streams = {n: stream for n, stream in enumerate(launch.streams) if isinstance(stream, int)}
            wanted = {**streams, REPORT_FD: report, **launch.pass_fds}
            top = max(wanted) + 1
            moves = _moves({**wanted, top: description, top + 1: _program})
            # The user database may need our variables. The launch's own must not reach a program of root's.
            title, env = ("helper", os.environ) if launch.is_native_helper else ("starting", {})
            argv = [f"csupervisor: {title}", "--launch-fd", str(top)]
            path, blocked = f"/proc/self/fd/{top + 1}", inheritance.ALL_SIGNALS
            return os.posix_spawn(path, argv, env, file_actions=moves, setsigmask=blocked)
        finally:
            os.close(description)
    except (OSError, ValueError):
        return None


def is_before_exec(pid: int) -> bool:
    """Returns whether a live child has not yet run the program of its launch."""
    if linux.is_before_exec(pid):  # first, since it may be just about to become the C program
        return True
    if _program is None:
        return False
    try:
        return os.readlink(f"/proc/{pid}/exe") == os.readlink(f"/proc/self/fd/{_program}")
    except PermissionError:  # it has become a user, and we lack CAP_SYS_PTRACE
        return linux.command_of(pid) == COMMAND
    except OSError:
        return False


def _moves(wanted: dict[int, int]) -> list[tuple[int | str, ...]]:
    """Returns the file actions that put each of our descriptors in its place. One's place may be another's number."""
    free = (fd for fd in count(max(wanted) + 1) if fd not in wanted.values())
    lifted = dict(zip(wanted, free, strict=False))
    moves: list[tuple[int | str, ...]] = []
    moves += ((os.POSIX_SPAWN_DUP2, wanted[place], lifted[place]) for place in wanted)
    for place in range(max(wanted) + 1):
        if place in lifted:
            moves.append((os.POSIX_SPAWN_DUP2, lifted[place], place))
        elif place < REPORT_FD:
            moves.append((os.POSIX_SPAWN_OPEN, place, os.devnull, os.O_RDWR, 0))
        else:
            moves.append((os.POSIX_SPAWN_CLOSE, place))
    return moves


def _listed(rows: Sequence[Iterable[object]]) -> list[object]:
    return [len(rows), *chain.from_iterable(rows)]


def _commas(numbers: Iterable[int]) -> str:
    return ",".join(map(str, numbers))


def _identity(launch: Launch) -> list[object]:
    if not (user := user_to_become(launch)):
        return [""]
    if not all(number in IDS for number in (user.uid, user.gid, *user.groups)):
        raise ValueError("an impossible id")
    groups = [len(user.groups), *user.groups] if has_other_groups(user) else [-1]
    return [f"uid {user.uid}", user.uid, user.gid, *groups]


def _describe(launch: Launch) -> bytes:
    """Returns the launch as `launch.c` reads it. The comments name the functions there."""
    if "" in launch.env or "=" in "".join(launch.env):
        raise ValueError("an impossible name for a variable")
    inherited, site = launch.inherited, launch.user.confinement.limits if launch.user else ()
    paths, env = paths_to_try(launch), [f"{name}={value}" for name, value in launch.env.items()]
    argv = [launch.title, *launch.argv[1:]] if launch.title else launch.argv
    session = SESSIONS[launch.session] if isinstance(launch.session, Session) else launch.session
    limits = [(*limit, "") for limit in inheritance.limits_beside(inherited, site)]
    preamble = b"".join(data for _, data in launch.preamble)
    files = [(fd, file.flags, file.path) if file else (fd, -1, "") for fd, file in files_to_open(launch)]
    cpus = () if launch.cpu_ids else inherited.cpus
    nice = "" if inherited.nice is None else inherited.nice
    words = [
        *(launch.argv[0] if launch.argv else "", launch.cwd),  # launch
        *(len(paths), *paths, len(argv), *argv, len(env), *env),
        *(launch.mark, len(launch.join), *launch.join, _commas(launch.cpu_ids)),  # enter
        *(launch.oom_score, inherited.umask),
        session,  # take_session
        *_listed([(limit.resource, limit.hard, limit) for limit in site]),  # allow_limits
        *_identity(launch),  # become_user
        0 if launch.detached else os.getpid(),  # die_with_parent
        *(len(launch.ignored_signals), *launch.ignored_signals),  # reset_signals
        *_listed(files),  # open_files
        *(len(preamble), *_listed([(fd, len(data)) for fd, data in launch.preamble])),  # write_preamble
        *(_commas(cpus), nice, *_listed([*limits, *((*limit, limit) for limit in site)])),  # apply_inherited
        *(launch.version or (-1, 0)),  # check_version
    ]
    text = os.fsencode("\0".join(map(str, words)) + "\0")
    if text.count(b"\0") != len(words):
        raise ValueError("a NUL in a word")
    return text + preamble
