"""The init frame's settings for containers, a job's pod and a step's container."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...containers.cri import Runtime
from ...containers.spec import Bindfs, ContainerSpec, Dns, Image, PodSpec, Port, Site, SubidRule, Subids
from ...mpi.settings import TYPE_VARIABLE, is_asked_for
from ...rules.devices import GPU
from ...rules.outcome import Code, Result, failure
from ...rules.text import printable
from .settings import retry_seconds

ACCELERATOR_FILES = (b"/dev/nvidia", b"/dev/dri/", b"/dev/davinci")  # how their names begin


class Containers(NamedTuple):
    site: Site | None  # None where the cluster has containers turned off
    pod: PodSpec
    container: ContainerSpec | None


def decode(init: Any) -> Containers | None:
    """Returns None for a job that has no pod."""
    step = init.step
    if not (step.HasField("pod_meta") or step.HasField("container_meta")):
        return None
    site = _site(init.container_config, init.craned_id) if init.HasField("container_config") else None
    container = _container(step.container_meta) if step.HasField("container_meta") else None
    return Containers(site, _pod(step.pod_meta), container)


def refusal(step: Any, env: Mapping[str, str]) -> Result | None:
    if (tasks := len(step.task_res_map)) > 1:
        return failure(Code.SPAWN, f"a container step has one task on a node, not {tasks}")
    if len(step.container_meta.cdi_devices) < _count_accelerators(step):
        return failure(
            Code.PREPARATION, "a container gets its GPUs by CDI, and this step's gres lack a DeviceCDIRegex"
        )
    if is_asked_for(step.interactive_meta.mpi, {**env, **step.container_meta.env}):
        # Each container would otherwise run as an MPI job of size 1.
        return failure(Code.MPI, f"a container cannot be an MPI rank; set {TYPE_VARIABLE}=none for this step")
    return None


def _count_accelerators(step: Any) -> int:
    """Any other gres, such as a network card, may reach the pod by a network plugin."""
    return sum(
        gres.name == GPU.encode() or path.startswith(ACCELERATOR_FILES)
        for gres in step.res.gres.names
        for one in gres.types.types
        for path in one.slots.paths
    )


def argv(step: Any) -> tuple[str, ...]:
    """Returns what the step's record shows."""
    meta = step.container_meta
    return (meta.image.name, *filter(None, [meta.command]), *meta.args)


def _site(config: Any, node: bytes) -> Site:
    def rules(mappings: Any) -> tuple[SubidRule, ...]:
        return tuple(SubidRule(m.id, m.id_count, m.subid_start, m.subid_size) for m in mappings)

    dns, subid, bindfs = config.dns, config.subid, config.bindfs
    return Site(
        Runtime(config.runtime_endpoint, config.image_endpoint, retry_seconds()),
        printable(node),
        Dns(dns.cluster_domain, tuple(dns.servers), tuple(dns.searches), tuple(dns.options)),
        Subids(subid.managed, rules(subid.uid_mappings), rules(subid.gid_mappings)),
        Bindfs(bindfs.binary, bindfs.mount_base_dir) if config.HasField("bindfs") else None,
    )


def _pod(meta: Any) -> PodSpec:
    return PodSpec(
        labels=dict(meta.labels),
        annotations=dict(meta.annotations),
        network=meta.namespaces.network,
        pid=meta.namespaces.pid,
        ipc=meta.namespaces.ipc,
        userns=meta.userns,
        uid=meta.run_as_user,
        gid=meta.run_as_group,
        ports=tuple(Port(p.protocol, p.container_port, p.host_port, p.host_ip) for p in meta.ports),
        dns_servers=tuple(meta.dns_servers),
    )


def _container(meta: Any) -> ContainerSpec:
    image = meta.image
    return ContainerSpec(
        image=Image(image.name, image.pull_policy, image.username, image.password),
        command=meta.command,
        args=tuple(meta.args),
        workdir=meta.workdir,
        env=dict(meta.env),
        tty=meta.tty,
        stdin=meta.stdin,
        stdin_once=meta.stdin_once,
        mounts=dict(meta.mounts),
        cdi_devices=tuple(meta.cdi_devices),
    )
