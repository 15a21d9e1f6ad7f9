"""What takes containerd 2: user namespaces, id-mapped mounts and CDI devices."""

import json
import os
import shutil
import stat
import subprocess
from functools import partial
from pathlib import Path

import pytest

from .containers import image, log_of, with_containerd
from .standins import ALICE, BOB, HOME, LAB
from .test_containers_alike import check_limits, check_shared_memory

containerd, runtime = with_containerd("testing")
pytestmark = pytest.mark.native
RULE = {"id": 1000, "id_count": 10, "subid_start": 200000, "subid_size": 65536}
MANAGED = {"subid": {"managed": True, "uid_mappings": [RULE], "gid_mappings": [RULE]}}
AS_ROOT = {"userns": True, "run_as_user": 0, "run_as_group": 0, "namespace": {}}
USE_MOUNT = "id -u; awk '{print $2, $3}' /proc/self/uid_map; cat /data/own; echo >/data/new; ! cat /data/bobs"


@pytest.fixture
def data(runtime):
    if runtime.version("runc") < (1, 2):
        pytest.skip("needs runc 1.2, which scripts/setup.sh fetches with micromamba")
    for name in ("subuid", "subgid"):
        Path("/etc", name).write_text("")
    (data := Path(HOME, "data")).mkdir(0o700)
    os.chown(data, ALICE, ALICE)
    for name, owner in (("own", ALICE), ("bobs", BOB)):
        (data / name).write_text(f"{name}\n")
        (data / name).chmod(0o600)
        os.chown(data / name, owner, owner)
    return data


@pytest.fixture
def fuse():
    """In this node's own mount namespace, /dev/fuse and fuse.conf as a site with bindfs has them."""
    if not (shutil.which("bindfs") and os.path.exists("/dev/fuse")):
        pytest.skip("needs bindfs and FUSE")
    Path("/etc/fuse.conf").write_text("user_allow_other\n")
    os.mknod("/run/fuse", stat.S_IFCHR, os.stat("/dev/fuse").st_rdev)
    os.chmod("/run/fuse", 0o666)
    subprocess.run(["mount", "--bind", "/run/fuse", "/dev/fuse"], check=True)
    yield
    subprocess.run(["umount", "--lazy", "/dev/fuse"], check=True)
    os.unlink("/run/fuse")


def check_root_in_the_container_is_alice_in_her_mount(runtime, job, data):
    step = job.launch(runtime.container(job, USE_MOUNT, mounts={str(data): "/data"}))
    assert step.finish() == ("Completed", 0), log_of(step)
    assert log_of(step, "stdout") == ["0", "200000 65536", "own"]
    assert ((data / "new").stat().st_uid, (data / "new").stat().st_gid) == (ALICE, ALICE)
    assert Path("/etc/subuid").read_text() == Path("/etc/subgid").read_text() == "alice:200000:65536\n"


def test_a_managed_range_and_an_id_mapped_mount(runtime, node, data):
    job = runtime.start_pod(node.job(), MANAGED, **AS_ROOT)
    check_root_in_the_container_is_alice_in_her_mount(runtime, job, data)


def test_the_range_is_that_of_the_users_own_group_whatever_the_jobs(runtime, node):
    runtime.start_pod(node.job(), MANAGED, **AS_ROOT).end()
    before = Path("/etc/subgid").read_text()
    job = node.job()
    job.daemon = partial(job.daemon, gid=[LAB])  # as under newgrp
    runtime.start_pod(job, MANAGED, **AS_ROOT)
    assert Path("/etc/subgid").read_text() == before


@pytest.mark.parametrize("check", [check_limits, check_shared_memory])
def test_a_user_namespace_has_an_ordinary_tasks_limits_and_shared_memory(runtime, node, data, check):
    check(runtime, node, MANAGED, **AS_ROOT)


def test_bindfs(runtime, node, data, fuse):
    bindfs = {"bindfs": {"bindfs_binary": "bindfs", "mount_base_dir": "/var/crane/bindfs"}}
    job = runtime.start_pod(node.job(), MANAGED | bindfs, **AS_ROOT)
    check_root_in_the_container_is_alice_in_her_mount(runtime, job, data)
    step = job.launch(runtime.container(job, "true", mounts={"absent": "/data"}))
    assert step.finish() == ("Failed", 324)
    assert f"cannot mount {HOME}/absent with bindfs" in log_of(step)[0]
    assert os.listdir("/var/crane/bindfs") == []


def test_an_images_groups_are_left_out_and_a_cdi_device_is_put_in(runtime, node):
    device = {
        "name": "one",
        "containerEdits": {"deviceNodes": [{"path": "/dev/card", "hostPath": "/dev/zero"}]},
    }
    cdi = {"cdiVersion": "0.6.0", "kind": "crane.test/card", "devices": [device]}
    (runtime.home / "cdi/card.json").write_text(json.dumps(cdi))
    runtime.load(image.archive("localhost/groups:1", b"disk:x:6:user\n"))
    job = runtime.start_pod(node.job())
    meta = {"image": {"image": "localhost/groups:1"}, "cdi_devices": ["crane.test/card=one"]}
    step = job.launch(runtime.container(job, "id -G; head -c 5 /dev/card | wc -c", **meta))
    assert step.finish() == ("Completed", 0), log_of(step)
    assert log_of(step) == [f"{ALICE} {LAB}", "5"]
