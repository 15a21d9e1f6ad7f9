"""containerd with the systemd cgroup driver, which keeps containers in slices and so outside craned's cgroups.

This needs the machine's own systemd, and takes craned's paths, so it runs only in the throw-away guest of
`make test ARGS=systemd`.
"""

import os
import subprocess
from pathlib import Path

import pytest

from .containers import Containerd, installed, log_of
from .standins import CSUPERVISOR, HOME, MIB, Job, cgroups, processes, resources, until
from .standins.cfored import Cfored
from .standins.craned import Craned

pytestmark = pytest.mark.skipif(
    not (os.path.isdir("/run/guest") and os.path.isdir("/run/systemd/system") and installed()),
    reason="needs the systemd guest, and containerd",
)


@pytest.fixture
def craned():
    subprocess.run(
        ["useradd", "--non-unique", "--uid", "1000", "--home-dir", HOME, "-m", "alice"], check=True
    )
    (cgroups.MOUNT / "cgroup.subtree_control").write_text("+cpu +cpuset +io +memory")
    (craned := Craned(CSUPERVISOR)).start()
    yield craned
    for supervisor in craned.supervisors:
        print(supervisor.log.read_text())
    craned.stop()


def slices():
    return sorted(cgroups.MOUNT.glob("crane_job_*.slice/**/"))


def test_slices_hold_the_limits_and_go_with_the_job(craned):
    with Containerd(systemd=True) as runtime:
        job = runtime.start_pod(Job(craned, Cfored(), 42, resources(1.0, memory=512 * MIB)))
        hog = "dd if=/dev/zero of=/dev/null bs=150M count=1"
        step = job.launch(runtime.container(job, hog, {"res": resources(1.0, memory=64 * MIB)}))
        assert step.finish() == ("OutOfMemory", 256 + 9), log_of(step)
        assert (slices()[0] / "memory.max").read_text() == f"{512 * MIB}\n"

        step = job.launch(runtime.container(job, "echo ready; exec sleep 600", {"res": resources(0.5)}))
        until(lambda: log_of(step))
        (own,) = [path for path in slices() if "-container_" in path.name]
        assert (own / "cpu.max").read_text() == "50000 100000\n"
        (procs,) = own.glob("*.scope/cgroup.procs")
        pid = int(procs.read_text())
        step.kill_worker()
        until(lambda: not processes.alive(pid) and not own.exists(), "the container's end")

        job.end()
        until(lambda: not (runtime.leftovers() or slices()), "the pod's end")
        units = subprocess.check_output(["systemctl", "list-units", "--all", "--no-legend", "crane_job_*"])
        assert (units, list(Path("/run/systemd/transient").glob("crane_job_*"))) == (b"", [])
