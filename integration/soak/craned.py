"""A job under the stand-in craned."""

import json
import math
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import grpc

from ..standins import V2, cgroups, processes, resources, until
from ..standins.chains import Chain
from ..standins.node import CONFIG
from . import scripts, search
from .craned_faults import CranedFaults
from .draw_settings import FEW_PIDS
from .plan import CPU, MEMORY, NODE_HOOKS, PIDS, TMPFS
from .trial import LONGEST_JOB, Trial

LIMITS = {
    None: {},
    MEMORY: {"res": resources(memory=scripts.SMALL_MEMORY)},
    TMPFS: {"res": resources(memory=scripts.SMALL_MEMORY)},
    CPU: {"res": resources(cpus=scripts.SMALL_CPU)},
    PIDS: {"pids_max": FEW_PIDS},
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


class CranedTrial(CranedFaults, Trial):
    def __init__(self, plan, scene):
        self.job_id = 1 + plan.seed % 20 + 20 * plan.number  # ids come round again, as a requeued job's does
        super().__init__(plan, scene)
        self.node.craned.popen["umask"] = plan.umask
        self.job = self.node.job(
            self.job_id,
            uid=self.uid,
            name=self.name,
            prologs=self.listed("Prolog") if plan.flags else (),
            epilogs=self.listed("Epilog") if plan.flags else (),
            task_prologs=self.listed("TaskProlog"),
            task_epilogs=self.listed("TaskEpilog"),
            hook_settings={f"{side.lower()}_timeout": seconds for side, seconds in self.timeouts.items()},
            **LIMITS[None if plan.settings.pids == FEW_PIDS else plan.hostility],
        )
        if plan.chained and not plan.number:
            hooks = {hook: self.listed(hook)[0] for hook in NODE_HOOKS}
            hooks |= {f"{side}Timeout": seconds for side, seconds in self.timeouts.items()}
            CONFIG.write_text(f"{CONFIG.read_text()}JobLifecycleHook: {json.dumps(hooks)}\n")
        if self.section and not plan.number:
            CONFIG.write_text(f"{CONFIG.read_text()}Csupervisor: {json.dumps(self.section)}\n")
        self.supervisors = {}
        self.was_running = False
        self.victims = set()  # the steps that the fault may keep from reporting
        self.failed_companions = []  # for each, craned would drain the node with a reason of its own
        self.drains_at_release = None  # those that cranectld had when the Epilog's companion returned
        self._acting, self._shut_down = scene.acting, False

    def _extern_frame(self):
        return self.job.daemon(env={"SOAK_STEP": "1"})

    def _spec(self, step):
        spec = {"env": {"PATH": "/usr/bin:/bin", "SOAK_STEP": str(step.number)}}
        if step.kill_on_bad_exit:
            spec["env"]["CRANE_KILL_ON_BAD_EXIT"] = "1"
        for hook in ("task-prolog", "task-epilog"):
            spec |= {hook.replace("-", "_"): path for path in self.listed(hook)}
        if step.kind == "overrun-memory":
            spec["res"] = resources(memory=scripts.SMALL_MEMORY)
        if step.kind == "overstay":
            spec["time_limit"] = {"seconds": 1}
        return spec

    def _frame(self, step):
        body, spec = scripts.tasks(self.plan, step), self._spec(step) | {"stdout": self.output(step)}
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
        if self.node.cranectld.drained:
            return
        frames = {step.number: self._frame(step) for step in self.plan.steps}
        with self._acting:
            self.witness.note("launch", "job")
            self.job.allocate()
            if self.plan.node_down:
                self.node.craned.register(math.inf)
                threading.Thread(target=self._register_late, daemon=True).start()
            extern = self._spawn(0, self._extern_frame())
        self.witness.note("start", "job")
        until(
            lambda: extern.reports or extern.exited_at or self.statuses or self._cancelled,
            "the extern step's first status",
            LONGEST_JOB,
        )
        self.was_running = extern.sequence[:1] == ["Running"]
        if self.was_running:
            with ThreadPoolExecutor(len(frames) if self.plan.side_by_side else 1) as pool:
                list(pool.map(self._play_step, frames, frames.values()))
        self._end(extern)

    def _end(self, extern):
        fault = self.scene.plan.fault
        restarts = self.plan.number and fault and fault.kind in ("restart", "freeze")
        with self._acting if restarts else nullcontext():  # the stand-in's 2 s clock would run on meanwhile
            with self._acting:
                self._shut_down = True
                self.witness.note("shutdown", "job")
                if not (extern.exited_at or extern.dropped):
                    self._call(extern, "shut_down")
            self._finish(0)
        if self.plan.chained and self.struck != "drop":
            self._call_companion("Epilog")
            self.drains_at_release = self.drains()
            self.witness.note("release", "job")
        self.job.end()

    def _call_companion(self, hook):
        self.witness.note("call", hook)
        if not Chain(self.job, self.listed(hook)[0]).succeeded():
            self.failed_companions.append(hook)

    @property
    def statuses(self):
        """Those that went to cranectld directly."""
        return [status for status in self.node.cranectld.statuses if status[0] == self.job_id]

    @property
    def _cancelled(self):
        return self.struck in ("cancel", "drop")

    def _register_late(self):
        while not self.node.cranectld.refused:
            if self.witness.wait(
                lambda: self.witness.find("search", "job") or self.scene.stuck, 0.05 * scripts.STRETCH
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
        if self.plan.chained and number == 1 and not self._cancelled:  # a second step does not wait for it
            self._call_companion("Prolog")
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

    def see_out(self):
        def ours():
            return any(f": [{self.job_id}." in processes.title(pid) for pid in processes.pids())

        if self.plan.neighbours:
            until(lambda: not ours(), "the job's last supervisor to exit", LONGEST_JOB)

    def settle(self):
        if (
            self.plan.planted
            and (step := self.supervisors.get(1))
            and not self.witness.find("begin", None, 1)
        ):
            if step.script.is_symlink():  # it was killed or refused before it could find our trap
                step.script.unlink()
            if step.script.parent.exists():  # a container step plants nothing
                step.script.parent.chmod(0o755)
        if self.struck not in ("kill-step-worker", "kill-extern-worker"):
            return
        # A worker that owes nothing has no spare front, and leaves only its own empty cgroup.
        if released := any(self.supervisors[number].returncode == 0 for number in self.victims):
            self.leftovers += search.owed()
        if released or self.lost_a_front:  # the second can be both processes in one instant
            self.counts["Allowed/recoveries by hand"] += 1
            self.witness.note("recover", "job")
            self.node.command("recover")

    def drains(self):
        return self.node.cranectld.drains

    def collect(self):
        for supervisor in self.supervisors.values():
            if supervisor.log.is_file():
                self.texts[supervisor.log.name] = supervisor.log.read_text(errors="replace")
            if reasons := "\n".join(report.reason for report in supervisor.reports).strip():
                self.texts[f"the reports of {supervisor.name}"] = reasons
