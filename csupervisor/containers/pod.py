"""A job's pod on this node. It belongs to the extern step.

A pod that cannot be made does not fail the job. The reason is kept for its container steps, which fail with it
in the log that their user reads.
"""

import asyncio
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

from cgroup import Cgroup, CgroupError

from ..engine.context import Context
from ..engine.owed import settle
from ..procs.launch import Launch
from ..procs.waiting import Backoff, first
from ..rules.errors import Problem
from ..rules.outcome import EXTERN_LOST, Refusal
from ..rules.spec import EXTERN, StepSpec
from ..store.ledger import others
from . import cgroups, configs, mounts, subids
from .children import as_launched, in_child
from .claims import Claim, retry, set_aside, state_of
from .cri import POD_READY, message, verbose
from .spec import Mode, PodSpec, Port, Site

FINISH_SECONDS = 5  # for a start that is no longer wanted: the runtime undoes a finished call best
SOCKET_TYPES = {0: socket.SOCK_STREAM, 1: socket.SOCK_DGRAM}  # by CRI's protocol


class Pod:
    def __init__(self, context: Context, site: Site, step: StepSpec, spec: PodSpec, group: Cgroup) -> None:
        """`step` is the extern step, and `group` is the job's cgroup."""
        self._context, self._site, self._spec, self._group = context, site, spec, group
        self._job, self._limits, self._claim = step.job, step.limits, Claim.new(context, step, site.runtime)
        self._starting: asyncio.Task[None] | None = None

    async def start(self, tasks: asyncio.TaskGroup, cancel: asyncio.Future[Any]) -> None:
        self._starting = tasks.create_task(self._start())
        await first(self._starting, cancel)

    async def remove(self) -> None:
        """Remove it with every container in it."""
        if self._starting:
            await abandon(self._starting, FINISH_SECONDS if self._claim.calling else 0)
            await settle(self._context, self._claim)

    async def _retry(self, is_due: Callable[[Claim], bool]) -> bool:
        return all(await retry(state_of(self._context), self._context.reaper, self._context.observer, is_due))

    async def see_removed(self) -> None:
        """Give a runtime that was out of reach the time to come back."""
        async for _ in Backoff(self._site.runtime.timeout, shortest=0.5, longest=10):
            if await self._retry(lambda claim: claim.job_id == self._job.id):
                return

    async def _start(self) -> None:
        try:
            await self._retry(lambda _: True)  # an earlier pod may still hold a port
            await self._run()
        except (Problem, CgroupError, OSError) as problem:
            self._context.observer.notice(f"job {self._job.id} has no pod: {problem}")
            with self._context.ledger.if_possible():
                self._claim.note(self._context.ledger, failure=str(problem))

    async def _run(self) -> None:
        job, spec, runtime, token = self._job, self._spec, self._site.runtime, self._claim.token
        configs.check_pod(spec, job.user)
        await self._check_ports()
        await runtime.require_containerd()
        find = partial(subids.ranges_of_account, job.user, self._site.subids)
        ranges = await in_child(self._context.reaper, "map the user's ids", find) if spec.userns else ()
        if await runtime.uses_systemd():
            parent = cgroups.Parent(f"/crane_job_{job.id}_{token}.slice")
        else:
            parent = cgroups.beneath(self._group, f"pod_{token}")
        config = configs.pod_config(self._site, job, spec, token, parent.path, ranges)
        self._claim.note(self._context.ledger, parent=parent)
        with self._claim.making(self._context.ledger):
            if parent.slice:
                await cgroups.start_slice(self._context.reaper, parent.slice, self._limits)
            pod_id = (await runtime.call("RunPodSandbox", config=config)).id
        if spec.ipc != Mode.NODE:
            await self._widen_shared_memory(pod_id)
        self._claim.note(self._context.ledger, pod_id=pod_id, pod_config=config.SerializeToString().hex())

    async def _widen_shared_memory(self, pod_id: str) -> None:
        """containerd gives a pod 64 MiB of /dev/shm. The job's memory limit counts what is in it."""
        status = await self._site.runtime.call("PodSandboxStatus", id=pod_id, verbose=True)
        for mount in verbose(status.info, "info").get("runtimeSpec", {}).get("mounts", ()):
            if mount.get("source", "").endswith(f"/{pod_id}/shm"):  # the pod's own, and never the node's
                resize = partial(mounts.resize_shm, mount["source"], self._limits.memory)
                await in_child(self._context.reaper, "resize the pod's /dev/shm", resize)

    async def _check_ports(self) -> None:
        """The runtime diverts a port as root, even a privileged one, or one on which a daemon listens."""
        for port in self._spec.ports if self._spec.network != Mode.NODE else ():
            if port.host_port:
                doing, launch = f"publish port {port.host_port}", Launch(user=self._job.user)
                await as_launched(self._context.reaper, doing, partial(_try_port, port), launch)


def _try_port(port: Port) -> None:
    if not 0 < port.host_port < 65536:
        raise ValueError("it is not from 1 to 65535")
    family = socket.AF_INET6 if ":" in port.host_ip else socket.AF_INET
    with socket.socket(family, SOCKET_TYPES.get(port.protocol, socket.SOCK_STREAM)) as probe:
        probe.bind((port.host_ip, port.host_port))


async def abandon(task: asyncio.Task[Any], within: float) -> None:
    await first(task, timeout=within)
    task.cancel()
    await first(task)


async def find(context: Context) -> tuple[Claim, Any]:
    """Returns, for a step, the claim of its job's pod and the configuration that the runtime has confirmed."""
    state, job_id = state_of(context), context.job_id
    found = [claim for ledger in others(state, job_id) for claim in ledger.entries([Claim])]
    found += set_aside(state, context.observer)  # an extern step of release 0.2.0 has its claim there
    pods = [claim for claim in found if (claim.job_id, claim.step_id) == (job_id, EXTERN)]
    claim = next((claim for claim in pods if state.is_alive(claim.owner)), None)
    if claim is None and any(dead.owner for dead in pods):
        raise Refusal(EXTERN_LOST)
    if claim is None or not claim.pod_id:
        raise Problem(claim.failure if claim and claim.failure else "the job has no pod on this node")
    config = message("PodConfig").FromString(bytes.fromhex(claim.pod_config))
    status = (await claim.runtime.call("PodSandboxStatus", id=claim.pod_id)).status
    if status.state != POD_READY:
        raise Problem("the job's pod has stopped")
    wanted = config.linux.security_context.namespace_options.userns_options
    if configs.has_userns(config) and status.linux.namespaces.options.userns_options != wanted:
        raise Problem(
            "the container runtime ignored the pod's user namespace, as containerd does before 1.7;"
            " run the job without one, or ask for a newer runtime"
        )
    return claim, config
