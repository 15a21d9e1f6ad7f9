"""Container steps under craned, on a real containerd: what runs, as whom, and within which limits."""

import os
import socket
import subprocess
import time
from pathlib import Path

import pytest

from .containers import Registry, image, log_of, with_containerd
from .mishaps import mounted
from .standins import ALICE, BOB, HOME, LAB, MIB, PROBE, cgroups, resources, until

containerd, runtime = with_containerd("stable")
native = pytest.mark.native
HOG = "dd if=/dev/zero of=/dev/null bs=150M count=1"
WARNING = {"signal_number": 10, "signal_time": 1, "signal_flag": "BATCH_ONLY"}


def refusal(job, frame, code):
    """The one line in the log of a step that must fail."""
    step = job.launch(frame)
    assert step.finish() == ("Failed", code)
    (line,) = log_of(step)
    assert line.startswith("csupervisor: ") and step.reports[-1].reason in line
    return line


@native
def test_a_container_is_one_more_task_between_the_hooks(runtime, node):
    job = node.job(
        prologs=[node.probed("prolog")],
        epilogs=[node.probed("epilog")],
        task_prologs=[node.probed("task-prolog", "echo export FROM=prolog; echo print hello")],
        task_epilogs=[node.probed("task-epilog")],
    )
    runtime.start_pod(job)
    script = "echo $FROM $OWN $CRANE_JOB_ID $PWD; echo oops >&2; exit 3"
    step = job.launch(runtime.container(job, script, env={"OWN": "own", "CRANE_JOB_ID": "1"}, workdir="/tmp"))
    assert step.finish() == ("Failed", 3)
    assert (log_of(step, "stdout"), log_of(step, "stderr")) == (["hello", "prolog own 42 /tmp"], ["oops"])
    assert runtime.containers() == []
    directory = Path(HOME, "42.out")
    owners = [(path.stat().st_uid, path.stat().st_mode & 0o777) for path in (directory, *directory.iterdir())]
    assert owners == [(ALICE, 0o700), (ALICE, 0o600)]
    assert job.run(job.batch(f"{PROBE} script\nexit", type="Container")) == ("Completed", 0)
    assert job.end() == ("Completed", 0)
    until(lambda: "epilog" in node.seen.names)
    assert node.seen.names[:3] == ["prolog", "task-prolog", "task-epilog"]


@native
def test_craned_and_the_network_plugins_find_their_labels(runtime, node):
    dns = {
        "cluster_domain": "crane.test",
        "servers": ["127.0.0.2"],
        "searches": ["lab"],
        "options": ["ndots:2"],
    }
    job = runtime.start_pod(
        node.job(),
        {"dns_config": dns},
        namespace={},
        labels={"team": "a", "uid": "0", "cranesched": "no"},
        annotations={"note": "b"},
        dns_servers=["127.0.0.3"],
        ports=[{"container_port": 8000, "host_port": 18000}],
    )
    serve = "hostname; cat /etc/resolv.conf; tty >/tmp/tty; echo ready; nc -l -p 8000 -e cat /tmp/tty"
    step = job.launch(runtime.container(job, serve, {"name": "web"}, tty=True, stdin=True))
    until(lambda: "ready" in log_of(step))
    (pod,), (container,) = runtime.pods(), runtime.containers()
    common = {"cranesched": "true", "job_id": "42", "job_name": "demo", "uid": "1000"}
    assert (pod.metadata.name, pod.metadata.namespace) == ("job-42-node1", "cranesched")
    assert dict(pod.labels).items() >= (common | {"team": "a"}).items()
    assert dict(container.labels).items() >= (common | {"step_id": "1", "step_name": "web"}).items()
    assert pod.annotations["cranesched.internal/fqdn"] == "job-42-node1.crane.test"
    assert pod.annotations["note"] == "b"

    def fetch():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", 18000)) == 0 and client.recv(100)

    assert until(fetch).startswith(b"/dev/pts/")
    assert step.finish() == ("Completed", 0)
    resolver = ["search crane.test lab", "nameserver 127.0.0.3", "nameserver 127.0.0.2", "options ndots:2"]
    assert log_of(step) == ["job-42-node1", *resolver, "ready"]


@native
def test_a_user_runs_as_themselves_and_cannot_become_more(runtime, node):
    job = runtime.start_pod(node.job())
    shown = "id -u; id -G; grep -E 'NoNewPrivs|CapBnd' /proc/self/status; cat /proc/self/oom_score_adj"
    step = job.launch(runtime.container(job, shown))
    assert step.finish() == ("Completed", 0)
    assert log_of(step) == ["1000", f"1000 {LAB}", "CapBnd:\t0000000000000000", "NoNewPrivs:\t1", "0"]

    runtime.load(image.archive("localhost/groups:1", b"disk:x:6:user\n"))
    frame = runtime.container(job, "echo ran", image={"image": "localhost/groups:1"})
    assert "groups [6]" in refusal(job, frame, 324)


@native
@pytest.mark.parametrize(
    ("pod", "words"),
    [
        ({"run_as_user": 0}, "only as uid 1000"),
        ({"run_as_group": BOB}, "a group of theirs"),
        ({"namespace": {"pid": "TARGET"}}, "namespaces"),
        ({"namespace": {}, "ports": [{"container_port": 80, "host_port": 80}]}, "port 80: Permission denied"),
        ({"labels": {"containerd.io/gc.root": "yes"}}, "the container runtime's own"),
        ({"userns": True}, "needs a range for alice in /etc/subuid"),
    ],
    ids=["root", "group", "target", "port", "label", "no subuid"],
)
def test_a_pod_that_would_give_the_user_more_is_never_made(runtime, node, pod, words):
    Path("/etc/subuid").write_text("")
    job = runtime.start_pod(node.job(), **pod)
    assert words in refusal(job, runtime.container(job, "echo ran"), 323)
    assert runtime.pods() == []


@native
def test_a_container_is_not_started_as_an_mpi_job_of_size_one(runtime, node):
    job, mpi = runtime.start_pod(node.job()), {"CRANE_MPI_TYPE": "pmix"}
    assert "MPI rank" in refusal(job, runtime.container(job, "echo ran", env=mpi), 331)
    assert "MPI rank" in refusal(job, runtime.container(job, "echo ran", {"env": mpi}), 331)
    frame = runtime.container(job, "true", {"env": mpi}, env={"CRANE_MPI_TYPE": "none"})
    assert job.run(frame) == ("Completed", 0)


@native
def test_a_user_namespace_that_the_runtime_ignores_fails_the_step(runtime, node):
    if runtime.version() >= (1, 7):
        pytest.skip("this containerd has user namespaces")
    for name in ("subuid", "subgid"):
        Path("/etc", name).write_text("alice:100000:65536\n")
    job = runtime.start_pod(node.job(), userns=True, run_as_user=0, run_as_group=0)
    assert "ignored the pod's user namespace" in refusal(job, runtime.container(job, "echo ran"), 323)


@native
def test_mounts_are_opened_as_the_user(runtime, node):
    private, data = node.scratch / "private", Path(HOME, "data")
    (private / "open").mkdir(parents=True)
    private.chmod(0o700)
    data.mkdir()
    os.chown(data, ALICE, ALICE)
    Path(HOME, "note").write_text("noted\n")
    job = runtime.start_pod(node.job())
    step = job.launch(
        runtime.container(job, "cat /note >/data/copy", mounts={"data": "/data", "note": "/note"})
    )
    assert step.finish() == ("Completed", 0)
    assert ((data / "copy").read_text(), (data / "copy").stat().st_uid) == ("noted\n", ALICE)

    Path(HOME, "link").symlink_to(private / "open")
    for source, why in [
        (private / "open", "Permission denied"),
        ("link", "Permission denied"),
        ("no", "No such"),
    ]:
        line = refusal(job, runtime.container(job, "echo ran", mounts={str(source): "/data"}), 324)
        assert f"cannot mount {Path(HOME, source)} for alice: {why}" in line


@native
def test_the_runtime_makes_and_enters_nothing_inside_a_mount(runtime, node):
    """It would do so as root."""
    top = node.scratch / "top"
    (top / "private/open").mkdir(parents=True)
    (top / "private").chmod(0o700)
    runtime.load(image.archive("localhost/links:1", links=(("link", "m/private/open"),)))
    job, mounts = runtime.start_pod(node.job()), {str(top): "/m"}
    lines = [
        refusal(job, runtime.container(job, "true", **{"mounts": mounts} | meta), 324)
        for meta in (
            {"workdir": "/link", "image": {"image": "localhost/links:1"}},
            {"mounts": mounts | {HOME: "/m/new"}},
        )
    ]
    assert "the working directory /link is inside the mount at /m" in lines[0]
    assert "the mount point /m/new is inside the mount at /m" in lines[1]
    assert os.listdir(top) == ["private"]
    step = job.launch(runtime.container(job, "ls", mounts=mounts, workdir="/m"))
    assert (step.finish(), log_of(step)) == (("Completed", 0), ["private"])


@native
def test_a_mount_keeps_what_is_below_it_and_stays_read_only(runtime, node):
    """On a node with systemd every mount is shared, so that unmounting a copy could unmount its original."""
    top = node.scratch / "top"
    top.mkdir()
    setup = f"""mount -t tmpfs tmpfs {top}; mount --make-shared {top}; mkdir {top}/below
                mount -t tmpfs tmpfs {top}/below; echo kept >{top}/below/file; mount -o remount,bind,ro {top}"""
    subprocess.run(["sh", "-ec", setup], check=True)
    try:
        job = runtime.start_pod(node.job())
        step = job.launch(runtime.container(job, "cat /m/below/file; ! touch /m/x", mounts={str(top): "/m"}))
        assert step.finish() == ("Completed", 0)
        assert log_of(step, "stdout") == ["kept"]
        assert (top / "below/file").read_text() == "kept\n"
    finally:
        subprocess.run(["umount", "--recursive", top], check=True)


@native
def test_the_runtime_writes_to_no_log_that_the_user_could_not(runtime, node):
    kept = node.scratch / "of-root"
    kept.write_text("")
    (directory := Path(HOME, "42.out")).mkdir()
    os.chown(directory, ALICE, ALICE)
    (directory / "1.node1.log").symlink_to(kept)
    job = runtime.start_pod(node.job())
    step = job.launch(runtime.container(job, "echo ran"))
    assert step.finish() == ("Failed", 324)
    assert f"cannot create {directory}/1.node1.log" in step.reports[-1].reason
    assert kept.read_text() == ""


@native
@pytest.mark.parametrize(("status", "code"), [(3, 3), (0, 324)])
def test_a_log_takes_no_room_that_is_denied_to_its_user_and_its_container_goes_on(
    runtime, node, status, code
):
    """Blocks that are reserved for root stand in for a quota."""
    disk, image_file = node.scratch / "disk", node.scratch / "disk.img"
    disk.mkdir()
    subprocess.run(["mkfs.ext4", "-q", "-m50", "-O", "^has_journal", image_file, "16M"], check=True)
    with mounted(disk, "-o", "loop", image_file):
        disk.chmod(0o777)
        job = runtime.start_pod(node.job())
        step = job.launch(
            runtime.container(job, f"head -c 12000000 /dev/zero; exit {status}", {"cwd": str(disk)})
        )
        assert step.finish() == ("Failed", code)
        assert MIB < (disk / "42.out/1.node1.log").stat().st_size < 8 * MIB
        assert "the rest of the container's output is dropped" in step.log.read_text()


@pytest.mark.kernel
@pytest.mark.lengthy
def test_a_task_epilog_finds_the_whole_log(runtime, node):
    last = node.script("last", "tail -n 1 42.out/1.node1.log >last")
    job = runtime.start_pod(node.job(task_epilogs=[last]))
    assert job.run(runtime.container(job, "seq 2000")) == ("Completed", 0)
    assert Path(HOME, "last").read_text().endswith(" stdout F 2000\n")


@pytest.mark.v1_guest
@pytest.mark.kernel
@pytest.mark.lengthy
def test_a_container_is_held_to_its_steps_limits(runtime, node):
    job = runtime.start_pod(node.job(res=resources(memory=512 * MIB)))
    small = {"res": resources([0], memory=64 * MIB)}
    step = job.launch(runtime.container(job, f"nproc; exec {HOG}", small))
    assert step.finish() == ("OutOfMemory", 256 + 9)
    cpus, last = log_of(step)
    assert cpus == "1"
    assert "out of memory" in last and "limit 64 MiB, peak 6" in last


@native
@pytest.mark.kernel
@pytest.mark.lengthy
def test_a_container_is_held_to_its_jobs_limit_and_is_in_its_freezer(runtime, node):
    job = runtime.start_pod(node.job(res=resources(0.5, memory=100 * MIB)))
    large = {"res": resources(0.5, memory=512 * MIB)}
    assert job.run(runtime.container(job, HOG, large))[0] == "OutOfMemory"
    step = job.launch(runtime.container(job, "echo ready; sleep 600"))
    until(lambda: log_of(step))
    pids = cgroups.processes(f"{step.cgroup}/user")
    assert pids and all("/job_42/" in cgroups.of_process(pid, "freezer") for pid in pids)
    step.terminate()
    assert step.finish() == ("Cancelled", 256 + 9)


@native
def test_signals_and_the_time_limit_reach_a_container(runtime, node):
    job = runtime.start_pod(node.job())
    script = (
        "trap 'echo warned' USR1; trap 'echo saved; exit' TERM; echo ready; while :; do sleep 9 & wait; done"
    )
    step = job.launch(runtime.container(job, script, {"signals": [WARNING]}))
    until(lambda: log_of(step))
    step.change_time(limit=int(time.time()) - step.frame.step_spec.start_time.seconds + 3)
    assert step.finish() == ("ExceedTimeLimit", 325)
    assert log_of(step, "stdout") == ["ready", "warned", "saved"]
    assert "time limit reached" in log_of(step)[-1]


@native
def test_images_are_pulled_by_policy_with_credentials_that_are_kept_nowhere(runtime, node):
    job = runtime.start_pod(node.job(init={"debug_level": "trace"}, task_epilogs=["/bin/true"]))
    with Registry("alice", "s3cret-word") as registry:

        def frame(tag, password="s3cret-word", **fields):
            login = {"username": "alice", "password": password, "server_address": registry.host}  # as ccon
            return runtime.container(
                job, "true", image={"image": f"{registry.host}/own:{tag}", **login, **fields}
            )

        def pulls(frame):
            registry.requests.clear()
            assert job.run(frame) == ("Completed", 0)
            return bool(registry.requests)

        assert "not on this node" in refusal(job, frame("1", pull_policy="Never"), 323)
        assert "'Often' is not one of" in refusal(job, frame("1", pull_policy="Often"), 323)
        assert "401" in refusal(job, frame("1", password="s3cret-typo"), 323)
        assert [pulls(frame("1")), pulls(frame("1")), pulls(frame("1", pull_policy="Always"))] == [1, 0, 1]

        registry.open.clear()
        registry.requests.clear()
        step = job.launch(frame("2"))  # so ExecuteStep has been answered
        until(lambda: registry.requests)
        places = ["/var/lib/csupervisor", "/var/crane", "/run/csupervisor", HOME]
        assert subprocess.run(["grep", "-rlsD", "skip", "s3cret", *places], capture_output=True).stdout == b""
        step.terminate()
        assert step.finish()[0] == "Cancelled"


@native
def test_an_image_that_one_user_has_pulled_with_a_login_is_not_open_to_another(runtime, node):
    alices, bobs = runtime.start_pod(node.job()), runtime.start_pod(node.job(uid=BOB))
    with Registry("alice", "word") as registry:
        image, login = {"image": f"{registry.host}/own:1"}, {"username": "alice", "password": "word"}

        def of_bob(**fields):
            return runtime.container(bobs, "true", {"cwd": "/home/bob"}, image=image | fields)

        assert alices.run(runtime.container(alices, "true", image=image | login)) == ("Completed", 0)
        assert [bobs.run(of_bob()), bobs.run(of_bob(pull_policy="Never"))] == [("Failed", 323)] * 2
        assert [bobs.run(of_bob(**login)), bobs.run(of_bob(pull_policy="Never"))] == [("Completed", 0)] * 2


@native
def test_what_the_runtime_refuses_fails_the_step_in_its_words(runtime, node):
    job = runtime.start_pod(node.job())
    assert "/no/such" in refusal(job, runtime.container(job, "", command="/no/such"), 324)
    assert "names no image" in refusal(job, runtime.container(job, "", image={}), 323)
    assert job.run(runtime.container(job, "kill -TERM $$")) == ("Failed", 256 + 15)
    assert node.cranectld.drains == []


def test_a_container_knows_its_user_and_no_variable_gives_it_a_gpu(runtime, node):
    job = runtime.start_pod(node.job())
    frame = runtime.container(
        job, "echo $USER $NVIDIA_VISIBLE_DEVICES", env={"NVIDIA_VISIBLE_DEVICES": "all"}
    )
    frame.step_spec.env.pop("USER", None)
    step = job.launch(frame)
    assert (step.finish(), log_of(step)) == (("Completed", 0), ["alice void"])


def test_a_container_whose_gpus_have_no_cdi_names_is_refused(runtime, node):
    job = runtime.start_pod(node.job())
    frame = runtime.container(job, "true")
    frame.step_spec.res.gres.name_type_map["gpu"].type_slots_map["a100"].slots.append("/dev/nvidia2")
    assert "DeviceCDIRegex" in refusal(job, frame, 323)
