"""Where supervisors listen, and removing the sockets and scripts of dead ones."""

import os
import re
import socket
import time
from contextlib import suppress

from ..rules.spec import EXTERN, SOCKETS
from . import files

RUN_DIRECTORY = "/run/csupervisor"
SCRIPTS_SWEPT = f"{RUN_DIRECTORY}/scripts-swept"  # since the boot
BIND_TO_LISTEN_SECONDS = 1
_SOCKET = re.compile(r"/(?:step|job)_([0-9]+)(?:\.([0-9]+))?\.sock$")
_SCRIPT = re.compile(r"/Crane-([0-9]+)\.[0-9]+\.sh$")


def path_of(job_id: int, step_id: int) -> str:
    return f"{SOCKETS}/step_{job_id}.{step_id}.sock"


def script_path(directory: str, job_id: int, step_id: int) -> str:
    return os.path.join(directory, f"Crane-{job_id}.{step_id}.sh")


def flag_path(job_id: int, hook: str) -> str:
    """This file tells `companion` that the job's extern step runs that hook, or else its recovery does."""
    return f"{RUN_DIRECTORY}/job_{job_id}.{hook}"


def steps_of(job_id: int) -> set[int]:
    """Returns the job's steps that have a socket."""
    matches = filter(None, map(_SOCKET.search, _ours_in(SOCKETS)))
    return {int(match[2] or EXTERN) for match in matches if int(match[1]) == job_id}


def remove_dead(live_jobs: set[int] | None, ended_job: int | None, script_dir: str) -> bool:
    """Remove our sockets that nobody listens on, and their steps' scripts. Returns whether there were any.

    Those of `ended_job` are tried and, if `live_jobs` is known, those of all jobs not in it.
    A supervisor that is killed as it starts, or as it waits for craned, leaves one that no ledger names.
    """
    removed = False
    for path in (*_ours_in(SOCKETS), *_ours_in(RUN_DIRECTORY)):
        if not (match := _SOCKET.search(path)):
            continue
        job_id = int(match[1])
        with suppress(OSError):
            over = live_jobs is not None and job_id not in live_jobs
            old = over and abs(time.time() - os.lstat(path).st_mtime) > BIND_TO_LISTEN_SECONDS
            if (job_id == ended_job or old) and _refuses(path):
                os.unlink(path)
                removed = True
                if script_dir:
                    files.remove(script_path(script_dir, job_id, int(match[2] or EXTERN)))
    return removed


def remove_scripts_of_earlier_boots(live_jobs: set[int], script_dir: str) -> None:
    """A script is not worth a sync, so after a power cut no ledger may name it. This looks once in each boot."""
    if os.path.exists(SCRIPTS_SWEPT):
        return
    for path in _ours_in(os.path.realpath(script_dir)):
        # A step has its socket before it has its script, whether the supervisor is ours or upstream's.
        if (
            (match := _SCRIPT.search(path))
            and (job_id := int(match[1])) not in live_jobs
            and not steps_of(job_id)
        ):
            files.remove(path)
    with suppress(OSError):  # we then look again after the next job
        os.mknod(SCRIPTS_SWEPT)


def _ours_in(directory: str) -> list[str]:
    with suppress(OSError):
        if os.lstat(directory).st_uid == os.geteuid():
            return [f"{directory}/{name}" for name in os.listdir(directory)]
    return []


def _refuses(path: str) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        try:
            probe.connect(path)
        except ConnectionRefusedError:
            return True
    return False
