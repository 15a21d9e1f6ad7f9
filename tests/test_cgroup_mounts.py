"""Which kind of cgroups a host has, from its /proc/self/mountinfo."""

import pytest

from cgroup.mounts import UNIFIED, parse_mountinfo


def mounts(*entries):
    """Each is `POINT` for v2, or `POINT:CONTROLLERS` for v1."""
    lines = []
    for entry in entries:
        point, _, options = entry.partition(":")
        kind = f"cgroup cgroup rw,{options}" if options else "cgroup2 cgroup2 rw,nsdelegate"
        lines.append(f"35 24 0:30 / {point} rw,nosuid shared:9 - {kind}")
    return {key: mount.point for key, mount in parse_mountinfo("\n".join(lines)).items()}


@pytest.mark.parametrize("stray", ["/mnt/f:freezer", "/dev/cpuset:cpuset", "/sys/fs/cgroup/net_cls:net_cls"])
def test_a_stray_v1_mount_does_not_make_a_v2_host_v1(stray):
    assert mounts("/sys/fs/cgroup", stray) == mounts(stray, "/sys/fs/cgroup") == {UNIFIED: "/sys/fs/cgroup"}


@pytest.mark.parametrize("unified", ["/sys/fs/cgroup/unified", "/run/cilium/cgroupv2", "/sys/fs/cgroup"])
def test_a_host_whose_memory_controller_is_v1_is_v1(unified):
    assert set(mounts(unified, "/sys/fs/cgroup/memory:memory", "/sys/fs/cgroup/pids:pids")) == {
        "memory",
        "pids",
    }


def test_a_hybrid_host_without_a_memory_controller_is_v1():
    assert set(mounts("/sys/fs/cgroup/unified", "/sys/fs/cgroup/cpu:cpu,cpuacct")) == {"cpu", "cpuacct"}


def test_the_standard_place_beats_a_second_mount():
    assert mounts("/sys/fs/cgroup", "/run/cilium/cgroupv2") == {UNIFIED: "/sys/fs/cgroup"}
