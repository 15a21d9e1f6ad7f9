"""`csupervisor-prolog` and `csupervisor-epilog`, which craned runs as its Prolog and Epilog.

The job's extern step does the work; see `extern.companions`. This only tells it when, and keeps craned waiting.
It exits 0 whatever the scripts do: for anything else craned would drain the node, with a reason of its own.
It runs twice for each job, so it imports next to nothing.
"""

import _signal
import _socket
import os
import sys

from .start.protocol import RUN_DIRECTORY


def main(hook: str) -> int:
    job = os.environ.get("CRANE_JOB_ID", "")
    if sys.argv[1:] or os.geteuid() or not (job.isdecimal() and len(job) < 11):
        name, advice = os.path.basename(sys.argv[0]), "to try your scripts, use `csupervisor run`"
        print(
            f"{name}: craned runs this as its {hook}: as root, with CRANE_JOB_ID; {advice}", file=sys.stderr
        )
        return 2
    prefix = f"{RUN_DIRECTORY}/job_{int(job)}"  # see `sockets`
    if not os.path.exists(f"{prefix}.{hook}"):
        os.execv(sys.executable, [sys.executable, "-I", "-Xutf8", "-m", "csupervisor.craned.unclaimed", hook])
    _signal.signal(_signal.SIGTERM, lambda *_: os._exit(0))  # craned's timeout; the scripts have their own
    if not _call(f"{prefix}.sock", hook):
        for spent in {hook, "Prolog"}:
            try:
                os.unlink(f"{prefix}.{spent}")
            except FileNotFoundError:
                continue
    return 0


def _call(path: str, hook: str) -> bool:
    """False if the supervisor is gone. No step of the job can start then, and the Epilog is recovery's."""
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.connect(path)
        connection.sendall(b'{"hook": "%b"}\n' % hook.encode())
        return bool(connection.recv(1))
    except OSError:
        return False
    finally:
        connection.close()
