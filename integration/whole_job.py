"""One job with every hook, played to its end whatever goes wrong on the way, and the promises that it must keep.

Its task leaves a process behind and exits 3, so any success is a false one.
"""

import io
import json
import traceback
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import NamedTuple

from tests.harness import Done

from .local import local_site
from .standins import CSUPERVISOR, HOME, SUCCESS, Node, processes, until
from .standins.chains import Chain
from .standins.node import CONFIG

JOB = 142
OUTPUT = Path(HOME, "whole-job.out")
DOORS = ["run", "RunInJob", "companions"]
OWES = {  # in running order
    "CrunProlog": [],
    "CranectldProlog": ["Epilog", "CranectldEpilog"],
    "Prolog": ["Epilog", "CranectldEpilog"],
    "TaskProlog": ["TaskEpilog", "CrunEpilog"],
    "task_prolog": ["task_epilog"],
    "task": ["task_epilog", "TaskEpilog", "CrunEpilog", "Epilog", "CranectldEpilog"],
}
EXPORTS = {"Prolog": "FROM_ROOT", "TaskProlog": "FROM_SITE", "task_prolog": "FROM_USER"}
TOLD = {"Epilog": "CRANE_JOB_EXIT_CODE", "TaskEpilog": "CRANE_TASK_EXIT_CODE"}


class Ended(NamedTuple):
    code: int | None  # None if there is no result
    failed: bool
    reason: str


class Door:
    """Each script adds a line to `notes`: its name, the exports that it sees, and the status that it is told."""

    def __init__(self, directory):
        self.directory = directory
        (directory / "notes").touch()
        (directory / "notes").chmod(0o666)
        self.endings = {"task": "sleep 200 & exit 3"}  # the last line of each script

    def script(self, name, path=None):
        lines = ["#!/bin/sh", *(["#CHOOK --directives"] if name == "Prolog" else [])]
        words = [name, *(f"${variable}" for variable in [*EXPORTS.values(), TOLD.get(name)] if variable)]
        lines += [f"echo {' '.join(words)} >>{self.directory}/notes"]
        lines += [f"echo export {EXPORTS[name]}={name}"] if name in EXPORTS else []
        path = path or self.directory / name
        path.parent.mkdir(exist_ok=True)
        path.write_text("\n".join([*lines, self.endings.get(name, ""), ""]))
        path.chmod(0o755)
        return str(path)

    @property
    def notes(self):
        return [line.split() for line in (self.directory / "notes").read_text().splitlines()]

    def forget_notes(self):
        (self.directory / "notes").write_text("")

    def owed_files(self):
        return sorted(path.name for path in self.state.glob("owed/*"))

    def json(self, *words):
        done = self.command(*words, "--json")
        assert done.status == 0, done.stderr
        return json.loads(done.stdout)


class Run(Door):
    hooks = (*OWES, *OWES["task"])

    def __init__(self, site):
        super().__init__(site.directory)
        self.site, self.state, self._earlier = site, site.state, processes.pids()

    def play(self, job_id=JOB):
        site = self.site
        site.configure(PrologFlags="RunInJob", **{k: self.script(k) for k in self.hooks if not k.islower()})
        flags = [f"--{key.replace('_', '-')}={self.script(key)}" for key in ("task_prolog", "task_epilog")]
        flags += [f"--job-id={job_id}", "--user=alice", "--mem=256", f"--cgroup-root={site.tree.path}"]
        done = self.command("run", *flags, f"--output={site.directory}/out", "--", self.script("task"))
        assert done.status >= 0, "the supervisor died"
        return Ended(done.status, done.status != 0, "\n".join(done.messages))

    def next_job_runs(self):
        empty = self.site.write("no-hooks.yaml", "")
        done = self.command("run", "-C", empty, f"--cgroup-root={self.site.tree.path}", "--", "true")
        return (done.status, done.messages) == (0, [])

    def command(self, *words):
        return self.site.call(*words)

    def drains(self):
        return self.json("node")["reasons"]

    def resume(self):
        assert self.command("node", "resume").status == 0

    def leftovers(self):
        found = [f"process {processes.describe(pid)}" for pid in processes.pids() - self._earlier]
        return found + [f"cgroup {name}" for name in self.site.tree.below() if name != "crane"]

    def close(self):
        for pid in processes.pids() - self._earlier:  # the pid namespace is private
            processes.end(pid)


class Craned(Door):
    hooks = ("Prolog", "TaskProlog", "task_prolog", "task", "task_epilog", "TaskEpilog", "Epilog")
    state = Path("/var/lib/csupervisor")

    def __init__(self, node, companions):
        super().__init__(node.scratch)
        self.node, self._companions, self._config = node, companions, CONFIG.read_text()
        node.craned.finds_workers = False

    def play(self, job_id=JOB):
        hooks = {"task_prologs": [self.script("TaskProlog")], "task_epilogs": [self.script("TaskEpilog")]}
        if self._companions:
            names = f"  Prolog: {CSUPERVISOR}-prolog\n  Epilog: {CSUPERVISOR}-epilog\n"
            CONFIG.write_text(f"{self._config}JobLifecycleHook:\n{names}")
            for name in ("Prolog", "Epilog"):
                self.script(name, CONFIG.with_name(f"{name.lower()}.d") / "50")
        else:
            hooks |= {"prologs": [self.script("Prolog")], "epilogs": [self.script("Epilog")]}
        job = self.node.job(job_id, **hooks)
        own = {key: self.script(key) for key in ("task_prolog", "task_epilog")}
        frame = job.batch(f"exec {self.script('task')}", stdout=str(OUTPUT), **own)
        ended = self._play(job, frame, self._companions)
        CONFIG.write_text(self._config)
        return ended

    def _play(self, job, frame, companions):
        def heard():
            return [call for call in self.node.cranectld.calls if getattr(call, "job_id", 0) == job.id]

        OUTPUT.unlink(missing_ok=True)
        try:
            job.start(wait=False)
        except RuntimeError:  # it answered that it is not ready
            job.drop()
            return Ended(None, True, self.node.craned.output)
        until(lambda: job.extern.reports or heard() or job.extern.exited_at, "the extern step's status")
        if job.extern.sequence == ["Running"]:
            if companions:
                _see_out(Chain(job, f"{CSUPERVISOR}-prolog"))
            ended = self._step(job, frame)
        else:
            status = until(heard, "cranectld to hear of the failure")[0]
            ended = Ended(status.exit_code, status.exit_code != 0, status.reason)
        if not job.extern.socket.exists():  # so craned cannot shut it down
            job.extern.wait_for_exit()
        if companions:
            _see_out(Chain.epilog(job, f"{CSUPERVISOR}-epilog"))
        job.end()
        return ended

    def _step(self, job, frame):
        step = job.start_step(frame, wait=False)
        until(lambda: step.reports or step.exited_at, "the step's status")
        if step.socket.exists() and step.sequence == ["Starting"]:
            assert step.execute() == SUCCESS, "craned would requeue the job"
        status, code = step.finish()
        output = OUTPUT.read_text() if OUTPUT.exists() else ""
        assert "Traceback" not in output, output
        return Ended(code, status == "Failed", step.reports[-1].reason or output)

    def next_job_runs(self):
        job = self.node.job(self.node.jobs[-1].id + 1)
        return self._play(job, job.batch("true", stdout=str(OUTPUT)), False)[:2] == (0, False)

    def command(self, *words):
        done = self.node.command(*words)
        print(f"$ csupervisor {' '.join(map(str, words))}: {done.returncode}\n{done.stderr}")
        assert "Traceback" not in done.stderr, done.stderr
        return Done(done.returncode, done.stdout, done.stderr)

    def drains(self):
        return self.node.cranectld.drains

    def resume(self):
        self.node.cranectld.drained = False
        self.node.cranectld.calls.clear()

    def leftovers(self):
        return self.node.leftovers() + ["a traceback"] * ("Traceback" in self._logs())

    def _logs(self):
        logs = sorted({step.log for step in self.node.craned.supervisors if step.log.is_file()})
        return self.node.craned.output + "".join(f"--- {log}\n{log.read_text()}" for log in logs)

    def close(self):
        print(self._logs())


def _see_out(companion):
    until(lambda: not companion.running, f"{Path(companion.process.args[0]).name} to return")
    assert companion.succeeded(), "a companion failed, so craned would drain the node"


@contextmanager
def opened(name):
    """One of `DOORS`, on a node that has seen no job."""
    with local_site() if name == "run" else Node(keep_template=True) as place:
        door = Run(place) if name == "run" else Craned(place, name == "companions")
        try:
            yield door
        finally:
            print(*map(" ".join, door.notes), sep="\n")
            door.close()


def owed_by(door, notes):
    """The epilogs that are owed once these scripts have begun."""
    return {epilog for name, *_ in notes for epilog in OWES.get(name, ()) if epilog in door.hooks}


def exported(notes):
    """The prologs that have ended, as another script has begun since."""
    begun = [name for name, *_ in notes if name in OWES]
    return set(begun[:-1]) & set(EXPORTS)


class Faults:
    """Goes on after a point that fails, so that one run names them all."""

    def __init__(self):
        self._found = []

    @contextmanager
    def at(self, point):
        output = io.StringIO()
        try:
            with redirect_stdout(output):
                yield
        except Exception as error:
            self._found.append(f"{point}: {str(error).partition(chr(10))[0][:300] or repr(error)}")
            print(f"===== {point}\n{traceback.format_exc(limit=-2)}{output.getvalue()}")

    def check(self):
        advice = "To play one, set CSUPERVISOR_TEST_POINT to its name."
        assert not self._found, "\n".join([advice, *self._found])
