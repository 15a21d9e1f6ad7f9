"""containerd with the systemd cgroup driver, which keeps containers in slices and so outside craned's cgroups."""

import json
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from ..containers import Containerd, installed, log_of
from ..standins import CSUPERVISOR, MIB, V2, cgroups, processes, resources, until
from ..test_containers_alike import spin
from .machine import IS_GUEST, Machine

pytestmark = pytest.mark.skipif(
    not (IS_GUEST and V2 and installed()), reason="needs a v2 guest with systemd, and containerd"
)


def slices():
    return sorted(cgroups.MOUNT.glob("crane_job_*.slice/**/"))


def test_slices_hold_the_limits_and_go_with_the_job():
    with closing(Machine(companions=False)) as machine, Containerd(systemd=True) as runtime:
        job = runtime.start_pod(machine.job(42, resources(1.0, memory=512 * MIB)))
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


def test_the_jobs_cpu_time_counts_a_container_in_a_slice():
    def recorded():
        shown = subprocess.check_output([CSUPERVISOR, "show", "--json", "43"])
        return json.loads(shown)["cpu_seconds"]

    with closing(Machine(companions=False)) as machine, Containerd(systemd=True) as runtime:
        job = runtime.start_pod(machine.job(43, resources(1.0, memory=512 * MIB)))
        step = job.launch(runtime.container(job, spin(10)))
        assert step.finish() == ("Completed", 0), log_of(step)
        worker = job.extern.worker_pid
        job.end()
        until(lambda: not processes.alive(worker), "the job's record")
        assert 10 <= recorded() < 20
