"""The template from which workers are forked: it costs nothing when it fails, and passes nothing on."""

import calendar
import os
import re
import shutil
import signal
import struct
import subprocess
import sys
import sysconfig
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from .mishaps import mounted
from .standins import BOB, CSUPERVISOR, PROBE, alive, cgroups, processes, until
from .standins.tls import Certificate

pytestmark = pytest.mark.native

RUN = Path("/run/csupervisor")
SOURCE = Path(__file__).parents[1]
PACKAGED = Path(CSUPERVISOR).parents[1] / "lib/csupervisor/lib"  # there if the program is the packages'
AT_RANDOM = 25


@pytest.fixture
def node(node):
    """It neither finds a template nor leaves one."""
    node.end_template()
    yield node
    node.end_template()


def origin(pid):
    """The random bytes that the kernel gives each exec, and that a fork keeps."""
    address = dict(struct.iter_unpack("LL", Path(f"/proc/{pid}/auxv").read_bytes()))[AT_RANDOM]
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), 16, address)


def template_of(node):
    """Waits until it forks workers, and returns its pid."""

    def forks():
        job = node.job().start()
        warm = node.template_pid and origin(job.extern.worker_pid) == origin(node.template_pid)
        job.end()
        return warm

    until(forks, "a warm start")
    return node.template_pid


def sockets():
    return list(RUN.glob("template-*.sock"))


def whole_job(node, **settings):
    """Plays a job with all four hooks, and returns the origin of its extern step's worker."""
    before = len(node.seen.names)
    hooks = {name: [node.probed(name)] for name in ("prologs", "task_prologs", "task_epilogs", "epilogs")}
    job = node.job(**hooks, **settings).start()
    extern = origin(job.extern.worker_pid)
    assert job.run(job.batch("exit 3")) == ("Failed", 3)
    assert (job.end(), node.leftovers(), node.seen.names[before:]) == (("Completed", 0), [], list(hooks))
    return extern


def test_the_first_step_starts_one_template_outside_every_job(node):
    jobs = [node.job().start(wait=False) for _ in range(3)]
    for job in jobs:
        job.extern.wait_for("Running")
        job.end()
    template = template_of(node)
    assert whole_job(node) == origin(template)
    assert (node.template_pid, len(sockets())) == (template, 1)
    assert cgroups.of_process(template) == "/csupervisor/template"
    assert "/crane" not in Path(f"/proc/{template}/cgroup").read_text()


def test_the_template_exits_with_craned_and_the_jobs_go_on(node):
    """The first front's parent is a shell, which stands in for craned's process."""
    program = node.craned.program
    node.craned.program = node.script("craned", f'{program} "$@"; exit')
    first = node.job().start()
    template = until(lambda: node.template_pid, "the template")
    first.extern.kill()
    until(lambda: not alive(template), "the template to exit")
    assert sockets() == []
    node.craned.program = program
    assert first.run(first.batch("true")) == ("Completed", 0)
    first.extern.call("ShutdownSupervisor")
    until(lambda: first.extern.sequence == ["Running", "Completing(Completed, 0)"], "the job's result")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["term", "kill"])
def test_a_job_outlives_its_template_and_the_next_job_starts_another(node, number):
    template, gate = template_of(node), node.gate()
    job = node.job(task_epilogs=[node.probed("TaskEpilog")], epilogs=[node.probed("Epilog")]).start()
    step = job.launch(job.batch(f"{gate}; exit 3"))
    gate.reached()
    processes.end(template, number)
    gate.open()
    assert (step.finish(), job.end()) == (("Failed", 3), ("Completed", 0))
    assert (node.leftovers(), node.seen.names) == ([], ["TaskEpilog", "Epilog"])
    whole_job(node)
    assert template_of(node) != template


@pytest.mark.parametrize("trouble", ["stuck", "no-socket", "environment", "umask", "limits", "nice"])
def test_a_template_that_will_not_do_means_a_cold_start_and_is_replaced(node, trouble):
    template = template_of(node)
    old = origin(template)
    match trouble:
        case "stuck":
            os.kill(template, signal.SIGSTOP)
        case "no-socket":
            for path in sockets():
                path.unlink()
        case "environment":
            node.craned.env["CSUPERVISOR_STATE_DIR"] = str(node.scratch / "state")
        case "umask":
            node.craned.popen["umask"] = 0o077
        case "limits":
            node.craned.program = node.script("low", f'ulimit -Sn 777; exec {node.craned.program} "$@"')
        case "nice":
            node.craned.program = node.script("nice", f'exec nice {node.craned.program} "$@"')
    assert whole_job(node) != old
    assert template_of(node) != template and not alive(template)


MISHAPS = {
    "no-fork": """
def mishap(event, _):
    if event == "os.fork" and glob.glob(SOCKETS):
        raise BlockingIOError
""",
    "no-socket": """
def mishap(event, _):
    for path in glob.glob(SOCKETS) if event == "os.fork" else ():
        os.unlink(path)
""",
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_the_first_step_starts_although_its_template_cannot(node, mishap):
    """An audit hook brings the mishap about, between the template's bind and its first fork."""
    body = f"import glob, os, sys\nSOCKETS = '{RUN}/template-*.sock'\n{MISHAPS[mishap]}\n"
    body += "sys.addaudithook(mishap)\nfrom csupervisor.cli import main\nmain()"
    node.craned.program = node.script("unlucky", body, header=f"#!{sys.executable}\n")
    whole_job(node)
    until(lambda: not node.template_pid, "no template")
    assert sockets() == []


def test_a_template_is_not_used_once_the_installation_has_changed(node, tmp_path):
    package = (PACKAGED / "packages" if PACKAGED.exists() else SOURCE) / "csupervisor"
    copy = shutil.copytree(package, tmp_path / "csupervisor")
    old = origin(template_of(node))
    subprocess.run(["mount", "--bind", copy, package], check=True)  # in this node alone
    try:
        assert whole_job(node) != old
        node.end_template()
    finally:
        subprocess.run(["umount", "--lazy", package], check=True)


def test_it_can_be_turned_off(node):
    node.craned.env["CSUPERVISOR_WARM"] = "0"
    before = sockets()
    assert whole_job(node) != whole_job(node)
    assert (node.template_pid, sockets()) == (None, before)


def test_only_root_can_reach_the_template_or_a_jobs_socket(node):
    node.craned.popen["umask"] = 0
    template_of(node)
    job = node.job().start()
    connect = "import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])"
    for path in [*sockets(), RUN / f"job_{job.id}.sock"]:
        assert path.is_socket()
        argv = [os.path.realpath(sys.executable), "-IS", "-c", connect, path]
        done = subprocess.run(argv, user=BOB, group=BOB, extra_groups=[], capture_output=True, text=True)
        assert "PermissionError" in done.stderr


def memory_of(pid):
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            span, permissions = line.split()[:2]
            start, end = (int(address, 16) for address in span.split("-"))
            if permissions.startswith("rw"):
                yield os.pread(memory.fileno(), end - start, start)


def test_nothing_of_one_job_reaches_the_template_or_the_next_job(node):
    template, secret = template_of(node), os.urandom(8).hex()
    node.job().start().end()  # it is answered once the template has warmed up
    descriptors = len(os.listdir(f"/proc/{template}/fd"))
    job = node.job(name=secret, task_prologs=[node.script("export", f"echo export B={secret}")]).start()
    assert any(secret.encode() in block for block in memory_of(job.extern.worker_pid))
    assert job.run(job.batch("true", env={"A": secret})) == ("Completed", 0)
    job.end()
    assert node.leftovers() == []
    assert not any(secret.encode() in block for block in memory_of(template))
    assert len(os.listdir(f"/proc/{template}/fd")) == descriptors
    job = node.job(uid=BOB).start()
    assert origin(job.extern.worker_pid) == origin(template)
    assert job.run(job.batch(f"{PROBE} task; exit", cwd="/home/bob", stdout="/dev/null")) == ("Completed", 0)
    task = node.seen["task"]
    assert (secret in str(task.env), task.fds, task.numbers("Groups")) == (False, {0, 1, 2}, {BOB})


def test_a_warm_worker_sees_the_groups_of_today(node):
    job = node.job().start()
    template_of(node)
    job.run(job.batch("true"))
    groups = Path("/etc/group")
    before = groups.read_text()
    try:
        groups.write_text(before.replace("lab:x:2000:alice", "lab:x:2000:"))
        job.run(job.batch(f"{PROBE} task; exit"))
    finally:
        groups.write_text(before)
    assert node.seen["task"].numbers("Groups") == {1000}


def test_a_warm_worker_sees_the_time_zone_of_today(node):
    template, zone, kept = origin(template_of(node)), Path("/etc/localtime"), Path("/etc/localtime.kept")
    offset = 11 * 3600 + 23 * 60
    with ExitStack() as stack:
        if os.path.lexists(zone):
            stack.callback(zone.rename(kept).rename, zone)
        stack.callback(zone.unlink)
        zone.write_bytes(struct.pack(">4s16x6llBB4s", b"TZif", 0, 0, 0, 0, 1, 4, offset, 0, 0, b"ODD"))
        extern = node.job().start().extern
    assert origin(extern.worker_pid) == template
    logged = calendar.timegm(time.strptime(extern.log.read_text()[:19], "%Y-%m-%d %H:%M:%S"))
    assert logged - offset == pytest.approx(time.time(), abs=300)


def take_python_away(pid):
    """In that process's mount namespace, as an upgrade in place might."""
    paths = {sysconfig.get_path(name) for name in ("stdlib", "purelib")}
    for path in [PACKAGED] if PACKAGED.exists() else [*paths, SOURCE / "csupervisor", SOURCE / "cgroup"]:
        subprocess.run(["nsenter", f"-t{pid}", "-m", "mount", "-t", "tmpfs", "none", path], check=True)


@pytest.mark.parametrize("warm", ["1", "0"], ids=["warm", "cold"])
def test_a_running_worker_needs_no_module_from_disk(node, warm):
    """Its work here takes in TLS, a pty, X11, the config, a failed hook, a timeout and a drain."""
    node.craned.program = node.script("apart", f'exec unshare --mount {node.craned.program} "$@"')
    node.craned.env["CSUPERVISOR_WARM"] = warm
    template = origin(template_of(node)) if warm == "1" else None
    certificate = Certificate.make()
    node.cranectld.start(tls=certificate)
    node.cfored.start(tls=certificate)
    hooks = {
        "task_prologs": [node.script("export", "echo export WORD=said; echo unset")],
        "task_epilogs": [node.script("slow", "#CHOOK --timeout 0.2 --on-failure drain\nexec sleep 300")],
        "epilogs": [node.script("check", r"printf '\377\n' >&2; exit 3")],
    }
    job = node.job(tls=certificate, **hooks).start()
    x11 = {"x11": True, "x11_meta": {"cookie": "00ff", "enable_forwarding": True}}
    frames = [job.crun("echo $WORD", meta=x11), job.crun("echo $WORD", stdin="0", meta={"pty": True})]
    steps = [job.start_step(frame) for frame in (*frames, job.batch("echo $WORD"))]
    for step in job.steps:
        assert (origin(step.worker_pid) == template) == (warm == "1")
        take_python_away(step.worker_pid)
    for step in steps:
        step.execute()
    assert [step.finish() for step in steps] == [("Completed", 0)] * 3
    assert all(b"said" in node.crun(frame).stdout[0] for frame in frames)
    assert (job.end(), node.leftovers(), len(node.cranectld.drains)) == (("Completed", 0), [], 4)
    said = node.craned.output + "".join(step.log.read_text() for step in job.steps)
    assert not any(word in said for word in ("Traceback", "No module", "LookupError"))


@pytest.mark.skipif(not PACKAGED.exists(), reason="only the packages have the C program")
def test_a_warm_step_of_the_packages_starts_no_interpreter(node):
    template = origin(template_of(node))
    with mounted(PACKAGED.with_name("main.py"), "--bind", node.script("broken", "raise SystemExit(9)")):
        assert whole_job(node) == template


@pytest.mark.skipif(
    not PACKAGED.exists(), reason="only the packages' Python is sure to have immortal objects"
)
def test_an_idle_worker_of_the_packages_shares_most_of_its_memory(node):
    template_of(node)
    worker = node.job().start().extern.worker_pid
    processes.wait_until_idle()
    fields = dict(re.findall(r"(\w+): +(\d+) kB", Path(f"/proc/{worker}/smaps_rollup").read_text()))
    assert int(fields["Private_Dirty"]) < 6 * 1024
