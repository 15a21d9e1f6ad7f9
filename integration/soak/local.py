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
from . import STATE, scripts, search
from .plan import CPU, DISKS, EPILOGS, MEMORY, PROLOGS, RUN, TMPFS, USER_HOOKS
from .trial import LONGEST_JOB, OTHER_STATE, Trial

PLACE = ["--cgroup-root", "/sys/fs/cgroup"] if V2 else []


class LocalTrial(Trial):
    record = None  # what `show` says after a crash

    def __init__(self, plan, scene):
        if plan.number:
            self.config = CONFIG.parent / f"neighbour-{plan.number}" / CONFIG.name
        super().__init__(plan, scene)
        self.program, self.place = scene.program, PLACE
        self._stderr = Path(f"/var/crane/stderr-{plan.number}")
        self._env = self.node.craned.env | {"SOAK_STEP": "1"}
        if plan.number:
            self._env["CSUPERVISOR_CONFIG"] = str(self.config)
        if plan.door == RUN and plan.steps[0].kill_on_bad_exit:
            self._env["CRANE_KILL_ON_BAD_EXIT"] = "1"
        if plan.own_state:
            self._env["CSUPERVISOR_STATE_DIR"] = str(OTHER_STATE)

    def _start(self, *arguments, program=None):
        with self._stderr.open("ab") as stderr:
            return subprocess.Popen(
                [program or self.scene.program, *arguments],
                cwd=HOME,
                env=self._env,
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
        task = self.node.script(f"{self.plan.number}-task-{step.number}", scripts.tasks(self.plan, step))
        return [*words, "-o", self.output(step), "--", task]

    def _inner_run(self, step):
        variable = "CRANE_KILL_ON_BAD_EXIT=1 " if step.kill_on_bad_exit else ""
        return variable + shlex.join([self.scene.program, "run", *self._step_arguments(step)])

    def play(self):
        plan = self.plan
        hooks = {h: self.listed(h) for h in PROLOGS + EPILOGS if h not in USER_HOOKS and self.listed(h)}
        hooks |= {"PrologFlags": plan.flags} if plan.flags else {}
        hooks |= {f"{side}Timeout": seconds for side, seconds in self.timeouts.items()}
        self.config.parent.mkdir(exist_ok=True)
        settings = {"Csupervisor": self.section} if self.section else {}
        self.config.write_text(json.dumps({"JobLifecycleHook": hooks} | settings))
        if plan.door == RUN:
            rest = self._step_arguments(plan.steps[0])
        else:
            commands = {step.number: self._inner_run(step) for step in plan.steps}
            rest = ["--", self.node.script("command", scripts.allocation(plan, commands))]
        self.witness.note("launch", "job")
        options = ["--user", plan.user, "-J", self.name, *self.place]
        self._process = self._start(plan.door, *options, *rest, program=self.program)
        self.witness.note("start", "job")
        self.results[0] = self._wait(self._process)

    def strike(self, fault):
        if fault.kind == "kill-client":
            self._kill_client(fault.moment.step)
        elif self._process.poll() is None:
            self.mark_struck()
            self._process.send_signal(fault.signal if fault.kind == "cancel" else signal.SIGKILL)
            if fault.kind == "cancel" and fault.twice:
                self.may_be_hastened = True
                time.sleep(fault.moment.delay)
                self._process.send_signal(fault.signal)

    def _kill_client(self, step):
        witness = self.witness
        witness.wait(lambda: witness.find("spawn", "step", step) or witness.find("over", "job"))
        if (spawned := witness.find("spawn", "step", step)) and not witness.find("result", "step", step):
            self.mark_struck()
            with suppress(ProcessLookupError):
                os.kill(int(witness[spawned[0]].detail), signal.SIGKILL)

    def see_out(self):
        if not self.crashed:
            return
        self.scene.exposed += search.exposure()
        fault, lines = self.plan.fault, self.scene.minutes.lines
        self.config.write_text("{}")  # what is owed must not come from today's config
        if fault.twice:
            seen, first = len(lines) + 1, self._start("recover")
            self.witness.wait(lambda: len(lines) > seen, fault.amount * 0.3 * scripts.STRETCH**2)
            first.kill()
            first.wait()
        self.witness.note("recover", "job")
        self._wait(self._start(*(["run", *PLACE, "--", "true"] if fault.recovery == "run" else ["recover"])))

    def settle(self):
        if self.crashed:
            listed = json.loads(self.node.command("show", "--list", "--json", check=True).stdout)
            ours = f"soak-{self.plan.seed}-{self.plan.number}-"
            self.record = next((job for job in listed if job["name"].startswith(ours)), None)

    def drains(self):
        if self.plan.has(*DISKS):  # a reason may be kept in another way there, and the disk is thrown away
            if (done := self.node.command("node", "--json")).returncode:
                self.leftovers.append(f"`node` exited {done.returncode}: {done.stderr.strip()}")
                return []
            return json.loads(done.stdout)["reasons"]
        reasons = []
        with suppress(FileNotFoundError):
            reasons = [reason["text"] for reason in json.loads((STATE / "node.json").read_text())["reasons"]]
        if reasons:
            self.node.command("node", "resume", check=True)
        return reasons

    def collect(self):
        self.texts["stderr"] = self._stderr.read_text(errors="replace")
