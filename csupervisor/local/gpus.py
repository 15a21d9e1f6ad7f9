"""`--gres`: choosing a local job's GPUs, and keeping it from the node's other devices as craned would."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from cgroup import Cgroup, CgroupError, bpf

from ..config.document import Document
from ..config.gres import VISIBLE_VARIABLES, Device, devices
from ..engine.devices import StepDevices, numbers
from ..procs.waiting import first, resolve
from ..rules.devices import GPU, gpu_numbers
from ..rules.errors import Problem
from ..rules.events import Observer
from ..rules.spec import StepSpec
from ..store.ledger import Head, others
from ..store.state import State


class Share(NamedTuple):
    """A job's share of the node's GPUs."""

    own: tuple[Device, ...] = ()
    denied: tuple[bpf.Device, ...] = ()
    env: Mapping[str, str] = {}
    can_hide: bool = False  # they are real, and we have a cgroup that can deny them

    def confine(self, group: Cgroup) -> None:
        try:
            if self.denied:
                group.deny(self.denied)
        except CgroupError as error:
            raise Problem(f"cannot keep the job from the node's other GPUs: {error}") from error


class NodeDevices(NamedTuple):
    """What the config gives this host. With any, even a job that asks for none needs a cgroup to deny them."""

    config_path: str
    devices: Sequence[Device] = ()
    fault: Problem | None = None  # in `Nodes`

    @classmethod
    def of(cls, config: Document) -> "NodeDevices":
        try:
            return cls(config.path, devices(config, os.uname().nodename))
        except Problem as problem:
            return cls(config.path, fault=problem)


def _asked(gres: str) -> tuple[str, int]:
    """Returns the type, if any, and the count of `gpu:N` or `gpu:TYPE:N`."""
    _, *kind, count = gres.split(":")
    return ":".join(kind), int(count)


def choose(gres: str, here: NodeDevices, state: State, base: Cgroup | None, log: Observer) -> Share:
    """`gres` may be empty. `base` is where the job's cgroup goes."""
    config_path, node, fault = here
    if fault:
        if gres:
            raise fault
        log.notice(f"rehearsal: the job is kept from none of the node's GPUs: {fault}")
        return Share()
    gpus = [device for device in node if device.gres == GPU]
    own = _pick(gres, gpus, config_path, state, log) if gres else []
    own_files = {path for gpu in own for path in gpu.files}
    denied = numbers({path for device in node for path in device.files} - own_files)
    confined = bool(base and base.has_devices() and os.geteuid() == 0)
    if denied and not confined:
        log.notice("rehearsal: the job can reach the node's other GPUs; hiding them needs root and cgroups")
    env = {}
    for name in {name for gpu in own for name in gpu.variables}:
        paths = [gpu.path for gpu in own if name in gpu.variables]
        from_zero = ",".join(map(str, range(len(paths))))
        env[name] = from_zero if confined or not denied else gpu_numbers({GPU: paths})
    return Share(tuple(own), denied if confined else (), env, confined and all(gpu in node for gpu in own))


def _pick(gres: str, gpus: list[Device], config_path: str, state: State, log: Observer) -> list[Device]:
    """Returns the first of the node's `gpus` that are free, or pretended ones if it has none."""
    host, (kind, count) = os.uname().nodename, _asked(gres)
    if gpus:
        held = _held(state)
        fit = [gpu for gpu in gpus if kind in ("", gpu.type)]
        if len(own := [gpu for gpu in fit if gpu.path not in held][:count]) < count:
            found = f"{len(fit)} of those, with {len(own)} free"
            raise Problem(f"--gres {gres}: {config_path} gives {host} {found}")
        return own
    own = [Device(GPU, "", (f"/dev/nvidia{n}",), VISIBLE_VARIABLES["nvidia"]) for n in range(count)]
    if real := sorted(_held(state, only_clusters=True).intersection(gpu.path for gpu in own)):
        raise Problem(
            f"--gres {gres}: cannot pretend {real[0]}, which a job of the cluster has; "
            f"copy the cluster's Nodes to {config_path}"
        )
    log.notice(f"rehearsal: {config_path} gives {host} no GPU, so the job's are pretended, numbered from 0")
    return own


def _held(state: State, *, only_clusters: bool = False) -> set[str]:
    """Returns the GPUs that jobs hold, the cluster's too: a rehearsed Epilog must not reset one of theirs."""
    heads = filter(None, (ledger.get(Head) for ledger in others(state)))
    jobs = (head.job for head in heads if head.under_craned or not only_clusters)
    return {path for job in jobs for path in job.devices.get(GPU, ())}


class Lender:
    """Shares a job's GPUs out among those of its steps that ask for some, as cranectld would."""

    def __init__(self, share: Share, gres: str) -> None:
        self._share, self._gres, self._lent = share, gres, set[Device]()
        self._returned: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def _fit(self, gres: str) -> tuple[list[Device], int]:
        kind, count = _asked(gres)
        return [gpu for gpu in self._share.own if not gpu.type or kind in ("", gpu.type)], count

    def check(self, gres: str) -> None:
        fit, count = self._fit(gres) if gres else ([], 0)
        if count > len(fit):
            raise Problem(f"--gres {gres}: the allocation holds {len(fit)} of those; give it to alloc")

    @asynccontextmanager
    async def lend(
        self, gres: str, cancel: asyncio.Future[Any], log: Observer
    ) -> AsyncIterator[list[Device]]:
        """Wait until enough are free. A step that names none, or repeats the job's `--gres`, shares them all."""
        fit, count = self._fit(gres) if gres not in ("", self._gres) else ([], 0)
        while len(own := [gpu for gpu in fit if gpu not in self._lent][:count]) < count and not cancel.done():
            with log.waiting_for("GPUs that its other steps have"):
                await first(self._returned, cancel)
        self._lent.update(own)
        try:
            yield own
        finally:
            self._lent.difference_update(own)
            resolve(self._returned)
            self._returned = asyncio.get_running_loop().create_future()

    def hold_to(
        self, own: list[Device], step: StepSpec, group: Cgroup | None
    ) -> tuple[StepSpec, tuple[bpf.Device, ...]]:
        """Returns the step as it is then told of its GPUs, and what it is denied."""
        devices = StepDevices({GPU: [gpu.path for gpu in own]}, step.job.devices)
        denied = numbers(devices.files_to_deny(self._share.own)) if self._share.can_hide else ()
        if group and denied:
            group.deny(denied)
        return devices.told(step, self._share.own, hidden=self._share.can_hide), denied
