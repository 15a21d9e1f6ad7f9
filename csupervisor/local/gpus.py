"""`--gres`: choosing a local job's GPUs, and keeping it from the node's others as craned would."""

import os
import stat
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from cgroup import Cgroup, CgroupError, bpf

from ..config.document import Document
from ..config.gres import VISIBLE_VARIABLES, Gpu, gpus
from ..rules.devices import GPU, gpu_numbers
from ..rules.errors import Problem
from ..rules.events import Observer
from ..store.ledger import Head, others
from ..store.state import State

BLOCK, CHARACTER, ANY_ACCESS = 1, 2, 7  # as the kernel's device programs number them


class Share(NamedTuple):
    """A job's share of the node's GPUs."""

    own: tuple[Gpu, ...] = ()
    denied: tuple[bpf.Device, ...] = ()
    env: Mapping[str, str] = {}

    def confine(self, group: Cgroup) -> None:
        try:
            if self.denied:
                group.deny(self.denied)
        except CgroupError as error:
            raise Problem(f"--gres: cannot keep the job from the node's other GPUs: {error}") from error


def choose(gres: str, config: Document, state: State, base: Cgroup | None, log: Observer) -> Share:
    """`gres` is `gpu:N` or `gpu:TYPE:N`. `base` is where the job's cgroup goes."""
    if not gres:
        return Share()
    _, *kind, wanted = gres.split(":")
    host, count = os.uname().nodename, int(wanted)
    if node := gpus(config, host):
        held = _held(state)
        fit = [gpu for gpu in node if kind in ([], [gpu.type])]
        if len(own := [gpu for gpu in fit if gpu.path not in held][:count]) < count:
            found = f"{len(fit)} of those, with {len(own)} free"
            raise Problem(f"--gres {gres}: {config.path} gives {host} {found}")
    else:
        own = [Gpu(f"/dev/nvidia{number}", "", VISIBLE_VARIABLES["nvidia"]) for number in range(count)]
        if real := sorted(_held(state, only_clusters=True).intersection(gpu.path for gpu in own)):
            raise Problem(
                f"--gres {gres}: cannot pretend {real[0]}, which a job of the cluster has; "
                f"copy the cluster's Nodes to {config.path}"
            )
        lack = f"{config.path} gives {host} no GPU"
        log.notice(f"rehearsal: {lack}, so the job's are pretended, numbered from 0")
    denied = tuple(_devices([gpu.path for gpu in node if gpu not in own]))
    confined = bool(base and base.has_devices() and os.geteuid() == 0)
    if denied and not confined:
        log.notice("rehearsal: the job can reach the node's other GPUs; hiding them needs root and cgroups")
    env = {}
    for name in {name for gpu in own for name in gpu.variables}:
        paths = [gpu.path for gpu in own if name in gpu.variables]
        from_zero = ",".join(map(str, range(len(paths))))
        env[name] = from_zero if confined or not denied else gpu_numbers({GPU: paths})
    return Share(tuple(own), denied if confined else (), env)


def _held(state: State, *, only_clusters: bool = False) -> set[str]:
    """Returns the GPUs that jobs hold, the cluster's too: a rehearsed Epilog must not reset one of theirs."""
    heads = filter(None, (ledger.get(Head) for ledger in others(state)))
    jobs = (head.job for head in heads if head.under_craned or not only_clusters)
    return {path for job in jobs for path in job.devices.get(GPU, ())}


def _devices(paths: list[str]) -> Iterator[bpf.Device]:
    for found in map(os.stat, filter(os.path.exists, paths)):
        if kind := {stat.S_IFBLK: BLOCK, stat.S_IFCHR: CHARACTER}.get(stat.S_IFMT(found.st_mode)):
            yield bpf.Device(kind, os.major(found.st_rdev), os.minor(found.st_rdev), ANY_ACCESS)
