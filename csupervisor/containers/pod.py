"""A job's pod on this node. It belongs to the extern step.

A pod that cannot be made does not fail the job. The reason is kept for its container steps, which fail with it
in the log that their user reads.
"""

import asyncio
import socket
from collections.abc import Sequence
from functools import partial
from typing import Any

from cgroup import Cgroup, Limits

from ..procs.launch import Launch
from ..procs.waiting import Backoff, first
from ..rules.errors import Problem
from ..rules.spec import Job
from . import cgroups, configs, subids
from .children import in_child
from .claims import POD_STEP, Claim, Claims, Held
from .cri import POD_READY, message
from .spec import Mode, PodSpec, Port, Site

FINISH_SECONDS = 5  # for a start that is no longer wanted: the runtime undoes a finished call best
SOCKET_TYPES = {0: socket.SOCK_STREAM, 1: socket.SOCK_DGRAM}  # by CRI's protocol


class Pod:
    def __init__(
        self, claims: Claims, site: Site, job: Job, spec: PodSpec, group: Cgroup, limits: Limits
    ) -> None:
        """`group` and `limits` are the job's."""
        self._group, self._limits = group, limits
        self._claims, self._site, self._job, self._spec = claims, site, job, spec
        self._held = Held(claims, job.id, POD_STEP, site.runtime)
        self._starting: asyncio.Task[None] | None = None

    async def start(self, cancel: asyncio.Future[Any]) -> None:
        self._starting = asyncio.create_task(self._start())
        await first(self._starting, cancel)

    async def remove(self) -> None:
        """With every container in it."""
        if self._starting:
            await abandon(self._starting, FINISH_SECONDS if self._held.claim.calling else 0)
            self._starting = None
            await self._held.release()

    async def see_removed(self) -> None:
        """Give a runtime that was out of reach the time to come back."""
        async for _ in Backoff(self._site.runtime.timeout, shortest=0.5, longest=10):
            if all(await self._claims.sweep(self._job.id)):
                return

    async def _start(self) -> None:
        try:
            try:
                await self._run()
            except Problem as problem:
                self._claims.log.notice(f"job {self._job.id} has no pod: {problem}")
                self._held.note(failure=str(problem))
        except Problem as problem:  # of the state directory
            self._claims.log.notice(str(problem))

    async def _run(self) -> None:
        job, spec, runtime, token = self._job, self._spec, self._site.runtime, self._held.claim.token
        configs.check_pod(spec, job.user)
        await self._check_ports()
        ranges = await self._subids() if spec.userns else ()
        if await runtime.uses_systemd():
            parent = cgroups.Parent(f"/crane_job_{job.id}_{token}.slice")
        else:
            parent = cgroups.beneath(self._group, f"pod_{token}")
        config = configs.pod_config(self._site, job, spec, token, parent.path, ranges)
        self._held.note(parent=parent)
        with self._held.calling():
            if parent.slice:
                await cgroups.start_slice(self._claims.reaper, parent.slice, self._limits)
            pod_id = (await runtime.call("RunPodSandbox", config=config)).id
        self._held.note(pod_id=pod_id, pod_config=config.SerializeToString().hex())

    async def _subids(self) -> Sequence[subids.Range]:
        find = partial(subids.ranges, self._job.user, self._site.subids)
        return [
            subids.Range(*found) for found in await in_child(self._claims.reaper, "map the user's ids", find)
        ]

    async def _check_ports(self) -> None:
        """The runtime diverts a port as root, even a privileged one, or one on which a daemon listens."""
        for port in self._spec.ports if self._spec.network != Mode.NODE else ():
            if port.host_port:
                doing = f"publish port {port.host_port}"
                await in_child(
                    self._claims.reaper, doing, partial(_try_port, port), Launch(user=self._job.user)
                )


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


async def find(claims: Claims, job_id: int) -> tuple[Claim, Any]:
    """For a step: the claim of its job's pod, and the configuration that the runtime has confirmed."""
    claim = next((c for c in claims.all(job_id) if c.step_id == POD_STEP and claims.is_live(c)), None)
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
