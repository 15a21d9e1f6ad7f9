"""`csupervisor-prolog` and `csupervisor-epilog`, when their shell has had no answer; see `extern.bell`.

The job's extern step does the work; see `extern.companions`. This only tells it when, and keeps craned waiting.
It exits 0 whatever the scripts do, since for anything else craned drains the node with a reason of its own.
It exits 1 if the Epilog could not be run at all.
"""

import _signal
import _socket
import os
import sys
from contextlib import suppress

from ..procs.environ import environment_of
from .start.protocol import RUN_DIRECTORY

SHORT_IDS = range(1, 100)  # craned can lose a variable of up to 15 bytes, such as CRANE_JOB_ID=99
ANY_EPILOG = b"any Epilog\n"  # see `admission`
SHUTTING_DOWN = 128 + _signal.SIGTERM  # recovery leaves the Epilog for the next boot; see `procs.systemd`


def main(words: list[str]) -> int:
    """The words are the shell's mode and hook, and then any that it was given."""
    mode, hook = [*words, ""][:2]
    if hook not in ("Prolog", "Epilog"):
        print(f"csupervisor: {mode} is for csupervisor-prolog and csupervisor-epilog", file=sys.stderr)
        return 2
    if words[2:] or os.geteuid() or not any(name.startswith("CRANE_JOB_") for name in os.environ):
        name, advice = f"csupervisor-{hook.lower()}", "to try your scripts, use `csupervisor run`"
        print(f"{name}: craned runs this as its {hook}, as root and for a job; {advice}", file=sys.stderr)
        return 2
    text = os.environ.get("CRANE_JOB_ID", "")
    job = int(text) if text.isdecimal() and len(text) < 11 else 0
    _remove_fifos(job, hook)
    # An extern step that had the shell's call may have run the scripts since, and taken its flag away.
    flags = (f"{RUN_DIRECTORY}/job_{one}.{hook}" for one in ([job] if job else SHORT_IDS))
    if mode != "--companion-unanswered" and not any(map(os.path.exists, flags)):
        _run_alone(hook, job)
    _signal.signal(_signal.SIGTERM, lambda *_: os._exit(0))  # craned's timeout; the scripts have their own
    if not job:  # the job's first step asks for the Prolog too, and waits for it
        return _wait_for_ending_jobs() if hook == "Epilog" else 0
    if _is_answered(_call(job, b'{"hook": "%b"}\n' % hook.encode())):
        return 0
    return _stand_in(hook, job)


def _stand_in(hook: str, job: int) -> int:
    """The job's extern step is gone."""
    prefix, is_unwritten = f"{RUN_DIRECTORY}/job_{job}", False  # see `sockets`
    for spent in {hook, "Prolog"}:
        _remove_fifos(job, spent)
        try:
            is_unwritten |= os.stat(f"{prefix}.{spent}").st_size > 0  # see `extern.companions`
            os.unlink(f"{prefix}.{spent}")
        except FileNotFoundError:
            continue
    if is_unwritten:
        _run_alone(hook, job)
    return _recover(job) if hook == "Epilog" else 0  # without its extern step, no step of the job can start


def _wait_for_ending_jobs() -> int:
    """craned has lost our job's id. So wait for each job with a short id that is ending."""

    def flagged() -> list[int]:
        return [job for job in SHORT_IDS if os.path.exists(f"{RUN_DIRECTORY}/job_{job}.Epilog")]

    calls = {job: _call(job, ANY_EPILOG) for job in flagged()}  # all at once, or craned's timeout would pass
    unanswered = [job for job, call in calls.items() if not _is_answered(call)]
    dead = [job for job in flagged() if job in unanswered and not _call(job, b"")]
    return max((_stand_in("Epilog", job) for job in dead), default=0)


def _remove_fifos(job: int, hook: str) -> None:
    """Or the plain files that the shell has made, if they went as it opened them."""
    for end in ("answer", "call"):
        with suppress(OSError):
            os.unlink(f"{RUN_DIRECTORY}/job_{job}.{hook}.{end}")


def _run_alone(hook: str, job: int) -> None:
    module = "csupervisor.craned.unclaimed"
    os.execv(sys.executable, [sys.executable, "-I", "-Xutf8", "-m", module, hook, str(job)])


def _recover(job: int) -> int:
    """Wait for recovery to run the Epilog. It is a child that leaves our session, and outlives craned's timeout."""
    argv = [sys.executable, "-I", "-Xutf8", "-m", "csupervisor.craned.recover", "--epilog", str(job)]
    quiet = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in (0, 1, 2)]
    env = environment_of(os.getppid())  # craned's names the state directory, and it passes none of that to us
    _, status = os.waitpid(os.posix_spawn(sys.executable, argv, env, file_actions=quiet), 0)
    return 0 if os.waitstatus_to_exitcode(status) in (0, SHUTTING_DOWN) else 1


def _call(job: int, line: bytes) -> _socket.socket | None:
    """Returns None if the job's extern step is gone."""
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.connect(f"{RUN_DIRECTORY}/job_{job}.sock")
        connection.sendall(line)
    except OSError:
        return None
    return connection


def _is_answered(call: _socket.socket | None) -> bool:
    try:
        return bool(call and call.recv(1))
    except OSError:
        return False
