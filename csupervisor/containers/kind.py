"""The kind of task that is a container in its job's pod."""

import os
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from cgroup import Cgroup, CgroupError, Limits

from ..engine.context import Context
from ..engine.kinds import RunningTask, TaskKind
from ..engine.owed import settle
from ..procs.ending import EndRequest
from ..procs.launch import Launch
from ..procs.scopes import Scope
from ..procs.waiting import Backoff, owned_tasks, race
from ..rules.errors import Problem
from ..rules.outcome import Code, Refusal, failure
from ..rules.spec import StepSpec
from . import bindfs, cgroups, configs, images, mounts, pod, rlimits, rootfs
from .children import in_child
from .claims import Claim, state_of
from .cri import CriError, verbose
from .logs import ContainerLog
from .running import RunningContainer
from .spec import ContainerSpec, Site

MAX_MOUNTS = 256
SLICE_SECONDS = 30
LOG_SECONDS = 10  # for the log of a container that was killed, once that has been removed
PAUSED = "cannot start a container in the paused state"  # runc's words; CRI has no code for it


class Container(TaskKind):
    def __init__(self, site: Site, spec: ContainerSpec, log: ContainerLog, cpuset: Cgroup | None) -> None:
        """`cpuset` has the job's CPUs."""
        self._site, self._spec, self._log, self._cpuset = site, spec, log, cpuset
        self._group: Cgroup | None = None  # the runtime makes the container's own beneath it
        self._in_slice = False

    async def prepare(
        self, stack: AsyncExitStack, context: Context, spec: StepSpec, user: Scope, request: EndRequest
    ) -> None:
        """Find the pod and pull the image. Mounts wait for the task prologs, which may make their sources."""
        # The runtime must see the files and mounts that we make as the user, so they are made outside the job.
        spec = spec._replace(job=spec.job._replace(user=spec.job.user.outside_job()))
        self._context, self._reaper, self._step = context, context.reaper, spec
        self._user, self._request, self._claim = user, request, Claim.new(context, spec, self._site.runtime)
        self._log_tasks = await stack.enter_async_context(owned_tasks())
        stack.push_async_callback(self._log.flush, LOG_SECONDS)
        stack.push_async_callback(settle, context, self._claim)  # written down when it is first used
        self._tasks = await stack.enter_async_context(owned_tasks())
        try:
            await race(self._prepare(), request.ending)
        except Problem as problem:
            raise Refusal(failure(Code.PREPARATION, str(problem))) from None
        except CgroupError as error:
            raise Refusal(failure(Code.CGROUP, str(error))) from None

    async def _prepare(self) -> None:
        step, spec = self._step, self._spec
        if len(spec.mounts) > MAX_MOUNTS:
            raise Problem(f"the container has {len(spec.mounts)} mounts; the limit is {MAX_MOUNTS}")
        pod_claim, self._pod = await pod.find(self._context)
        self._pod_id = pod_claim.pod_id
        self._config = configs.container_config(step, spec, self._pod, self._claim.token)
        state, uid = state_of(self._context), step.job.user.uid
        self._config.image.id = await images.obtain(self._site.runtime, spec.image, self._pod, state, uid)
        await self._make_cgroup(cgroups.Parent(self._pod.linux.cgroup_parent))

    async def _make_cgroup(self, of_pod: cgroups.Parent) -> None:
        (task,), whole, name = self._step.tasks.values(), self._step.limits, f"container_{self._claim.token}"
        limits = Limits._make(_least(own, outer) for own, outer in zip(task, whole, strict=True))
        assert self._user.group
        parent = of_pod.child_slice(name) if of_pod.slice else cgroups.beneath(self._user.group, name)
        self._claim.note(self._context.ledger, parent=parent)
        self._group, self._in_slice = parent.group, bool(parent.slice)
        if parent.slice:
            await cgroups.start_slice(self._reaper, parent.slice, limits)
            async for _ in Backoff(SLICE_SECONDS):  # systemd answers before it has acted
                if self._group.inode():
                    break
        else:
            self._user.child(name).create(limits._replace(cpu_ids=()))
        # containerd takes these two from the configuration that comes with each container, not from the pod.
        self._pod.linux.cgroup_parent, self._pod.log_directory = parent.path, self._claim.binds
        cpus = ",".join(map(str, task.cpu_ids or whole.cpu_ids))
        if not cpus and self._cpuset and (parent.slice or not self._user.group.has_cpuset()):
            cpus = cgroups.cpus_of(self._cpuset)  # it is not beneath that cpuset
        self._config.linux.resources.cpuset_cpus = cpus

    async def start(self, context: Context, task_id: int, launch: Launch, scope: Scope) -> RunningTask:
        assert self._group
        start = partial(self._start, launch)
        return RunningContainer(
            self._tasks, self._site.runtime, self._group, start, self._log.flush, self._request
        )

    def cpu_seconds_elsewhere(self) -> float:
        """The runtime reaps the container, so only a cgroup can tell. runc makes a cpuacct where craned does not."""
        is_counted = not self._in_slice and self._user.usage().cpu_seconds is not None
        return 0.0 if is_counted or not self._group else self._group.usage().cpu_seconds or 0.0

    async def _start(self, launch: Launch) -> str | None:
        config = self._config
        os.makedirs(os.path.dirname(self._claim.binds), 0o700, exist_ok=True)
        os.mkdir(self._claim.binds, 0o700)
        (scope := self._user.child("log")).create(leaf=True, shared=True)
        await self._log.begin(launch.preamble, self._claim.binds, scope, self._log_tasks)
        config.log_path = self._log.name
        configs.set_environment(config, {"USER": self._step.job.user.name, **self._spec.env, **launch.env})
        self._rlimits = await rlimits.of_ordinary_task(self._reaper, launch)
        sources = f"{self._claim.binds}/sources"
        if self._spec.mounts:
            await in_child(self._reaper, f"make {sources}", partial(mounts.make_unbindable, sources))
        for number, (source, destination) in enumerate(sorted(self._spec.mounts.items())):
            options = await self._bind(os.path.join("/", self._step.cwd, source), f"{sources}/{number}")
            config.mounts.add(host_path=f"{sources}/{number}", container_path=destination, **options)
        with self._claim.making(self._context.ledger):
            container_id = await self._create_and_start()
        if self._spec.mounts:  # the container has its own copies, and ours would keep the originals busy
            await in_child(self._reaper, f"unmount {sources}", partial(mounts.unbind, sources))
        return container_id

    async def _create_and_start(self, tries: int = 3) -> str | None:
        """A start hangs in a suspended job, and is refused if the suspension comes in the midst of it."""
        runtime, container_id = self._site.runtime, await self._create()
        async for _ in Backoff(longest=1):
            if not self._user.frozen:
                break
        if self._request.ending.done():
            return None
        try:
            await runtime.call("StartContainer", id=container_id)
        except CriError as error:
            if tries == 1 or PAUSED not in str(error):
                raise
            await runtime.call("RemoveContainer", id=container_id)
            return await self._create_and_start(tries - 1)
        return container_id

    async def _create(self) -> str:
        runtime, in_pod = self._site.runtime, {"pod_sandbox_id": self._pod_id, "sandbox_config": self._pod}
        made = await runtime.call("CreateContainer", config=self._config, **in_pod)
        await rlimits.impose(runtime, made.id, self._rlimits)
        status = await runtime.call("ContainerStatus", id=made.id, verbose=True)
        info, user = verbose(status.info, "info"), self._step.job.user
        configs.check_created(oci := info.get("runtimeSpec", {}), self._pod, user)
        if user.uid and not configs.has_userns(self._pod):
            snapshotter, key = info.get("snapshotter"), info.get("snapshotKey")
            found = await runtime.call("Mounts", snapshotter=snapshotter, key=key)
            check = partial(rootfs.check, found.mounts, oci, self._claim.binds)
            await in_child(self._reaper, "start the container", check)
        return str(made.id)

    async def _bind(self, source: str, target: str) -> dict[str, object]:
        """Returns what else the runtime must know of the mount."""
        user, fuse, userns = self._step.job.user, self._site.bindfs, configs.has_userns(self._pod)
        if userns and fuse:
            self._claim.note(self._context.ledger, bindfs_stage=f"{fuse.base}/{self._claim.name}")
            (scope := self._user.child("bindfs")).create(leaf=True, shared=True)
            launch, stage = scope.place(Launch(user=user)), self._claim.bindfs_stage
            owner = configs.host_ids(self._pod)
            await bindfs.bind(self._reaper, fuse.program, launch, source, stage, target, owner)
            return {}
        bind = partial(mounts.bind_source, user, source, target)
        read_only = await in_child(self._reaper, f"mount {source} for {user.name}", bind)
        return {"readonly": read_only, **(configs.id_mappings(self._pod, user) if userns else {})}


def _least(own: Any, outer: Any) -> Any:
    """Returns the lower of two limits, either of which may be absent."""
    return min(own, outer) if own and outer else own or outer
