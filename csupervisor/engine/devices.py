"""Keeping a job, or a step that has only some of its job's devices, from the others."""

import os
import stat
from collections.abc import Iterable, Mapping, Sequence

from cgroup import bpf, version

from ..config.document import READ_SECONDS, chosen_path, load
from ..config.gres import Device, devices
from ..procs.offload import NoAnswer, compute
from ..procs.outside import OthersDevices
from ..procs.reaper import Reaper
from ..rules.devices import GPU, Devices, gpu_numbers, natural_order
from ..rules.events import Observer
from ..rules.spec import StepSpec

BLOCK, CHARACTER, ANY_ACCESS = 1, 2, 7  # as the kernel's device programs number them


def numbers(paths: Iterable[str]) -> tuple[bpf.Device, ...]:
    """Returns how the kernel knows those of these files that are devices. It can block."""
    kinds = {stat.S_IFBLK: BLOCK, stat.S_IFCHR: CHARACTER}
    found = (os.stat(path) for path in sorted(paths) if os.path.exists(path))
    known = ((kind, one.st_rdev) for one in found if (kind := kinds.get(stat.S_IFMT(one.st_mode))))
    return tuple(bpf.Device(kind, os.major(number), os.minor(number), ANY_ACCESS) for kind, number in known)


def on_node(name: str) -> list[Device]:
    """Returns the devices that the config gives a cluster's node. It can block."""
    return devices(load(chosen_path(None, os.environ), only=["Nodes"]), name)


def _files_of(some: Devices, node: Sequence[Device]) -> set[str]:
    """`node` has the further files of each device, some of which all may share."""
    files = {device.path: device.files for device in node}
    return {file for paths in some.values() for path in paths for file in files.get(path, [path])}


def of_others(reaper: Reaper, of_job: Devices, node_name: str, log: Observer) -> OthersDevices | None:
    """Returns a way to work out what craned denies a job on v1, where its rules cannot be read. v2 needs none."""
    found: tuple[bpf.Device, ...] | None = None

    def look() -> tuple[bpf.Device, ...]:
        node = on_node(node_name)
        return numbers({file for device in node for file in device.files} - _files_of(of_job, node))

    async def find() -> tuple[bpf.Device, ...]:
        nonlocal found
        try:
            found = await compute(reaper, look, READ_SECONDS) if found is None else found
        except NoAnswer as error:  # the epilog is owed all the same
            log.notice(f"a task epilog can reach other jobs' devices, since Nodes cannot be read: {error}")
        return found or ()

    return find if version() == 1 else None


class StepDevices:
    """A step has those that it names of each gres, and all of its job's of any other."""

    def __init__(self, own: Devices, of_job: Devices) -> None:
        self._of_job = {gres: natural_order(paths) for gres, paths in of_job.items()}
        self._own = {gres: natural_order(own.get(gres) or paths) for gres, paths in of_job.items()}
        self.is_a_part = self._own != self._of_job

    def files_to_deny(self, node: Sequence[Device]) -> set[str]:
        return _files_of(self._of_job, node) - _files_of(self._own, node)

    def told(self, step: StepSpec, node: Sequence[Device], *, hidden: bool = True) -> StepSpec:
        """Returns the step with variables for its own devices. Drivers number them from 0 if the rest are `hidden`."""
        env, gpus = dict(step.env), self._own.get(GPU, ())
        for gres, own in self._own.items():
            places = [index for index, path in enumerate(self._of_job[gres]) if path in own]
            for name in self._variables(gres, node, step.job.env):
                if len(words := env.get(name, "").split(",")) == len(self._of_job[gres]):
                    env[name] = ",".join(
                        map(str, range(len(own))) if hidden else (words[at] for at in places)
                    )
        if gpus:
            names = ["CRANE_STEP_GPUS", *(["SLURM_STEP_GPUS"] if step.job.slurm_names else [])]
            env |= dict.fromkeys(names, gpu_numbers({GPU: gpus})) | {"CRANE_GPUS": str(len(gpus))}
            env |= {"SLURM_GPUS_ON_NODE": str(len(gpus))} if step.job.slurm_names else {}
        return step._replace(env=env, gpus=gpu_numbers({GPU: gpus}))

    def _variables(self, gres: str, node: Sequence[Device], of_job: Mapping[str, str]) -> set[str]:
        """Returns those in which craned counts this gres, if the step lacks some of it."""
        if self._own[gres] == self._of_job[gres]:
            return set()
        if known := [device for device in node if device.path in self._of_job[gres]]:
            return {name for device in known for name in device.variables}
        return {name for name in of_job if name.endswith("_VISIBLE_DEVICES")}
