"""A job under the stand-in craned."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from ..standins import resources, until
from . import scripts
from .trial import FIFO, LONGEST_JOB, STEP_MEMORY, Trial

LONGEST_OUTAGE = 0.8  # The stand-in's 2 s clock runs on while it is down, which a dead craned's would not.


class CranedTrial(Trial):
    def __init__(self, plan, node):
        super().__init__(plan, node)
        node.craned.popen["umask"] = plan.umask
        self.job = node.job(
            1 + plan.seed % 20,  # ids come round again, as a requeued job's does
            name=self.name,
            prologs=self.listed("Prolog"),
            epilogs=self.listed("Epilog"),
            task_prologs=self.listed("TaskProlog"),
            task_epilogs=self.listed("TaskEpilog"),
        )
        self.supervisors = {}
        self.was_running = False
        self._acting = threading.Lock()  # craned does one thing at a time, and nothing while it is down
        self._shut_down = False

    def _frame(self, step):
        spec = {
            "env": {"PATH": "/usr/bin:/bin", "SOAK_STEP": str(step.number)},
            "stdout": self.output(step),
        }
        for hook in ("task-prolog", "task-epilog"):
            spec |= {hook.replace("-", "_"): path for path in self.listed(hook)}
        if step.kind == "overrun-memory":
            spec["res"] = resources(memory=STEP_MEMORY)
        if step.kind == "overstay":
            spec["time_limit"] = {"seconds": 1}
        body = scripts.tasks(step, FIFO)
        if step.batch:
            return self.job.batch(body, **spec)
        return self.job.crun(f"#!/bin/bash\n{body}", tasks=len(step.tasks), **spec)

    def _spawn(self, number, frame):
        name = f"{frame.job_id}.{frame.step_id}"
        if self.plan.planted and number == 0:
            Path("/tmp/crane").mkdir()
            Path("/tmp/crane").chmod(0o777)
            self.plant(Path(f"/tmp/crane/step_{name}.sock"))
        elif self.plan.planted and number == 1:
            Path(frame.crane_script_dir).mkdir(exist_ok=True)
            Path(frame.crane_script_dir).chmod(0o777)
            self.plant(Path(frame.crane_script_dir, f"Crane-{name}.sh"))
        self.supervisors[number] = self.job.start_step(frame, wait=False)
        return self.supervisors[number]

    def play(self):
        job = self.job.allocate()
        frames = {step.number: self._frame(step) for step in self.plan.steps}
        extern = self._spawn(0, job.daemon(env={"SOAK_STEP": "1"}))
        self.witness.note("start", "job")
        until(
            lambda: extern.reports or extern.exited_at or self.node.cranectld.statuses or self._cancelled,
            "the extern step's first status",
            LONGEST_JOB,
        )
        self.was_running = extern.sequence[:1] == ["Running"]
        if self.was_running:
            with ThreadPoolExecutor(len(frames) if self.plan.side_by_side else 1) as pool:
                list(pool.map(self._play_step, frames, frames.values()))
        with self._acting:
            self._shut_down = True
            self.witness.note("shutdown", "job")
            if not extern.exited_at:
                self._call(extern, "shut_down")
        self._finish(0)
        job.end()

    @property
    def _cancelled(self):
        return self.struck == "cancel"

    def _call(self, supervisor, method):
        """A call can cross the supervisor's exit, or time out while a starved one is still starting."""
        for _ in range(3):
            try:
                getattr(supervisor, method)()
                return
            except grpc.RpcError as error:
                self.witness.note(error.code().name, method, supervisor.frame.step_id)
                if supervisor.exited_at:
                    return

    def _play_step(self, number, frame):
        with self._acting:
            if self._cancelled:
                return
            step = self._spawn(number, frame)
            self.witness.note("spawn", "step", number)
        until(lambda: step.reports or step.exited_at, f"the first status of step {number}", LONGEST_JOB)
        with self._acting:
            if not (self._cancelled or step.exited_at):
                self._call(step, "execute")
        self._finish(number)

    def _finish(self, number):
        supervisor = self.supervisors[number]
        supervisor.wait_for_exit(LONGEST_JOB)
        with self._acting:
            supervisor.clear()
        if ends := [report for report in supervisor.reports if report.status == "Completing"]:
            self.results[number] = (ends[0].final, ends[0].code)

    def strike(self, fault):
        craned = self.node.craned
        with self._acting:
            if fault.kind.startswith("kill"):
                victim = self.supervisors.get(fault.step if fault.kind == "kill-step" else 0)
                if victim and not victim.exited_at:
                    self.mark_struck()
                    victim.kill()
            elif self._shut_down:
                return
            elif fault.kind == "cancel":
                self.mark_struck()
                for number, step in self.supervisors.items():
                    if number and not step.exited_at and len(step.reports) < 2:
                        self._call(step, "terminate")
            elif fault.kind == "refusals":
                self.mark_struck()
                craned.refusals = 1 + int(fault.amount * 2.9)
            else:
                self.mark_struck()
                craned.stop()
                time.sleep(fault.amount * LONGEST_OUTAGE * scripts.STRETCH)
                craned.start()

    def settle(self):
        self.wait_for_supervisors()
        if self.plan.planted and (step := self.supervisors.get(1)) and step.killed and not step.reports:
            if step.script.is_symlink():  # it died before it could find our trap
                step.script.unlink()
            step.script.parent.chmod(0o755)
        # With no Epilog there is no watcher, and before Running there may be none yet.
        if self.struck == "kill-extern" and not (self.job.epilogs and self.was_running):
            # A socket younger than a second is spared: its supervisor may be about to listen.
            time.sleep(max(0, self.job.extern.ready_at + 1.1 - time.monotonic()))
            self.witness.note("recover", "job")
            self.node.command("recover")

    def collect(self):
        self.drains = self.node.cranectld.drains
        for supervisor in self.supervisors.values():
            if supervisor.log.is_file():
                self.texts[supervisor.log.name] = supervisor.log.read_text(errors="replace")
            if reasons := "\n".join(report.reason for report in supervisor.reports).strip():
                self.texts[f"the reports of {supervisor.name}"] = reasons
