"""`--gres`: choosing a local job's GPUs, and keeping it from the node's other devices as craned would."""

import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from cgroup import Cgroup, CgroupError, bpf

from ..config.document import Document
from ..config.gres import VISIBLE_VARIABLES, Device, devices
from ..rules.devices import GPU, gpu_numbers
from ..rules.errors import Problem
from ..rules.events import Observer
from ..store.ledger import Head, others
from ..store.state import State

BLOCK, CHARACTER, ANY_ACCESS = 1, 2, 7  # as the kernel's device programs number them


class Share(NamedTuple):
    """A job's share of the node's GPUs."""

    own: tuple[Device, ...] = ()
    denied: tuple[bpf.Device, ...] = ()
    env: Mapping[str, str] = {}

    def confine(self, group: Cgroup) -> None:
        try:
            if self.denied:
                group.deny(self.denied)
        except CgroupError as error:
            raise Problem(f"cannot keep the job from the node's other GPUs: {error}") from error


def node_has_devices(config: Document) -> bool:
    """If so, even a job that asks for none needs a cgroup that can deny them."""
    with suppress(Problem):  # `choose` tells of it
        return bool(devices(config, os.uname().nodename))
    return False


def choose(gres: str, config: Document, state: State, base: Cgroup | None, log: Observer) -> Share:
    """`gres` is `gpu:N`, `gpu:TYPE:N` or empty. `base` is where the job's cgroup goes."""
    try:
        node = devices(config, os.uname().nodename)
    except Problem as problem:
        if gres:
            raise
        log.notice(f"rehearsal: the job is kept from none of the node's GPUs: {problem}")
        return Share()
    own = _pick(gres, [device for device in node if device.gres == GPU], config, state, log) if gres else []
    own_files = {path for gpu in own for path in gpu.files}
    denied = tuple(_numbers({path for device in node for path in device.files} - own_files))
    confined = bool(base and base.has_devices() and os.geteuid() == 0)
    if denied and not confined:
        log.notice("rehearsal: the job can reach the node's other GPUs; hiding them needs root and cgroups")
    env = {}
    for name in {name for gpu in own for name in gpu.variables}:
        paths = [gpu.path for gpu in own if name in gpu.variables]
        from_zero = ",".join(map(str, range(len(paths))))
        env[name] = from_zero if confined or not denied else gpu_numbers({GPU: paths})
    return Share(tuple(own), denied if confined else (), env)


def _pick(gres: str, gpus: list[Device], config: Document, state: State, log: Observer) -> list[Device]:
    """Returns the first of the node's `gpus` that are free, or pretended ones if it has none."""
    _, *kind, wanted = gres.split(":")
    host, count = os.uname().nodename, int(wanted)
    if gpus:
        held = _held(state)
        fit = [gpu for gpu in gpus if kind in ([], [gpu.type])]
        if len(own := [gpu for gpu in fit if gpu.path not in held][:count]) < count:
            found = f"{len(fit)} of those, with {len(own)} free"
            raise Problem(f"--gres {gres}: {config.path} gives {host} {found}")
        return own
    own = [Device(GPU, "", (f"/dev/nvidia{n}",), VISIBLE_VARIABLES["nvidia"]) for n in range(count)]
    if real := sorted(_held(state, only_clusters=True).intersection(gpu.path for gpu in own)):
        raise Problem(
            f"--gres {gres}: cannot pretend {real[0]}, which a job of the cluster has; "
            f"copy the cluster's Nodes to {config.path}"
        )
    log.notice(f"rehearsal: {config.path} gives {host} no GPU, so the job's are pretended, numbered from 0")
    return own


def _held(state: State, *, only_clusters: bool = False) -> set[str]:
    """Returns the GPUs that jobs hold, the cluster's too: a rehearsed Epilog must not reset one of theirs."""
    heads = filter(None, (ledger.get(Head) for ledger in others(state)))
    jobs = (head.job for head in heads if head.under_craned or not only_clusters)
    return {path for job in jobs for path in job.devices.get(GPU, ())}


def _numbers(paths: set[str]) -> Iterator[bpf.Device]:
    for found in map(os.stat, filter(os.path.exists, sorted(paths))):
        if kind := {stat.S_IFBLK: BLOCK, stat.S_IFCHR: CHARACTER}.get(stat.S_IFMT(found.st_mode)):
            yield bpf.Device(kind, os.major(found.st_rdev), os.minor(found.st_rdev), ANY_ACCESS)
