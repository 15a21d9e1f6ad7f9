"""The init frame, turned into what the engine runs."""

import json
import math
import os
import re
import shlex
import signal
from contextlib import suppress
from enum import Enum
from os import fsdecode
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from cgroup import Limits

from ...config.cluster import Tls
from ...config.document import DEFAULT_PATH, chosen_path
from ...mpi.layout import Layout
from ...mpi.settings import is_asked_for
from ...rules.environment import MAX_ENV_BYTES
from ...rules.errors import Problem
from ...rules.hooks import DEFAULT_MAX_OUTPUT, Hook, HookConfig
from ...rules.outcome import Code, Result, failure
from ...rules.patterns import expand
from ...rules.spec import EXTERN, MAX_TASKS, JobSpec, StepSpec, User, Warn, with_memory_floor
from ...rules.step_variables import with_step_env
from ...rules.text import printable
from .. import sockets
from ..log import LogSettings
from . import containers
from .messages import kind
from .settings import NodeSettings

INTERACTIVE, BATCH, CONTAINER = range(3)  # JobType
PRIMARY_TYPE, COMMON_TYPE = 2, 3  # StepType
CALLOC, CRUN = range(2)  # InteractiveJobType
BATCH_ONLY = 1
NOBODY = 65534
BATCH_OUTPUT = "Crane-%j.out"
DEFAULT_WINDOW = (24, 80)
MAX_COMMAND_BYTES = 60_000  # exec refuses an argument of much more than twice this
# A word and its arguments, with no operator, assignment or comment.
SIMPLE_COMMAND = re.compile(
    r"""([\w./][\w./+-]*)(?:[ \t](?>(?:[^;&|()\n'"\\#`]|\\.|'[^']*'|"(?>(?:[^"\\]|\\.)*)")*))?"""
)


class StepKind(Enum):
    EXTERN = 0
    BATCH = 1
    CALLOC = 2
    CRUN = 3
    CONTAINER = 4


class X11(NamedTuple):
    target: str
    port: int
    cookie: str
    forwarded: bool


class Io(NamedTuple):
    input: str
    output: str
    error: str
    append: bool
    cfored: str
    pty: bool
    nodes: int  # that have a stream to the same crun
    total_tasks: int
    x11: X11 | None
    window: tuple[int, int]  # a pty's rows and columns


class Frame(NamedTuple):
    kind: StepKind
    spec: StepSpec
    io: Io
    node: NodeSettings
    hooks: HookConfig
    script: bytes
    script_path: str
    start_time: float
    craned_socket: str
    step_cgroup: str  # within the hierarchy
    cpuset_cgroup: str
    login: bool  # its environment is to be a login's
    is_foreign: bool  # CSUPERVISOR_FALLBACK would run it
    containers: containers.Containers | None  # of a job with a pod
    mpi: str  # crun's --mpi
    layout: Layout | None  # if the step asks for MPI
    nodes: tuple[str, ...]  # where the step has supervisors; an extern step's begin with the job's main node
    may_be_requeued: bool  # its job is cbatch's; whether its user or site forbids that, no frame says
    is_interactive: bool  # its job is crun's or calloc's
    job_warnings: tuple[Warn, ...]  # that a primary step gives to the steps inside its job
    craned: str = ""  # the identity of its process, once the worker has looked

    @property
    def name(self) -> str:
        return f"{self.spec.job.id}.{self.spec.id}"

    @property
    def title(self) -> str:
        return f"csupervisor: [{self.name}]"

    @property
    def on_main_node(self) -> bool:
        """Of an extern step: whether the job's script runs here."""
        return self.nodes[:1] == (self.node.craned_id,)

    @property
    def batch_stdout(self) -> str:
        return self._batch_file(self.io.output)

    @property
    def batch_stderr(self) -> str:
        return self._batch_file(self.io.error or self.io.output)

    def _batch_file(self, pattern: str) -> str:
        """Returns nothing for any step but a batch script."""
        with suppress(Problem):
            if self.kind is StepKind.BATCH:
                return expand(pattern or BATCH_OUTPUT, self.spec, min(self.spec.tasks))
        return ""

    def with_job(self, **changes: Any) -> "Frame":
        return self._replace(spec=self.spec._replace(job=self.spec.job._replace(**changes)))

    def with_user(self, user: User) -> "Frame":
        """Until this is called, the user is as craned named them: by numbers alone."""
        env = {"HOME": user.home, "SHELL": user.shell, **self.spec.env} if self.login else self.spec.env
        return self._replace(spec=self.spec._replace(env=env)).with_job(user=user)

    def unpinned(self) -> "Frame":
        tasks = {task_id: limits._replace(cpu_ids=()) for task_id, limits in self.spec.tasks.items()}
        limits = self.spec.limits._replace(cpu_ids=())
        return self._replace(spec=self.spec._replace(tasks=tasks, limits=limits))


def decode(data: bytes) -> Frame:
    """Raises ValueError if it is no frame. What cannot be run becomes the step's `refusal`, for craned to hear."""
    try:
        init = kind("Init").FromString(data)
    except DecodeError as error:
        raise ValueError("it cannot be decoded") from error
    if not init.HasField("step"):
        raise ValueError("it has no step_spec")
    job_id, step_id = init.job_id, init.step_id
    step, meta = init.step, init.step.interactive_meta
    if step_id == EXTERN:
        what = StepKind.EXTERN
    elif step.HasField("container_meta"):
        what = StepKind.CONTAINER
    elif step.type == INTERACTIVE:
        what = StepKind.CRUN if meta.interactive_type == CRUN else StepKind.CALLOC
    else:
        what = StepKind.BATCH
    script_path = sockets.script_path(fsdecode(init.crane_script_dir), job_id, step_id)
    hooks = _hooks(init)
    spec = _spec(init, what, hooks, script_path, _drop_what_is_too_large(step) or _refusal(step, what))
    on_one_node = what in (StepKind.BATCH, StepKind.CALLOC) or (what is StepKind.CRUN and meta.pty)
    asked = meta.x11_meta
    x11 = X11(fsdecode(asked.target), asked.port, fsdecode(asked.cookie), asked.enable_forwarding)
    io = Io(
        input=fsdecode(step.io_meta.input),
        output=fsdecode(step.io_meta.output),
        error=fsdecode(step.io_meta.error),
        append=step.io_meta.append,
        cfored=fsdecode(meta.cfored_name),
        pty=meta.pty,
        nodes=1 if meta.pty else max(1, len(step.nodelist)),
        total_tasks=max(len(step.task_node_list), max(spec.tasks, default=0) + 1),
        x11=x11 if meta.x11 else None,
        window=_window(meta.terminal_size),
    )
    return Frame(
        kind=what,
        spec=spec,
        io=io,
        node=_node(init),
        hooks=hooks,
        script=step.sh_script,
        script_path=script_path,
        start_time=step.start_time.seconds + step.start_time.nanos / 1e9,
        craned_socket=fsdecode(init.craned_socket),
        step_cgroup=f"crane/{fsdecode(init.job_cg_str) or f'job_{job_id}'}/step_{step_id}",
        login=step.get_user_env,
        is_foreign=step.HasField("pod_meta" if what is StepKind.EXTERN else "container_meta")
        or bool(meta.mpi),
        containers=containers.decode(init),
        mpi=fsdecode(meta.mpi),
        layout=_layout(step, what, spec),
        nodes=tuple(map(printable, [init.craned_id] if on_one_node else step.nodelist)),
        may_be_requeued=step.type == BATCH,
        is_interactive=step.type == INTERACTIVE,
        job_warnings=_job_warnings(step),
        cpuset_cgroup=f"crane/{fsdecode(init.cpuset_cg_str)}" if init.cpuset_cg_str else "",
    )


def _window(size: Any) -> tuple[int, int]:
    """An older crun sends no size, and a terminal that does not know its own says 0."""
    window = size.rows, size.columns
    return window if all(0 < count < 2**16 for count in window) else DEFAULT_WINDOW


def _layout(step: Any, what: StepKind, spec: StepSpec) -> Layout | None:
    if what is StepKind.CRUN and is_asked_for(fsdecode(step.interactive_meta.mpi), spec.env):
        return Layout(tuple(map(printable, step.nodelist)), tuple(step.task_node_list), spec.node_index)
    return None


def _node(init: Any) -> NodeSettings:
    log_path = init.log_dir and os.path.join(init.log_dir, b"%d.%d.log" % (init.job_id, init.step_id))
    rotation = init.max_log_file_size, init.max_log_file_num
    log = LogSettings(fsdecode(log_path), fsdecode(init.debug_level), *rotation)
    files = init.tls.certificates
    tls = Tls(*map(fsdecode, (files.cert, files.key, files.ca, init.tls.domain_suffix)))
    return NodeSettings(printable(init.craned_id), log, tls if init.tls.enabled else None)


def _hooks(init: Any) -> HookConfig:
    if not init.HasField("hooks"):  # then its zeros are not the site's
        return HookConfig()
    sent = init.hooks
    lists = {Hook.PROLOG: sent.prologs, Hook.EPILOG: sent.epilogs}
    lists |= {Hook.TASK_PROLOG: sent.task_prologs, Hook.TASK_EPILOG: sent.task_epilogs}
    return HookConfig(
        paths={hook: tuple(map(fsdecode, paths)) for hook, paths in lists.items()},
        prolog_timeout=sent.prolog_timeout,
        epilog_timeout=sent.epilog_timeout,
        both_timeout=sent.prolog_epilog_timeout,
        max_output=sent.max_output_size or DEFAULT_MAX_OUTPUT,
    )


def _variables(entries: Any) -> dict[str, str]:
    """Returns all that an environment can hold."""
    pairs = ((entry.name, entry.value) for entry in entries)
    return {fsdecode(n): fsdecode(v) for n, v in pairs if n and b"=" not in n and b"\0" not in n + v}


def _limits(res: Any) -> Limits:
    cpus = res.cpu_count if math.isfinite(res.cpu_count) and 0 < res.cpu_count < 1e9 else 0.0
    return Limits(cpus, tuple(res.cpu_ids), res.memory_bytes, res.memory_sw_bytes)


def _devices(res: Any) -> dict[str, tuple[str, ...]]:
    found = {
        fsdecode(gres.name): tuple(fsdecode(path) for one in gres.types.types for path in one.slots.paths)
        for gres in res.gres.names
    }
    return {name: paths for name, paths in found.items() if paths}


def _comment(extra_attr: bytes) -> str:
    """Users can write all of this JSON, so it may hold anything."""
    try:
        comment = json.loads(extra_attr.decode(errors="replace"))["comment"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return ""
    return comment.encode(errors="replace").decode() if isinstance(comment, str) else ""


def _user(step: Any) -> User:
    return User("", step.uid, next(iter(step.gid), NOBODY), tuple(step.gid))


def _warnings(step: Any, what: StepKind) -> tuple[Warn, ...]:
    """`B:` is for the primary step's own process; the others are for crun's tasks. See also `craned.warning`."""
    signals = _signals(step) if step.step_type == PRIMARY_TYPE else []
    return tuple(warning for warning in signals if warning.root_only or what is StepKind.CRUN)


def _job_warnings(step: Any) -> tuple[Warn, ...]:
    return tuple(one for one in _signals(step) if step.step_type == PRIMARY_TYPE and not one.root_only)


def _signals(step: Any) -> list[Warn]:
    known = (one for one in step.signals if 0 < one.number < signal.NSIG)
    return [Warn(one.number, one.seconds, root_only=one.flag == BATCH_ONLY) for one in known]


def _drop_what_is_too_large(step: Any) -> Result | None:
    """No program could be given so much, and storing it would take six times its size. Returns the refusal."""
    sizes = {field.name: len(value) for field, value in step.ListFields() if isinstance(value, bytes)}
    sizes["env"] = sum(len(entry.name) + len(entry.value) for entry in step.env)
    too_large = [name for name, size in sizes.items() if size > MAX_ENV_BYTES and name != "sh_script"]
    for name in too_large:
        step.ClearField(name)
    reason = f"the step's {', '.join(too_large)} is over the limit of {MAX_ENV_BYTES >> 20} MiB"
    return failure(Code.SPAWN, reason) if too_large else None


def _refusal(step: Any, what: StepKind) -> Result | None:
    if what is StepKind.CONTAINER:
        return containers.refusal(step, _variables(step.env))
    known = step.type in (INTERACTIVE, BATCH, CONTAINER) and step.step_type in (PRIMARY_TYPE, COMMON_TYPE)
    if not known or step.interactive_meta.interactive_type not in (CALLOC, CRUN):
        return failure(Code.SPAWN, "this kind of step is unknown; craned may be newer than csupervisor")
    if not 0 < (tasks := len(step.task_res_map)) <= MAX_TASKS and what is not StepKind.CALLOC:
        return failure(Code.SPAWN, f"the step has {tasks} tasks; the limit is 1 to {MAX_TASKS}")
    return None


def _argv(step: Any, what: StepKind, script_path: str) -> tuple[str, ...]:
    if what is StepKind.CONTAINER:
        return containers.argv(step)
    if what not in (StepKind.BATCH, StepKind.CRUN):
        return ()
    # The shell becomes the command where it can, and so cannot die of a signal that the command handles.
    shell = ("/bin/bash", "--login", "-c") if step.get_user_env else ("/bin/bash", "-c")
    command, fits = fsdecode(step.sh_script.strip()), len(step.sh_script) < MAX_COMMAND_BYTES
    if what is StepKind.CRUN and fits and not command.startswith(("#!", "-", "+")) and "\0" not in command:
        has_profile = step.get_user_env or any(entry.name == b"BASH_ENV" for entry in step.env)
        if has_profile and (simple := SIMPLE_COMMAND.fullmatch(command)):  # a trap there would keep the shell
            command = f"[[ $(type -t {simple[1]}) != file ]] || exec {command}; {command}"
        return (*shell, command, script_path)
    bare = shlex.quote(script_path)
    command = _batch_command(step, script_path) if what is StepKind.BATCH else bare
    return (*shell, f"exec {command}" if command == bare or SIMPLE_COMMAND.fullmatch(command) else command)


def _batch_command(step: Any, script_path: str) -> str:
    return f"{fsdecode(step.batch_meta.interpreter).strip()} {shlex.quote(script_path)}".lstrip()


def _spec(init: Any, what: StepKind, hooks: HookConfig, script_path: str, refusal: Result | None) -> StepSpec:
    step = init.step
    user, cwd = _user(step), fsdecode(step.cwd)
    array = (step.array_task.array_job_id, step.array_task.index) if step.HasField("array_task") else None
    env, slurm_names = _variables(init.env), init.enable_slurm_compatible_env
    job = JobSpec(init.job_id, fsdecode(init.job_name), user, cwd, env, slurm_names, array=array)
    job = job._replace(devices=_devices(step.res), comment=_comment(step.extra_attr))
    tasks = {task: _limits(step.task_res_map[task]) for task in sorted(step.task_res_map)[:MAX_TASKS]}
    if len(step.task_res_map) > MAX_TASKS or (not tasks and what is not StepKind.EXTERN):
        tasks = {min(tasks, default=0): Limits()}  # calloc's placeholder, or one to tell of the refusal
    time_limit = max(0, step.time_limit.seconds) or None
    submitted = _variables(step.env)
    if what is StepKind.CRUN and (term := step.interactive_meta.term_env.replace(b"\0", b"")):
        submitted["TERM"] = fsdecode(term)
    nodes = list(step.nodelist)
    spec = StepSpec(
        job=job,
        id=init.step_id,
        name=fsdecode(step.name),
        argv=_argv(step, what, script_path),
        title=_batch_command(step, script_path) if what is StepKind.BATCH else "",
        cwd=cwd or "/",
        env=submitted,
        tasks=tasks,
        limits=with_memory_floor(_limits(step.res)),
        prologs=() if what is StepKind.CALLOC else hooks.task_prologs(fsdecode(step.task_prolog)),
        epilogs=hooks.task_epilogs(fsdecode(step.task_epilog)),
        max_output=hooks.max_output,
        stop_signal=signal.SIGHUP if step.type == INTERACTIVE else signal.SIGTERM,
        time_limit=time_limit,
        deadline=step.deadline_time.seconds or None,
        warnings=_warnings(step, what),
        host=os.uname().nodename,
        node_index=nodes.index(init.craned_id) if init.craned_id in nodes else 0,
        refusal=None if what is StepKind.EXTERN else refusal,
        suspendable=True,
        config_path=chosen_path(None, os.environ) or DEFAULT_PATH,
    )
    names, by_crun = list(map(printable, nodes)), what is StepKind.CRUN
    on_all = what in (StepKind.CRUN, StepKind.CONTAINER)
    node_of_rank = [names[index] for index in step.task_node_list if on_all and index < len(names)]
    return with_step_env(spec, time_limit, node_of_rank, printable(init.craned_id), by_crun=by_crun)
