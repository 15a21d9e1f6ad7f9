"""A job through `run` or `alloc`."""

import json
import os
import shlex
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from ..standins import HOME, V2, until
from ..standins.node import CONFIG
from . import scripts
from .plan import CPU, EPILOGS, MEMORY, PROLOGS, RUN, TMPFS, USER_HOOKS
from .trial import FIFO, LONGEST_JOB, STATE, Trial

STDERR = Path("/var/crane/stderr")
PLACE = ["--cgroup-root", "/sys/fs/cgroup"] if V2 else []


class LocalTrial(Trial):
    record = None  # what `show` says after a crash

    def _start(self, *arguments):
        with STDERR.open("ab") as stderr:
            return subprocess.Popen(
                [self.node.craned.program, *arguments],
                cwd=HOME,
                env=self.node.craned.env | {"SOAK_STEP": "1"},
                umask=self.plan.umask,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=stderr,
                start_new_session=True,
            )

    def _wait(self, process):
        until(lambda: process.poll() is not None, f"csupervisor {process.args[1]} to exit", LONGEST_JOB)
        return process.returncode

    def _step_arguments(self, step):
        words = ["-n", str(len(step.tasks)), *["-v"] * self.plan.verbose]
        words += [f"--{hook}={path}" for hook in USER_HOOKS for path in self.listed(hook)]
        if step.kind == "overrun-memory" or self.plan.hostility in (MEMORY, TMPFS):
            words += ["--mem", f"{scripts.SMALL_MEMORY >> 20}M"]
        words += ["-c", str(scripts.SMALL_CPU)] * (self.plan.hostility == CPU)
        words += ["-t", "0:0:1"] * (step.kind == "overstay")
        task = self.node.script(f"task-{step.number}", scripts.tasks(step, FIFO))
        return [*words, "-o", self.output(step), "--", task]

    def play(self):
        plan = self.plan
        hooks = {h: self.listed(h) for h in PROLOGS + EPILOGS if h not in USER_HOOKS and self.listed(h)}
        flags = {"PrologFlags": plan.flags} if plan.flags else {}
        CONFIG.write_text(json.dumps({"JobLifecycleHook": hooks | flags}))
        if plan.door == RUN:
            rest = self._step_arguments(plan.steps[0])
        else:
            run = [self.node.craned.program, "run"]
            commands = {step.number: shlex.join(run + self._step_arguments(step)) for step in plan.steps}
            rest = ["--", self.node.script("command", scripts.allocation(plan, commands, FIFO))]
        self._process = self._start(plan.door, "--user", "alice", "-J", self.name, *PLACE, *rest)
        self.witness.note("start", "job")
        self.results[0] = self._wait(self._process)

    def strike(self, fault):
        if fault.kind == "kill-client":
            self._kill_client(fault.step)
        elif self._process.poll() is None:
            self.mark_struck()
            self._process.send_signal(fault.signal if fault.kind == "cancel" else signal.SIGKILL)
            if fault.kind == "cancel" and fault.twice:
                time.sleep(fault.delay)
                self._process.send_signal(fault.signal)

    def _kill_client(self, step):
        witness = self.witness
        witness.wait(lambda: witness.find("spawn", "step", step) or witness.find("over", "job"))
        if (spawned := witness.find("spawn", "step", step)) and not witness.find("result", "step", step):
            self.mark_struck()
            with suppress(ProcessLookupError):
                os.kill(int(witness.lines[spawned[0]].detail), signal.SIGKILL)

    def settle(self):
        if self.crashed:
            self.look_for_exposure()
            self._recover(self.plan.fault)
        self.wait_for_supervisors()

    def collect(self):
        self.texts["stderr"] = STDERR.read_text(errors="replace")
        with suppress(FileNotFoundError):
            self.drains = [
                reason["text"] for reason in json.loads((STATE / "node.json").read_text())["reasons"]
            ]
        if self.drains:
            self.node.command("node", "resume", check=True)

    def _recover(self, fault):
        CONFIG.write_text("{}")  # what is owed must not come from today's config
        if fault.twice:
            seen, first = len(self.witness.lines) + 1, self._start("recover")
            self.witness.wait(lambda: len(self.witness.lines) > seen, fault.amount * 0.3 * scripts.STRETCH**2)
            first.kill()
            first.wait()
        self.witness.note("recover", "job")
        self._wait(self._start(*(["run", *PLACE, "--", "true"] if fault.recovery == "run" else ["recover"])))
        listed = json.loads(self.node.command("show", "--list", "--json", check=True).stdout)
        self.record = next((job for job in listed if job["name"].startswith(f"soak-{self.plan.seed}-")), None)
