"""Holding a step's tasks and logins to their job's devices on v2, as they are by inheritance on v1.

craned keeps its rules in a pinned BPF map, by cgroup id. We only read it.
"""

import os
import struct

from cgroup import Cgroup, CgroupError, bpf, version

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
