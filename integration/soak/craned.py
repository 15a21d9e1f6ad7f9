"""A job under the stand-in craned."""

import math
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from ..standins import V2, cgroups, processes, resources, until
from . import scripts
from .plan import CPU, KILLS_OF_A_STEP, MEMORY, PIDS, TMPFS
from .trial import FIFO, LONGEST_JOB, Trial

LONGEST_OUTAGE = 0.8  # The stand-in's 2 s clock runs on while it is down, which a dead craned's would not.
LIMITS = {
    None: {},
    MEMORY: {"res": resources(memory=scripts.SMALL_MEMORY)},
    TMPFS: {"res": resources(memory=scripts.SMALL_MEMORY)},
    CPU: {"res": resources(cpus=scripts.SMALL_CPU)},
    PIDS: {"pids_max": scripts.FEW_PIDS},
}


def _fell_to_the_oom_killer(supervisor):
    """Which is no fault of a front's where root may not lower oom_score_adj, as in many containers."""
    if supervisor.returncode != -signal.SIGKILL or supervisor.killed or supervisor.overran:
        return False
    events = cgroups.directory(f"{supervisor.cgroup}/system") / (
        "memory.events" if V2 else "memory.oom_control"
    )
    shield = subprocess.run(["sh", "-c", "echo -1000 >/proc/self/oom_score_adj"], stderr=subprocess.DEVNULL)
    return shield.returncode and "oom_kill 0" not in events.read_text().splitlines()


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
            **LIMITS[plan.hostility],
        )
        self.supervisors = {}
        self.was_running = False
        self.victims = set()  # the steps that the fault may keep from reporting
        self._acting = threading.Lock()  # craned does one thing at a time, and nothing while it is down
        self._shut_down = False

    def _extern_frame(self):
        return self.job.daemon(env={"SOAK_STEP": "1"})

    def _spec(self, step):
        spec = {"env": {"PATH": "/usr/bin:/bin", "SOAK_STEP": str(step.number)}}
        for hook in ("task-prolog", "task-epilog"):
            spec |= {hook.replace("-", "_"): path for path in self.listed(hook)}
        if step.kind == "overrun-memory":
            spec["res"] = resources(memory=scripts.SMALL_MEMORY)
        if step.kind == "overstay":
            spec["time_limit"] = {"seconds": 1}
        return spec

    def _frame(self, step):
        body, spec = scripts.tasks(step, FIFO), self._spec(step) | {"stdout": self.output(step)}
        if step.batch:
            return self.job.batch(body, **spec)
        return self.job.crun(f"#!/bin/bash\n{body}", tasks=len(step.tasks), **spec)

    def _spawn(self, number, frame):
        name = f"{frame.job_id}.{frame.step_id}"
        if self.plan.planted and number == 0:
            Path("/tmp/crane").mkdir()
            Path("/tmp/crane").chmod(0o777)
            self.plant(Path(f"/tmp/crane/step_{name}.sock"))
        elif self.plan.planted and number == 1 and frame.step_spec.sh_script:
            Path(frame.crane_script_dir).mkdir(exist_ok=True)
            Path(frame.crane_script_dir).chmod(0o777)
            self.plant(Path(frame.crane_script_dir, f"Crane-{name}.sh"))
        template = self.node.template_pid
        self.supervisors[number] = self.job.start_step(frame, wait=False)
        self.counts["Starts/warm" if template and processes.alive(template) else "Starts/cold"] += 1
        return self.supervisors[number]

    def play(self):
        job = self.job.allocate()
        frames = {step.number: self._frame(step) for step in self.plan.steps}
        if self.plan.node_down:
            self.node.craned.register(math.inf)
            threading.Thread(target=self._register_late, daemon=True).start()
        extern = self._spawn(0, self._extern_frame())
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
            if not (extern.exited_at or extern.dropped):
                self._call(extern, "shut_down")
        self._finish(0)
        job.end()

    @property
    def _cancelled(self):
        return self.struck in ("cancel", "drop")

    def _register_late(self):
        while not self.node.cranectld.refused:
            if self.witness.wait(
                lambda: self.witness.find("search", "job") or self.stuck, 0.05 * scripts.STRETCH
            ):
                return
        time.sleep(self.plan.node_down)
        self.node.craned.register()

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
            if self.plan.hostility in (MEMORY, TMPFS) and _fell_to_the_oom_killer(supervisor):
                self.counts["Allowed/fronts lost"] += 1
                supervisor.killed = self.lost_a_front = True
                self.victims.add(number)
            supervisor.clear()
        if ends := [report for report in supervisor.reports if report.status == "Completing"]:
            self.results[number] = (ends[0].final, ends[0].code)

    def strike(self, fault):
        with self._acting:
            if fault.kind.startswith("kill"):
                self._kill(fault)
            elif not self._shut_down:
                self.mark_struck()
                getattr(self, f"_{fault.kind}")(fault)

    def _kill(self, fault):
        number = fault.step if fault.kind in KILLS_OF_A_STEP else 0
        victim = self.supervisors.get(number)
        if fault.kind == "kill-template":
            if template := self.node.template_pid:
                self.mark_struck()
                processes.end(template)
        elif victim and fault.kind.endswith("front"):
            if not victim.exited_at:
                self.mark_struck()
                self.victims.add(number)
                victim.kill()
        elif victim and processes.alive(victim.worker_pid):
            self.mark_struck()
            self.victims.add(number)
            victim.kill_worker()

    def _cancel(self, _):
        for number, step in self.supervisors.items():
            if number and not step.exited_at and len(step.reports) < 2:
                self._call(step, "terminate")

    def _refusals(self, fault):
        self.node.craned.refusals = 1 + int(fault.amount * 2.9)

    def _restart(self, fault):
        self.node.craned.stop()
        time.sleep(fault.amount * LONGEST_OUTAGE * scripts.STRETCH)
        self.node.craned.restart()

    def _freeze(self, fault):
        cgroups.freeze(self.job.cgroup, True)
        thaw_at = time.monotonic() + scripts.LONGEST_FREEZE * min(1, 2 * fault.amount)
        if fault.twice:
            self.node.craned.restart()
        time.sleep(max(0, thaw_at - time.monotonic()))
        self.job.thaw()

    def _drop(self, _):
        self.victims |= self.supervisors.keys()
        self.job.drop()

    def settle(self):
        self.wait_for_supervisors()
        if self.plan.planted and (step := self.supervisors.get(1)) and step.killed and not step.reports:
            if step.script.is_symlink():  # it died before it could find our trap
                step.script.unlink()
            step.script.parent.chmod(0o755)
        if self.struck not in ("kill-step-worker", "kill-extern-worker"):
            return
        # A worker that owes nothing has no spare front, and leaves only its own empty cgroup.
        if released := any(self.supervisors[number].returncode == 0 for number in self.victims):
            self.leftovers += self.owed()
        if released or self.lost_a_front:  # the second can be both processes in one instant
            self.counts["Allowed/recoveries by hand"] += 1
            self.witness.note("recover", "job")
            self.node.command("recover")

    def collect(self):
        self.drains = self.node.cranectld.drains
        self.counts["Allowed/drains refused"] = int(bool(self.node.cranectld.refused))
        for supervisor in self.supervisors.values():
            if supervisor.log.is_file():
                self.texts[supervisor.log.name] = supervisor.log.read_text(errors="replace")
            if reasons := "\n".join(report.reason for report in supervisor.reports).strip():
                self.texts[f"the reports of {supervisor.name}"] = reasons
