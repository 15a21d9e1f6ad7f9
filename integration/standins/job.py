"""A job on this node: the frames that craned would write for its steps, and their life cycle."""

import itertools
import os
import signal
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from . import cgroups, processes
from .cfored import Cfored
from .craned import SOCKET, Craned
from .messages import SUCCESS, pb
from .supervisor import EXIT_LIMIT, READY
from .tls import Certificate

ALICE, BOB, LAB = 1000, 1001, 2000
HOME = "/home/alice"
MIB = 1 << 20
NO_DEADLINE = 253402300799


def resources(cpus=None, memory=256 * MIB):
    """`cpus` is a list of whole cores, or a number for a share of any. By default, every core."""
    cpus = sorted(os.sched_getaffinity(0)) if cpus is None else cpus
    ids, count = (cpus, len(cpus)) if isinstance(cpus, list) else ([], cpus)
    return pb.Resources(cpu_ids=ids, cpu_count=count, memory_bytes=memory, memory_sw_bytes=memory)


@dataclass
class Job:
    craned: Craned
    cfored: Cfored
    id: int
    res: pb.Resources = field(default_factory=resources)
    uid: int = ALICE
    name: str = "demo"
    prologs: Sequence[str] = ()  # These two imply RunInJob.
    epilogs: Sequence[str] = ()
    task_prologs: Sequence[str] = ()
    task_epilogs: Sequence[str] = ()
    hook_settings: dict = field(default_factory=dict)  # The numbers of pb.Hooks.
    tls: Certificate | None = None
    init: dict = field(default_factory=dict)  # Fields of pb.Init, for every step.
    pids_max: int | None = None  # Set on the job's cgroup, as a site might.

    def __post_init__(self):
        self.steps = []  # Supervisors, the extern one first.
        self.ended = False
        self._thawed = threading.Event()
        self._step_ids = itertools.count(1)

    @property
    def extern(self):
        return self.steps[0]

    @property
    def cgroup(self):
        return f"overflow/job_{self.id}" if cgroups.V2 and not self.res.cpu_ids else f"job_{self.id}"

    @property
    def cpuset(self):
        return "" if cgroups.V2 else f"job_{self.id}" if self.res.cpu_ids else "overflow"

    # Frames. Further keywords are fields of pb.Step.

    def daemon(self, **spec):
        job_wide = {"ntasks": 1, "cpus_per_task": 1, "submit_dir": HOME, "submit_hostname": "login1"}
        return self._frame(0, {"type": "Batch", "step_type": "DAEMON"} | job_wide | spec)

    def batch(self, body, *, stdin="", stdout="", stderr="", append=None, **spec):
        """A script that starts with `#!/bin/bash`, as cbatch submits it."""
        own = {"type": "Batch", "batch_meta": {}, "sh_script": f"#!/bin/bash\n{body}\n"}
        own["io_meta"] = _io(stdin, stdout, stderr, append)
        return self._with_tasks({0: spec.get("res", self.res)}, own | spec)

    def crun(self, command, *, tasks=1, stdin="all", stdout="all", stderr="all", meta=(), **spec):
        """`tasks` is a count, or this node's task ids. `meta` holds fields of pb.InteractiveMeta."""
        own = {"type": "Interactive", "sh_script": command, "io_meta": _io(stdin, stdout, stderr, True)}
        own["interactive_meta"] = {"cfored_name": "login1", "interactive_type": "Crun"} | dict(meta)
        share = resources(spec.get("res", self.res).cpu_count, memory=0)
        return self._with_tasks(
            dict.fromkeys(range(tasks) if isinstance(tasks, int) else tasks, share), own | spec
        )

    def calloc(self, **spec):
        own = {"type": "Interactive", "interactive_meta": {"cfored_name": "login1"}, "io_meta": {}}
        return self._with_tasks({0: self.res}, own | spec)

    def _with_tasks(self, tasks, spec):
        step_id = next(self._step_ids)
        common = {
            "step_type": "PRIMARY" if step_id == 1 else "COMMON",
            "task_res_map": tasks,
            "task_node_list": [0] * len(tasks),
            "deadline_time": {"seconds": NO_DEADLINE},
        }
        return self._frame(step_id, common | spec)

    def _frame(self, step_id, spec):
        now = {"seconds": int(time.time())}
        common = {
            "job_id": self.id,
            "step_id": step_id,
            "res": self.res,
            "uid": self.uid,
            "gid": [self.uid],
            "start_time": now,
            "submit_time": now,
            "time_limit": {"seconds": 3600},
            "env": {"LANG": "C.UTF-8", "PATH": "/usr/bin:/bin", "USER": "alice"},
            "cwd": HOME,
            "name": self.name,
            "nodelist": ["node1"],
            "node_num": 1,
            "ntasks_per_node": 1,
        }
        init = {
            "job_id": self.id,
            "step_id": step_id,
            "debug_level": "info",
            "craned_id": "node1",
            "craned_unix_socket_path": str(SOCKET),
            "crane_base_dir": "/var/crane/",
            "crane_script_dir": "/var/crane/craned/scripts",
            "job_name": self.name,
            "step_spec": common | spec,
            "env": self._environment(),
            "log_dir": "/var/crane/supervisor",
            "cfored_listen_conf": self.tls.for_frame() if self.tls else {"tls_certs": {}},
            "max_log_file_size": 50 * MIB,
            "max_log_file_num": 3,
            "job_lifecycle_hook_config": self._hooks(step_id),
        }
        return self.place(pb.Init(**init | self.init))

    def place(self, frame):
        """Fills in the fields of a frame that depend on the cgroup version."""
        frame.job_cg_str, frame.cpuset_cg_str = self.cgroup, self.cpuset
        frame.supv_cgroup_path = f"/sys/fs/cgroup/crane/{self.cgroup}/step_{frame.step_id}/system"
        return frame

    def _environment(self):
        return {
            "CRANE_JOB_ID": str(self.id),
            "CRANE_JOB_NAME": self.name,
            "CRANE_JOB_ACCOUNT": "lab",
            "CRANE_JOB_PARTITION": "CPU",
            "CRANE_JOB_NODELIST": "node1",
            "CRANE_CLUSTER_NAME": "cluster1",
            "CRANE_SUBMIT_DIR": HOME,
            "CRANE_NODEID": "0",
        }

    def _hooks(self, step_id):
        if not (self.prologs or self.epilogs or self.task_prologs or self.task_epilogs or self.hook_settings):
            return None
        hooks = {"prolog_timeout": 60, "epilog_timeout": 60, "max_output_size": MIB} | self.hook_settings
        hooks |= {"task_prologs": self.task_prologs, "task_epilogs": self.task_epilogs}
        return hooks | ({"prologs": self.prologs, "epilogs": self.epilogs} if step_id == 0 else {})

    # Life cycle

    def allocate(self):
        cgroups.create(self.cgroup, self.res, floor=cgroups.MEMORY_FLOOR)
        if self.pids_max is not None:
            cgroups.limit_pids(self.cgroup, self.pids_max)
        if self.cpuset:
            cgroups.create_v1_cpuset(self.cpuset, self.res.cpu_ids)
        return self

    def start(self, frame=None, *, wait=True, data=None):
        """Makes the job's cgroup and starts its extern step, by default waiting until that is Running."""
        self.allocate().start_step(frame or self.daemon(), wait=wait, data=data)
        return self

    def start_step(self, frame, *, wait=True, data=None):
        """Returns a supervisor that is ready, and by default has sent its first status."""
        step = self.craned.spawn(frame, data=data)
        self.steps.append(step)
        if step.answer != READY:
            raise RuntimeError(f"supervisor {step.name} answered {step.answer!r}: {self.craned.output}")
        if frame.step_spec.HasField("interactive_meta"):
            self.cfored.crun(self.id, frame.step_id).on_death = lambda: step.terminate("NORMAL_COMPLETION")
        if wait:
            step.wait_for("Running" if frame.step_id == 0 else "Starting")
        return step

    def launch(self, frame):
        """Starts a step and executes it."""
        step = self.start_step(frame)
        if (code := step.execute()) != SUCCESS:
            raise RuntimeError(f"ExecuteStep of {step.name} answered {code}, so craned would requeue the job")
        return step

    def run(self, frame):
        """Plays a step to its end, and returns its (status, code)."""
        return self.launch(frame).finish()

    def cancel(self):
        """As ccancel does. cranectld holds it back for as long as the job is Configuring, and so during a Prolog."""
        self.extern.wait_for("Running")
        if primary := self.steps[1:2]:
            primary[0].wait_for("Starting")
            primary[0].terminate()

    def end_for_its_dead_extern_step(self):
        """craned notices that death within 2 to 3 s, and frees the job under any steps that it has."""
        self.extern.wait_for_exit()
        time.sleep(EXIT_LIMIT)
        self.extern.clear()
        self.drop()

    def suspend(self):
        self.steps[1].change_time(limit=NO_DEADLINE)
        cgroups.freeze(self.cgroup, True)
        self._thawed.clear()
        threading.Thread(target=self._thaw_for_the_dying, daemon=True).start()

    def _thaw_for_the_dying(self):
        """craned thaws a job as soon as any process in it has SIGKILL or SIGCHLD pending."""
        while not self._thawed.wait(0.2):
            pending = map(processes.pending_signals, cgroups.processes(self.cgroup))
            if any(signals & {signal.SIGKILL, signal.SIGCHLD} for signals in pending):
                self.thaw()

    def thaw(self):
        self._thawed.set()
        cgroups.freeze(self.cgroup, False)

    def resume(self, *, limit):
        self.thaw()
        self.steps[1].change_time(limit=limit)

    @property
    def frozen(self):
        return cgroups.frozen(self.cgroup)

    def drop(self):
        """Gives the job up without a word: no TerminateStep and no ShutdownSupervisor."""
        self.ended = True
        self._thawed.set()
        self.craned.drop(self.id)

    def end(self):
        """Shuts the extern step down and removes the job's cgroup. Returns that step's result.

        Only the primary step is waited for. Any other that has not reported by then loses its result.
        """
        self.ended = True
        self._thawed.set()
        if self.extern.dropped and not cgroups.subtree(self.cgroup):
            return self.extern.finish()
        for step in self.steps[1:2]:
            step.clear()
        result = self.extern.finish() if self.extern.dropped else self.extern.free()
        for step in self.steps[2:]:
            if step.exited_at or any(report.status == "Completing" for report in step.reports):
                step.clear()
            else:
                step.drop()
        survivors = self.craned.remove_job_cgroup(self.cgroup)
        if not any(step.killed for step in self.steps):
            self.extern.leftovers += [f"process {pid} in {self.cgroup}" for pid in survivors]
        return result


def _io(stdin, stdout, stderr, append):
    return pb.Io(
        input_file_pattern=stdin,
        output_file_pattern=stdout,
        error_file_pattern=stderr,
        open_mode_append=append,
    )
