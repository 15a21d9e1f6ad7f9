"""On v2, the device rules that craned keeps for a job hold for its tasks."""

import ctypes
import os
import struct
import subprocess
from pathlib import Path

import pytest

from cgroup import bpf

from .standins import HOME, V2, cgroups, resources

pytestmark = [
    pytest.mark.kernel,
    pytest.mark.skipif(not V2, reason="on v1 the kernel hands device rules down"),
]
MAP_CREATE, MAP_UPDATE, OBJ_PIN, HASH = 0, 2, 6, 1
ZERO, FULL = (1, 5), (1, 7)


@pytest.fixture
def deny():
    """Adds an entry to a map like craned's, in a BPF file system of this node's own."""
    subprocess.run(["mount", "-t", "bpf", "bpf", "/sys/fs/bpf"], check=True)
    fd = bpf.call(MAP_CREATE, "IIII", HASH, 16, 16, 4096)
    bpf.call(OBJ_PIN, "QI", ctypes.create_string_buffer(b"/sys/fs/bpf/craned_dev_map"), fd)

    def add(cgroup_id, device):
        entry = struct.pack("=QII", cgroup_id, *device), struct.pack("=IIihh", *device, 1, 7, 2)
        bpf.call(MAP_UPDATE, "I4xQQ", fd, *map(ctypes.create_string_buffer, entry))

    yield add
    os.close(fd)
    subprocess.run(["umount", "/sys/fs/bpf"], check=True)


def test_a_task_cannot_open_a_device_that_its_job_was_denied(node, job, deny):
    job_id = cgroups.directory(job.cgroup).stat().st_ino
    deny(job_id, ZERO)
    deny(job_id + 1, FULL)  # another cgroup's rule
    script = "for d in zero full null; do head -c1 /dev/$d >/dev/null 2>&1; echo $d $?; done"
    assert job.run(job.batch(script)) == ("Completed", 0)
    assert Path(HOME, "Crane-42.out").read_text() == "zero 1\nfull 0\nnull 0\n"


def test_there_is_no_alarm_under_a_craned_whose_rules_are_inherited(node, deny):
    def is_alarmed():
        res = resources()
        res.gres.name_type_map["gpu"].type_slots_map["a100"].slots.append("/dev/nvidia0")
        return "no rules" in node.job(res=res).start().extern.log.read_text()

    os.mkdir("/sys/fs/bpf/crane_devices")
    pin = ctypes.create_string_buffer(b"/sys/fs/bpf/crane_devices/device_policies")
    bpf.call(OBJ_PIN, "QI", pin, fd := bpf.call(MAP_CREATE, "IIII", HASH, 16, 16, 1))
    os.close(fd)
    assert is_alarmed()  # the later pin is left over, since an older craned has made its own
    os.unlink("/sys/fs/bpf/craned_dev_map")
    assert not is_alarmed()
