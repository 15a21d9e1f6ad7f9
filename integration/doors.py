"""One job of alice's under RunInJob, played the same way through `run`, cbatch or crun.

Scripts have the functions of `tests.harness`. Set a door's attributes, then `play`, or `start` and `finish`.
"""

import json
import os
import shlex
import signal
from pathlib import Path
from typing import NamedTuple

import pytest

from .local import MIB
from .standins import HOME, SLOWDOWN, V2, cgroups, resources, until
from .standins.node import CONFIG

JOB = 42
TIMEOUT = 2 * SLOWDOWN  # Long enough for a hook to start.
ALL = ["run", "batch", "crun"]


def through(*names):
    """Runs a test through these doors, in place of `run` and `batch`."""
    return pytest.mark.parametrize("door", names, indirect=True)


class Ended(NamedTuple):
    status: str
    stdout: str
    stderr: str

    @property
    def lines(self):
        """Ours, on the job's stderr."""
        return [line for line in self.stderr.splitlines() if line.startswith("csupervisor: ")]


class Door:
    def __init__(self, site):
        self.site = site
        self.env = {}  # of craned, or of `run`'s caller
        self.wrapper = []  # a command that sets up that process
        self._hooks = {}
        self._section = ""

    def settings(self, **keys):
        """Those of the config's Csupervisor section."""
        self._section = "Csupervisor:\n" + "".join(f"  {key}: {value}\n" for key, value in keys.items())

    def hooks(self, **bodies):
        """By the config's keys, and `task_prolog` and `task_epilog` for the user's own."""
        self._hooks |= {key: str(self.site.script(body, f"{key}.sh")) for key, body in bodies.items()}

    def play(self, body="true", **limits):
        self.start(body, **limits)
        return self.finish()

    @property
    def notes(self):
        return self.site.notes

    def _own_hooks(self):
        return {key: path for key, path in self._hooks.items() if key.islower()}


class Run(Door):
    local = True

    def start(self, body="true", *, memory=256, cpus=None, tasks=1, seconds=3600, cwd=HOME):
        site = self.site
        site.configure(
            self._section, PrologFlags="RunInJob", **{k: v for k, v in self._hooks.items() if not k.islower()}
        )
        flags = [f"--{key.replace('_', '-')}={path}" for key, path in self._own_hooks().items()]
        flags += [f"--job-id={JOB}", "--user=alice", f"--mem={memory}", f"-n{tasks}", f"--chdir={cwd}"]
        flags += [f"--time={seconds // 3600}:{seconds // 60 % 60}:{seconds % 60}"]
        flags += [f"--cgroup-root={site.tree.path}", *([f"-c{cpus}"] if cpus else [])]
        site.wrapper = self.wrapper
        self.process = site.start("run", *flags, "--", site.script(body), env=self.env)
        site.wrapper = []

    def cancel(self):
        self.process.signal(signal.SIGTERM)

    def finish(self):
        done = self.process.wait()
        assert self.site.tree.below() == []
        return Ended(self.site.show(JOB)["status"], done.stdout, done.stderr)

    @property
    def drains(self):
        return self.site.node()["reasons"]

    @property
    def state(self):
        return self.site.state

    def cgroup(self, controller="memory"):
        return self.site.tree.directory(controller) / f"crane/job_{JOB}"

    def command(self, *words):
        return self.site.call(*words).status

    def json(self, *words):
        return self.site.call(*words, "--json").json()


class Batch(Door):
    local = False
    state = Path("/var/lib/csupervisor")

    def __init__(self, site, node):
        super().__init__(site)
        self.node = node
        self.step = None

    def start(self, body="true", *, memory=256, cpus=None, tasks=1, seconds=3600, cwd=HOME):
        node = self.node
        node.craned.env |= self.env
        if self._section:
            CONFIG.write_text(CONFIG.read_text().partition("Csupervisor:")[0] + self._section)
        if self.wrapper:
            node.end_template()  # which stands for another craned
            command = shlex.join([*self.wrapper, node.craned.program])
            node.craned.program = node.script("wrapped", f'exec {command} "$@"')
        keys = {"Prolog": "prologs", "Epilog": "epilogs"}
        keys |= {"TaskProlog": "task_prologs", "TaskEpilog": "task_epilogs"}
        hooks = {keys[key]: [path] for key, path in self._hooks.items() if key in keys}
        self.job = job = node.job(JOB, res=resources(cpus, memory * MIB), **hooks).start(wait=False)
        until(lambda: job.extern.reports or node.cranectld.statuses, "the Prolog's end")
        if job.extern.sequence == ["Running"]:
            spec = {"time_limit": {"seconds": seconds}, "cwd": cwd, **self._own_hooks()}
            self.step = job.launch(self._frame(self.site.script(body), tasks, spec))

    def _frame(self, script, tasks, spec):
        assert tasks == 1
        return self.job.batch(f"exec {script}", stdout=f"{HOME}/out", stderr=f"{HOME}/err", **spec)

    def _streams(self):
        return [
            path.read_bytes() if path.exists() else b"" for path in (Path(HOME, "out"), Path(HOME, "err"))
        ]

    def cancel(self):
        self.step.terminate()

    def finish(self):
        """After a failed Prolog there is no step, and so no stderr. The reason that cranectld hears stands in."""
        if self.step:
            status, _ = self.step.finish()
            self.job.end()
            ended = Ended(status, *(os.fsdecode(bytes(stream)) for stream in self._streams()))
        else:
            status, _ = self.job.end()
            ended = Ended(status, "", f"csupervisor: {self.node.cranectld.calls[-1].reason}\n")
        assert self.node.leftovers(within=15 * SLOWDOWN) == []
        assert "Traceback" not in self.node.craned.output + ended.stderr
        return ended

    @property
    def drains(self):
        return self.node.cranectld.drains

    def cgroup(self, controller="memory"):
        return cgroups.directory(self.job.cgroup, controller)

    def command(self, *words):
        return self.node.command(*words).returncode

    def json(self, *words):
        return json.loads(self.node.command(*words, "--json").stdout)


class Crun(Batch):
    def _frame(self, script, tasks, spec):
        return self.job.crun(str(script), tasks=tasks, **spec)

    def _streams(self):
        crun = self.node.crun(self.step.frame)
        return b"".join(crun.stdout[task] for task in sorted(crun.stdout)), crun.stderr


def where(controller="memory"):
    """A shell word for the cgroup that a script is in."""
    return f"$(sed -nE 's/^[0-9]+:{'' if V2 else f'(.*,)?{controller}(,.*)?'}://p' /proc/$$/cgroup)"
