"""Where craned looks for supervisors, and removing the sockets of dead ones. Imported before the handshake."""

import _socket
import os
import time

DIRECTORY = "/tmp/crane"
BIND_TO_LISTEN_SECONDS = 1


def path_of(job_id: int, step_id: int) -> str:
    return f"{DIRECTORY}/step_{job_id}.{step_id}.sock"


def remove_dead(live_jobs: set[int] | None, ended_job: int | None = None) -> list[tuple[int, int]]:
    """Remove our sockets that nobody listens on, and return their job and step ids.

    Those of `ended_job` are tried and, if `live_jobs` is known, those of all jobs not in it.
    A supervisor that is killed as it starts, or as it waits for craned, leaves one that no ledger names.
    """
    removed = []
    try:
        names = os.listdir(DIRECTORY) if os.lstat(DIRECTORY).st_uid == os.geteuid() else []
    except OSError:
        return []
    for name in names:
        job, _, step = name.removeprefix("step_").removesuffix(".sock").partition(".")
        if not (job.isdecimal() and step.isdecimal()):
            continue
        ended, path = int(job) == ended_job, path_of(int(job), int(step))
        if ended or (live_jobs is not None and int(job) not in live_jobs):
            try:
                if (ended or time.time() - os.lstat(path).st_mtime > BIND_TO_LISTEN_SECONDS) and _refuses(
                    path
                ):
                    os.unlink(path)
                    removed.append((int(job), int(step)))
            except OSError:
                continue
    return removed


def _refuses(path: str) -> bool:
    probe = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM | _socket.SOCK_NONBLOCK)
    try:
        probe.connect(path)
    except ConnectionRefusedError:
        return True
    finally:
        probe.close()
    return False
