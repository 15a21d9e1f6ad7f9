"""A compute node with its three peers: sets them up, says what was left behind, and wipes it all."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from . import cgroups, processes
from .cfored import Cfored
from .cranectld import Cranectld
from .craned import Craned
from .job import HOME, Job
from .probes import PROBE, SCRATCH, Gate, Probes
from .waiting import PATIENCE, SLOWDOWN, until

CSUPERVISOR = os.environ.get("CSUPERVISOR_TEST_PROGRAM") or str(Path(sys.executable).with_name("csupervisor"))
CONFIG = Path("/etc/crane/config.yaml")
RUN = Path("/run/csupervisor")


class Node:
    """Only one may be open at a time, since craned's paths and ports are fixed."""

    scratch = SCRATCH  # Anyone may write here.

    def __init__(self, supervisor=CSUPERVISOR, *, keep_template=False):
        """With `keep_template`, the next node of this process starts warm."""
        if not os.path.exists("/run/private-node"):
            raise RuntimeError("the stand-ins run only inside integration/private-node.sh")
        self.craned = Craned(str(supervisor))
        self.cranectld = Cranectld(self.craned)
        self.cfored = Cfored()
        self.seen = Probes()
        self.jobs = []
        self._gates = []
        self._gate_ids = itertools.count()
        self._job_ids = itertools.count(42)
        self._bystanders = []
        self._keep_template = keep_template

    def __enter__(self):
        self._earlier = processes.pids() - {self.template_pid}
        self._homely = set(Path(HOME).iterdir())
        _wipe()
        SCRATCH.mkdir()
        SCRATCH.chmod(0o777)
        self.seen.install()
        CONFIG.write_text("ClusterName: cluster1\nControlMachine: ctld\n")
        for server in (self.craned, self.cranectld, self.cfored):
            server.start()
        self.craned.register()
        return self

    def __exit__(self, *_):
        for job in self.jobs:
            job.thaw()
        spared = self._earlier | ({self.template_pid} if self._keep_template else set())

        def none_left():
            for pid in (pids := processes.pids() - spared):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            cgroups.freeze("", False)
            return not pids

        # The pid namespace is private, so whatever is new in it descends from what this object started.
        until(none_left, "the node's processes to die")
        for process in self._bystanders:
            process.wait()
        for gate in self._gates:
            gate.open()
        for supervisor in self.craned.supervisors:
            supervisor.disconnect()
        for server in (self.craned, self.cranectld, self.cfored):
            server.stop()
        cgroups.destroy("")
        for path in cgroups.transient():
            with suppress(OSError):
                path.rmdir()
        _wipe()
        for path in set(Path(HOME).iterdir()) - self._homely:
            _remove(path)

    @property
    def template_pid(self):
        """None if no template is running."""
        return processes.template()

    def end_template(self):
        """The next step starts cold."""
        if pid := self.template_pid:
            processes.end(pid, signal.SIGTERM)

    def job(self, id=None, **settings):
        """Describes a job, with the fields of `Job`. Nothing runs until its `start`."""
        self.jobs.append(job := Job(self.craned, self.cfored, id or next(self._job_ids), **settings))
        return job

    def place_next_job(self, **settings):
        """As cranectld does once a job's resources are free: starts an extern step, unless the node is drained."""
        return None if self.cranectld.drained else self.job(**settings).start(wait=False)

    def crun(self, frame):
        return self.cfored.crun(frame.job_id, frame.step_id)

    def script(self, name, body, *, header="#!/bin/bash\n", mode=0o755):
        """Writes a script under /etc/crane, or at an absolute `name`, and returns its path."""
        path = Path("/etc/crane", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{header}{body}\n")
        path.chmod(mode)
        return str(path)

    def probed(self, name, body=""):
        """Writes a script that is first `seen` under its name, and then runs `body`."""
        return self.script(f"{name}.sh", f"{PROBE} {name}\n{body}\nexit")

    def gate(self):
        self._gates.append(gate := Gate(next(self._gate_ids)))
        return gate

    def bystander(self, *argv, **popen):
        """Starts a process that is no leftover, such as an ssh login."""
        self._bystanders.append(process := subprocess.Popen(argv, stdin=subprocess.DEVNULL, **popen))
        return process

    def command(self, *arguments, **popen):
        """Runs `csupervisor ARGUMENTS` as an administrator would."""
        argv = [self.craned.program, *map(str, arguments)]
        return subprocess.run(
            argv, env=self.craned.env, capture_output=True, text=True, timeout=PATIENCE, **popen
        )

    def leftovers(self, within=5 * SLOWDOWN):
        """Once every job has ended: what is still there, or was found wrong, since the last call.

        A process gets `within` seconds to go, as a worker may outlive its front. The template may stay.
        """

        def strangers():
            known = {self.template_pid, *(process.pid for process in self._bystanders)}
            return processes.pids() - self._earlier - known

        with suppress(TimeoutError):
            until(lambda: not (strangers() or cgroups.transient()), within=within)
        while self.craned.leaked:
            with suppress(OSError):
                self.craned.leaked.pop(0).rmdir()
        found = [f"process {pid}: {processes.describe(pid)}" for pid in sorted(strangers())]
        found += [f"cgroup {path}" for path in cgroups.transient()]
        found += [f"file {path}" for path in (*RUN.glob("job_*"), *RUN.glob("overflow-*/*"))]
        found += [f"cgroup {path}" for path in cgroups.subtree("") if path.name.startswith("job_")]
        for directory in ("/tmp/crane", "/var/crane/craned/scripts"):
            found += [f"file {path}" for path in Path(directory).glob("*")]
        found += [f"file {path}" for path in Path(HOME).glob(".crane/xauth/.*")]
        for noted in (
            self.craned.strays,
            self.cfored.violations,
            *(s.leftovers for s in self.craned.supervisors),
        ):
            found += noted
            noted.clear()
        return found


def _wipe():
    for path in (SCRATCH, "/tmp/crane", "/var/lib/csupervisor", *RUN.glob("job_*"), *RUN.glob("overflow-*")):
        _remove(Path(path))
    for path in (*Path("/etc/crane").iterdir(), *Path("/var/crane").iterdir()):
        _remove(path)


def _remove(path):
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
