"""The Prolog and Epilog that craned runs by itself, without RunInJob."""

import os
import signal
import subprocess
import threading
import time
from contextlib import suppress

from .waiting import SLOWDOWN


class Chain:
    """One script, with no arguments and only the job's variables, as the leader of a process group."""

    def __init__(self, job, path):
        env = dict(job.extern.frame.env)
        (pool := job.craned.pool).acquire()
        self.process = subprocess.Popen([path], env=env, cwd="/", stdin=subprocess.DEVNULL, process_group=0)
        threading.Thread(target=lambda: (self.process.wait(), pool.release()), daemon=True).start()

    @classmethod
    def epilog(cls, job, path):
        """craned runs it once the extern step is gone, and removes the job's cgroup afterwards: `job.end()`."""
        job.extern.free()
        return cls(job, path)

    @property
    def running(self):
        return self.process.poll() is None

    def succeeded(self, timeout=60):
        """If not, craned drains the node with "Prolog failed" or "Epilog failed"."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout * SLOWDOWN)
        if self.running:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGTERM)
                time.sleep(0.01 * SLOWDOWN)
                os.killpg(self.process.pid, signal.SIGKILL)
        return self.process.wait() == 0
