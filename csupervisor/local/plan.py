"""Turning a request into the job and steps that the engine runs."""

import os
import pwd
import signal
import time
from typing import NamedTuple

from cgroup import Limits

from ..config.hooks import Config
from ..engine.kinds import TaskKind
from ..engine.streams import Stdio, Streams, output_file
from ..mpi.layout import Layout
from ..mpi.settings import is_asked_for
from ..mpi.unasked import Unasked
from ..procs import users
from ..procs.launch import Session, Stream
from ..rules import patterns
from ..rules.devices import GPU
from ..rules.environment import UNLIMITED_SECONDS
from ..rules.errors import Problem
from ..rules.hooks import Hook, Script
from ..rules.spec import MAX_TASKS, JobSpec, StepSpec, User, with_memory_floor
from ..rules.step_variables import with_step_env
from ..rules.text import size
from .gpus import Share
from .request import MAX_CPUS, MAX_MEMORY, MAX_SECONDS, STEP_OPTIONS, Request
from .terminal import have_terminal


class Caller(NamedTuple):
    """The process that asked for a step."""

    pid: int
    streams: tuple[int, int, int] = (0, 1, 2)

    @property
    def stop_signal(self) -> int:
        """HUP for interactive work, as in CraneSched: that may be a shell, which ignores TERM."""
        return signal.SIGHUP if os.isatty(self.streams[0]) else signal.SIGTERM

    def session(self, user: User) -> Session | int:
        """Tasks share their caller's terminal, unless that would let one user type as another."""
        if not any(map(os.isatty, self.streams)) or signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
            return Session.NEW  # as under nohup: the terminal's hangup is not for them
        try:
            if user.uid == os.geteuid() and os.getsid(self.pid) == os.getsid(0) and have_terminal():
                return os.getpgid(self.pid)
        except OSError:
            pass
        return Session.NEW


def job_user(name: str) -> User:
    if not name:
        return users.ourselves()
    try:
        entry = pwd.getpwnam(name)
    except (KeyError, UnicodeError):
        raise Problem(f"--user: there is no user '{name}'") from None
    if os.geteuid() == 0:
        return users.from_entry(entry)
    if entry.pw_uid != os.geteuid():
        raise Problem("--user: only root may run a job as another user")
    return users.ourselves()


def as_user(request: Request, user: User) -> Request:
    """Returns the request as that user would have made it."""
    names = {"HOME": user.home, "USER": user.name, "LOGNAME": user.name, "SHELL": user.shell}
    return request._replace(env={**request.env, **names}) if request.user else request


def limits(request: Request) -> Limits:
    cpus = (request.cpus_per_task or 0) * (request.ntasks or 1)
    return with_memory_floor(Limits(cpus, (), request.mem, request.mem)) if request.mem else Limits(cpus)


def job(
    job_id: int, request: Request, config: Config, user: User, cgroup: str | None, gpus: Share
) -> JobSpec:
    host, ntasks, cpus = os.uname().nodename, request.ntasks or 1, request.cpus_per_task or 1
    mebibytes = (limits(request).memory or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")) >> 20
    end_ns = time.time_ns() + (request.time or UNLIMITED_SECONDS) * 10**9
    name = request.job_name or os.path.basename(request.argv[0])
    env = {
        "CRANE_CLUSTER_NAME": config.cluster or "local",
        "CRANE_CPUS_ON_NODE": f"{cpus * ntasks:.2f}",
        "CRANE_CPUS_PER_TASK": f"{cpus:.2f}",
        "CRANE_GPUS": str(len(gpus.own)),
        "CRANE_JOB_ACCOUNT": request.account or user.name,
        "CRANE_JOB_END_TIME": str(min(2**63 - 1, end_ns)),
        "CRANE_JOB_ID": str(job_id),
        "CRANE_JOB_NAME": name,
        "CRANE_JOB_NODELIST": host,
        "CRANE_JOB_NUM_NODES": "1",
        "CRANE_JOB_PARTITION": request.partition or config.partition or "local",
        "CRANE_JOB_QOS": request.qos or "normal",
        "CRANE_MEM_PER_CPU": f"{mebibytes / (cpus * ntasks):.2f}",
        "CRANE_MEM_PER_NODE": f"{mebibytes}M",
        "CRANE_NODEID": "0",
        "CRANE_NTASKS": str(ntasks),
        "CRANE_NTASKS_PER_NODE": str(ntasks),
        "CRANE_SUBMIT_DIR": request.cwd,
        "CRANE_SUBMIT_HOST": host,
        **gpus.env,
    }
    if config.slurm_names:
        env |= {"SLURM_JOBID": str(job_id), "SLURM_JOB_ID": str(job_id), "SLURM_NODEID": "0"}
        env |= {"SLURMD_NODENAME": host, "SLURM_NODELIST": host, "SLURM_WORKING_DIR": request.cwd}
    array = None if request.array is None else (job_id, request.array)
    prefixes = ("CRANE", "SLURM") if config.slurm_names else ("CRANE",)
    for prefix in prefixes if array else ():
        env |= {f"{prefix}_ARRAY_JOB_ID": str(job_id), f"{prefix}_ARRAY_TASK_ID": str(request.array)}
    devices = {GPU: tuple(gpu.path for gpu in gpus.own)} if gpus.own else {}
    job = JobSpec(job_id, name, user, request.chdir or request.cwd, env, config.slurm_names, cgroup)
    return job._replace(array=array, devices=devices, comment=request.comment)


def within(step: Request, allocation: Request) -> Request:
    """Returns a step's request with its allocation's options as defaults. It came over a socket, so it is checked."""
    numbers = step.ntasks, step.cpus_per_task, step.mem, step.time
    most = (MAX_TASKS, MAX_CPUS, MAX_MEMORY, MAX_SECONDS)
    if not (step.argv and all(n is None or 0 < n <= bound for n, bound in zip(numbers, most, strict=True))):
        raise Problem("the step's request is malformed")
    step = step._replace(**{key: getattr(step, key) or getattr(allocation, key) for key in STEP_OPTIONS})
    asked, held = limits(step), limits(allocation)
    if 0 < held.cpus < asked.cpus - 1e-9:
        raise Problem(f"-n and -c ask for {asked.cpus:g} CPUs, but the allocation holds {held.cpus:g}")
    if 0 < held.memory < asked.memory:
        raise Problem(f"--mem asks for {size(asked.memory)}, but the allocation holds {size(held.memory)}")
    return step._replace(inherited=step.inherited._replace(umask=step.inherited.umask & 0o777))


def crun_scripts(request: Request, config: Config) -> list[tuple[Script, ...]]:
    """Returns crun's prologs and its epilogs."""
    own = {Hook.CRUN_PROLOG: request.prolog, Hook.CRUN_EPILOG: request.epilog}
    return [config.hooks.user_script(hook, path) or config.hooks.scripts(hook) for hook, path in own.items()]


def step(
    job: JobSpec, step_id: int, request: Request, config: Config, caller: Caller, held: Request
) -> StepSpec:
    tasks = dict.fromkeys(range(request.ntasks or 1), Limits(cpus=request.cpus_per_task or 0))
    spec = StepSpec(
        job=job,
        id=step_id,
        name=request.job_name or job.name,
        argv=request.argv,
        cwd=request.chdir or request.cwd,
        env=request.env,
        tasks=tasks,
        limits=limits(request),
        prologs=config.hooks.task_prologs(request.task_prolog),
        epilogs=config.hooks.task_epilogs(request.task_epilog),
        max_output=config.hooks.max_output,
        job_memory=limits(held).memory,
        stop_signal=caller.stop_signal,
        time_limit=request.time,
        host=os.uname().nodename,
    )
    return with_step_env(spec, request.time or held.time, [spec.host] * len(tasks), spec.host, by_crun=True)


def kind(spec: StepSpec, request: Request) -> TaskKind:
    if is_asked_for(request.mpi, spec.env):
        from ..mpi.kind import Mpi  # with no template to pay for it, it would slow every other `run`

        return Mpi(request.mpi, Layout([spec.host], [0] * len(spec.tasks)))
    return Unasked(spec.argv, len(spec.tasks))


def streams(spec: StepSpec, request: Request, caller: Caller) -> Streams:
    def output(option: str, fd: int, task_id: int) -> Stream:
        if option in ("/dev/stdout", "/dev/stderr"):  # opened by the task, they would mean its own
            return caller.streams[1 if option == "/dev/stdout" else 2]
        route = patterns.route(option, task_id, len(spec.tasks))
        if route is None:
            return output_file(patterns.expand(option, spec, task_id), append=False)
        return fd if route is patterns.Route.FORWARD else None

    stdin, stdout, stderr = caller.streams
    plan: dict[int, Stdio] = {
        task_id: (stdin, output(request.output, stdout, task_id), output(request.err, stderr, task_id))
        for task_id in spec.tasks
    }
    return Streams(plan, caller.session(spec.job.user), watched=stderr)
