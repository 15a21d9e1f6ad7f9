"""What the runtime is told of a pod and of a container. craned, ccon and CNI plugins rely on the names here."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..rules.errors import Problem
from ..rules.spec import JobSpec, StepSpec, User
from ..rules.text import printable
from .cri import message
from .spec import ContainerSpec, Mode, PodSpec, Site
from .subids import Range

CLAIM_LABEL = "csupervisor.claim"
INTERNAL = "cranesched.internal/"
# Labels and annotations that are orders to a runtime, which follows them as root.
RESERVED = (
    *("containerd.io/", "io.containerd", "io.cri-containerd", "io.containers", "io.kubernetes"),
    *("cdi.k8s.io/", "org.systemd.", "run.oci."),
)
STRICT_GROUPS = 1  # none from the image's /etc/group


def pod_name(job_id: int, node: str) -> str:
    return re.sub("[^a-z0-9]+", "-", f"job-{job_id}-{node}".lower())[:63].rstrip("-")


def _identifying(job: JobSpec) -> dict[str, str]:
    return {"job_id": str(job.id), "job_name": printable(job.name, 256), "uid": str(job.user.uid)}


def check_pod(pod: PodSpec, user: User) -> None:
    if not {pod.network, pod.pid, pod.ipc} <= set(Mode):
        raise Problem("a pod's namespaces must be its own, its containers' or the node's")
    if reserved := [key for key in (*pod.labels, *pod.annotations) if key.startswith(RESERVED)]:
        raise Problem(f"the label or annotation '{min(reserved)}' is the container runtime's own")
    if not pod.userns and user.uid and (pod.uid != user.uid or pod.gid not in user.groups):
        raise Problem(
            f"without a user namespace, {user.name} can run a container only as uid {user.uid}"
            f" and with a group of theirs, not as {pod.uid}:{pod.gid}"
        )


def pod_config(
    site: Site, job: JobSpec, pod: PodSpec, token: str, cgroup_parent: str, subids: Sequence[Range]
) -> Any:
    """`subids` are the ranges of uids and gids, or empty without a user namespace."""
    name, dns = pod_name(job.id, site.node), site.dns
    namespaces: dict[str, object] = {"network": pod.network, "pid": pod.pid, "ipc": pod.ipc}
    if subids:
        uids, gids = subids
        if pod.uid >= uids.length or pod.gid >= gids.length:
            raise Problem(f"{pod.uid}:{pod.gid} is beyond the subordinate ids of {job.user.name}")
        namespaces["userns_options"] = {
            "mode": Mode.POD,
            "uids": [{"host_id": uids.start, "length": uids.length}],
            "gids": [{"host_id": gids.start, "length": gids.length}],
        }
    internal = _identifying(job) | {"hostname": name, "fqdn": f"{name}.{dns.domain}".rstrip(".")}
    servers, own_network = [*pod.dns_servers, *dns.servers], pod.network != Mode.NODE
    searches = [search for search in (dns.domain, *dns.searches) if search]
    return message("PodConfig")(
        metadata={"name": name, "uid": token, "namespace": "cranesched"},
        hostname=name if own_network else "",
        dns_config={"servers": servers, "searches": searches, "options": dns.options},
        port_mappings=[port._asdict() for port in pod.ports if own_network],
        labels={**pod.labels, **_identifying(job), "cranesched": "true", CLAIM_LABEL: token},
        annotations={**pod.annotations, **{INTERNAL + key: value for key, value in internal.items()}},
        linux={
            "cgroup_parent": cgroup_parent,
            "security_context": {
                "namespace_options": namespaces,
                "run_as_user": {"value": pod.uid},
                "run_as_group": {"value": pod.gid},
            },
        },
    )


def has_userns(pod: Any) -> bool:
    return bool(pod.linux.security_context.namespace_options.userns_options.uids)


def host_ids(pod: Any) -> tuple[int, int]:
    """Returns the uid and gid that the node sees in the processes of a pod with a user namespace."""
    security = pod.linux.security_context
    maps = security.namespace_options.userns_options
    uid = maps.uids[0].host_id + security.run_as_user.value
    return uid, maps.gids[0].host_id + security.run_as_group.value


def id_mappings(pod: Any, user: User) -> dict[str, object]:
    """Returns the maps for a mount in which the user's files, and no others, are the container's own."""
    uid, gid = host_ids(pod)
    return {
        "uid_mappings": [{"container_id": user.uid, "host_id": uid, "length": 1}],
        "gid_mappings": [{"container_id": user.gid, "host_id": gid, "length": 1}],
    }


def container_config(step: StepSpec, container: ContainerSpec, pod: Any, token: str) -> Any:
    """Returns all but the image, the environment, the mounts, the log and the CPUs."""
    user, inherited = step.job.user, pod.linux.security_context
    security = {
        name: getattr(inherited, name) for name in ("namespace_options", "run_as_user", "run_as_group")
    }
    if user.uid and not has_userns(pod):  # the user chose the image, and with it any setuid program
        security |= {
            "no_new_privs": True,
            "capabilities": {"drop_capabilities": ["ALL"]},
            "supplemental_groups": user.groups,
            "supplemental_groups_policy": STRICT_GROUPS,
        }
    labels = {"cranesched": "true", "step_id": str(step.id), "step_name": printable(step.name, 256)}
    return message("ContainerConfig")(
        metadata={"name": f"job-{step.job.id}-{step.id}"},
        command=[container.command] if container.command else [],
        args=container.args,
        working_dir=container.workdir,
        labels=_identifying(step.job) | labels | {CLAIM_LABEL: token},
        stdin=container.stdin,
        stdin_once=container.stdin_once,
        tty=container.tty,
        cdi_devices=[{"name": name} for name in container.cdi_devices],
        # Without resources, the container would keep the runtime's own oom_score_adj.
        linux={"resources": {}, "security_context": security},
    )


def set_environment(config: Any, env: Mapping[str, str]) -> None:
    """A vendor's runtime would take craned's numbers, or the image's `all`, for the node's. GPUs come by CDI alone."""
    kept = {name: value for name, value in env.items() if name != "ASCEND_VISIBLE_DEVICES"}
    for name, value in {**kept, "NVIDIA_VISIBLE_DEVICES": "void"}.items():
        config.envs.add(key=os.fsencode(name), value=os.fsencode(value))


def check_created(oci: Any, pod: Any, user: User) -> None:
    """Refuse a container, by the OCI configuration that the runtime wrote for it, if the user would gain by it."""
    if has_userns(pod):
        namespaces = [entry.get("type") for entry in oci.get("linux", {}).get("namespaces", ())]
        if "user" not in namespaces:
            raise Problem("the container runtime did not give the container its user namespace")
    elif user.uid:
        process = oci.get("process", {})
        ids = process.get("user", {})
        if ids.get("uid") != user.uid or not process.get("noNewPrivileges"):
            raise Problem(f"the container runtime did not confirm that the container runs as {user.name}")
        if foreign := {ids.get("gid", 0), *ids.get("additionalGids", ())} - set(user.groups):
            raise Problem(
                f"the image's /etc/group would add {user.name} to the groups {sorted(foreign)} of this node;"
                " use a user namespace, another image, or containerd 2.0 or later"
            )
