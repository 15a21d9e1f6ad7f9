"""A container is a task like any other: its shared memory, resource limits, CPU time and devices."""

import os
import resource
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from .containers import log_of, with_containerd
from .containers.containerd import pb
from .standins import HOME, MIB, SLOWDOWN, resources, until
from .test_containers import refusal

containerd, runtime = with_containerd("stable")
native = pytest.mark.native
SHM_KIB = "df -k /dev/shm | awk 'END {print $2}'"


def spin(seconds):
    """A script that runs until the kernel has counted so much CPU time for it."""
    used = "read -r line </proc/$$/stat; set -- $line; hundredths=$((${14} + ${15}))"
    return f"while {used}; [ $hundredths -lt {seconds * 100:.0f} ]; do :; done"


def check_shared_memory(runtime, node, config=(), **pod):
    job = runtime.start_pod(node.job(res=resources(memory=300 * MIB)), config, **pod)
    fill = "dd if=/dev/zero of=/dev/shm/data bs=1M count=100 2>/dev/null"
    step = job.launch(runtime.container(job, f"{fill} && {SHM_KIB} && grep ' /dev/shm ' /proc/mounts"))
    assert step.finish() == ("Completed", 0), log_of(step)
    size, mount = log_of(step)
    assert int(size) == 300 * 1024 and "nosuid,nodev,noexec" in mount
    return job


def check_limits(runtime, node, config=(), **pod):
    """Those of this process are craned's from now on, and the runtime has started without them."""
    lowered = {resource.RLIMIT_MEMLOCK: 40960, resource.RLIMIT_CORE: 4096, resource.RLIMIT_MSGQUEUE: 1234}
    before = {number: resource.getrlimit(number) for number in lowered}
    try:
        for number, soft in lowered.items():
            resource.setrlimit(number, (soft, before[number][1]))
        job, show = runtime.start_pod(node.job(), config, **pod), "grep -v 'file locks' /proc/self/limits"
        step = job.launch(runtime.container(job, show))
        assert step.finish() == ("Completed", 0), log_of(step)
        assert job.run(job.batch(show, type="Container")) == ("Completed", 0)
    finally:
        for number, both in before.items():
            resource.setrlimit(number, both)
    assert log_of(step) == Path(HOME, "Crane-42.out").read_text().splitlines()
    assert "Max locked memory 40960 " in " ".join(" ".join(log_of(step)).split())


@native
def test_shared_memory_holds_as_much_as_the_jobs_memory_and_counts_against_it(runtime, node):
    job = check_shared_memory(runtime, node)
    more = "exec dd if=/dev/zero of=/dev/null bs=230M count=1"
    assert job.run(runtime.container(job, more))[0] == "OutOfMemory"
    assert job.run(runtime.container(job, f"rm /dev/shm/data; {more}")) == ("Completed", 0)


@native
def test_the_nodes_shared_memory_is_never_resized(runtime, node):
    before = os.statvfs("/dev/shm")
    job = runtime.start_pod(node.job(), namespace={"network": "NODE", "ipc": "NODE"})
    step = job.launch(runtime.container(job, SHM_KIB))
    assert (step.finish(), log_of(step)) == (("Completed", 0), [str(before.f_blocks * before.f_frsize >> 10)])


@native
def test_resource_limits_are_those_of_an_ordinary_task(runtime, node):
    check_limits(runtime, node)


@pytest.mark.v1_guest
@pytest.mark.kernel
@pytest.mark.lengthy
def test_the_jobs_cpu_time_counts_each_container_once(runtime, node):
    job = runtime.start_pod(node.job(epilogs=[node.probed("epilog")]))
    for _ in range(2):
        step = job.launch(runtime.container(job, spin(SLOWDOWN)))
        assert step.finish() == ("Completed", 0), log_of(step)
    job.end()
    until(lambda: "epilog" in node.seen.names)
    assert 2 <= float(node.seen["epilog"].env["CRANE_JOB_CPU_SECONDS"]) / SLOWDOWN < 4


@native
def test_a_device_that_cdi_did_not_give_cannot_be_mounted_in(runtime, node):
    os.mknod(other := f"/run/other-gpu-{os.getpid()}", stat.S_IFCHR, os.makedev(10, 229))  # as /dev/fuse
    try:
        os.chmod(other, 0o666)
        job = runtime.start_pod(node.job())
        step = job.launch(runtime.container(job, "test -c /gpu && : </gpu", mounts={other: "/gpu"}))
        assert step.finish()[0] == "Failed" and "Operation not permitted" in log_of(step)[0]
    finally:
        os.unlink(other)


@native
def test_a_step_is_refused_unless_each_of_its_accelerators_has_a_cdi_name(runtime, node):
    job = runtime.start_pod(node.job())

    def frame(gres, paths, **meta):
        made = runtime.container(job, 'echo "[$ASCEND_VISIBLE_DEVICES]"', **meta)
        made.step_spec.res.gres.name_type_map[gres].type_slots_map["any"].slots.extend(paths)
        made.step_spec.env["ASCEND_VISIBLE_DEVICES"] = "0"
        return made

    for refused in (
        frame("gpu", ["/dev/accel0"]),
        frame("dcu", ["/dev/dri/renderD129"]),
        frame("npu", ["/dev/davinci3"]),
        frame("gpu", ["/dev/nvidia0", "/dev/nvidia1"], cdi_devices=["nvidia.com/gpu=0"]),
    ):
        assert "DeviceCDIRegex" in refusal(job, refused, 323)
    step = job.launch(frame("rdma", ["/dev/infiniband/uverbs0"]))
    assert (step.finish(), log_of(step)) == (("Completed", 0), ["[]"])


@native
def test_another_runtime_is_refused_at_the_pod_with_the_way_out(runtime, node):
    calls = []

    class CriO(grpc.GenericRpcHandler):
        def service(self, call):
            calls.append(call.method)
            version = pb.Version(runtime_name="cri-o", runtime_version="1.31.0").SerializeToString()
            return grpc.unary_unary_rpc_method_handler(lambda *_: version)

    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool, [CriO()])
        server.add_insecure_port(endpoint := f"unix://{node.scratch}/crio.sock")
        server.start()
        try:
            job = runtime.start_pod(node.job(), {"runtime_endpoint": endpoint, "image_endpoint": endpoint})
            line = refusal(job, runtime.container(job, "echo ran"), 323)
            assert job.end() == ("Completed", 0)
        finally:
            server.stop(0).wait()
    assert all(words in line for words in ("cri-o 1.31.0", "needs containerd", "CSUPERVISOR_FALLBACK"))
    assert (calls, node.cranectld.drains) == (["/runtime.v1.RuntimeService/Version"], [])
