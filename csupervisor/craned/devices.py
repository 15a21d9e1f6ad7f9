"""Holding a step to its job's devices on v2, as it is by inheritance on v1, and then to its own share of those.

craned keeps its rules in a pinned BPF map, by cgroup id. We only read it.
"""

import os
import struct

from cgroup import Cgroup, CgroupError, bpf, version

from ..config import gres
from ..config.document import READ_SECONDS
from ..engine.devices import StepDevices, numbers, on_node
from ..procs.offload import compute
from ..procs.reaper import Reaper
from ..rules.devices import Devices
from ..rules.spec import StepSpec
from .wire.frame import Frame

MAP = "/sys/fs/bpf/craned_dev_map"
LATER_MAP = "/sys/fs/bpf/crane_devices/device_policies"  # of a craned whose rules descendants inherit
KEY, VALUE = struct.Struct("=QII"), struct.Struct("=IIihh")
DENY = 1
NO_RULES = f"the job has devices, but {MAP} has no rules for it; so it can reach all of this node's"


def rules_are_inherited() -> bool:
    """Returns whether a step is held to its job's devices with no help from us."""
    return version() != 2 or (os.path.exists(LATER_MAP) and not os.path.exists(MAP))


def confine(step: Cgroup) -> list[bpf.Device]:
    """Apply the job's rules to the step's whole subtree and return what they deny, or raise CgroupError."""
    if version() != 2 or not os.path.exists(MAP):
        return []

    job, denied = step.parent.inodes(), []
    for key, value in bpf.read_map(MAP).items():
        if (len(key), len(value)) != (KEY.size, VALUE.size):
            raise CgroupError(f"{MAP} has an unknown layout; craned may be newer than csupervisor")
        cgroup_id, major, minor = KEY.unpack(key)
        *_, permission, access, kind = VALUE.unpack(value)
        if cgroup_id in job and permission == DENY:
            denied.append(bpf.Device(kind, major, minor, access))
    if denied:
        bpf.deny(step.directory, denied)
    return denied


async def hold_to_its_own(
    reaper: Reaper, frame: Frame, own: Devices, step: Cgroup
) -> tuple[StepSpec, tuple[bpf.Device, ...]]:
    """Returns the step as it is then told of its devices, and what it is denied. Raises NoAnswer or CgroupError."""
    share = StepDevices(own, frame.spec.job.devices)
    if not share.is_a_part:
        return share.told(frame.spec, ()), ()

    def look() -> tuple[list[gres.Device], tuple[bpf.Device, ...]]:
        node = on_node(frame.node.craned_id)
        return node, numbers(share.files_to_deny(node))

    node, denied = await compute(reaper, look, READ_SECONDS)
    if not step.has_devices():
        raise CgroupError(f"the devices controller is not available for {step.directory}")
    if denied:
        step.deny(denied)
    return share.told(frame.spec, node), denied
