"""`csupervisor stat`."""

import json
import os
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.harness import CSUPERVISOR, HIDE_CGROUPS

from .doors import ALL, JOB, through
from .local import MIB, becoming
from .standins import BOB, V2, until

BURN = "while ((SECONDS < 2)); do :; done"
HOLD = "dd if=/dev/zero bs=40M count=1 status=none | linger holder"


@pytest.fixture
def on_disk():
    """A file of alice's whose pages are cache, and not shared memory as on the node's own directories."""
    with tempfile.NamedTemporaryFile(dir=Path(__file__).parent) as file:
        if subprocess.getoutput(f"stat -f -c %T {file.name}") == "tmpfs":
            pytest.skip("the checkout is not on a disk")
        os.fchown(file.fileno(), 1000, 1000)
        yield file.name


def stat_as(user, *words):
    done = subprocess.run([*becoming(user), CSUPERVISOR, "stat", *words], capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done


@pytest.mark.kernel
def test_it_reads_a_jobs_use_from_its_cgroup(door):
    door.start(f"({BURN}); {HOLD} & await go")
    job = until(lambda: [one for one in door.json("stat") if one["memory"] > 40 * MIB], "the memory")[0]
    assert (job["memory"] < 60 * MIB, job["memory_limit"], job["cpu_seconds"] > 0.05) == (
        True,
        256 * MIB,
        True,
    )
    door.site.open_gate("go")
    door.finish()


@through(*ALL)
def test_it_shows_a_jobs_steps_processes_cpu_and_memory_without_page_cache(door, on_disk, users_can_run_it):
    door.start(f"mark task; ({BURN}); head -c 100M /dev/zero >{on_disk}; {HOLD} & await go")
    holder, task = door.site.process("holder"), door.site.process("task")
    job = until(lambda: (found := door.json("stat")[0])["memory"] > 40 * MIB and found, "the memory")
    assert (job["job_id"], job["user"], job["state"], job["memory_limit"]) == (
        JOB,
        "alice",
        "running",
        256 * MIB,
    )
    assert job["cpu_seconds"] > 0.05 and job["waiting_for"] == []
    counts = dict(map(str.split, (door.cgroup() / "memory.stat").read_text().splitlines()))
    cached = int(counts["file" if V2 else "total_cache"])
    assert cached >= 50 * MIB > job["memory"]
    assert [(step["step_id"], step["state"], step["tasks"]) for step in job["steps"]] == [(1, "running", 1)]
    assert {task.pid, holder.pid} <= {one["pid"] for one in job["processes"]}
    assert {one["step_id"] for one in job["processes"]} == {1}
    door.site.open_gate("go")
    door.finish()
    assert door.json("stat") == []


@through("run")
def test_without_cgroups_it_goes_by_the_process_tree(door):
    site = door.site
    site.wrapper = HIDE_CGROUPS
    running = site.start_job(f"mark task; ({BURN}); {HOLD} & await go")
    pids = {site.process("holder").pid, site.process("task").pid}
    job = until(lambda: (found := door.json("stat")[0])["memory"] > 40 * MIB and found, "the memory")
    assert pids <= {one["pid"] for one in job["processes"]} and job["cpu_seconds"] > 0.05
    site.open_gate("go")
    assert running.wait().status == 0


@pytest.mark.parametrize("hook", ["Prolog", "TaskProlog", "TaskEpilog", "Epilog"])
def test_it_names_the_hook_that_a_job_waits_for_and_only_root_reads_roots_output(
    node, users_can_run_it, hook
):
    gate = node.gate()
    key = {
        "Prolog": "prologs",
        "Epilog": "epilogs",
        "TaskProlog": "task_prologs",
        "TaskEpilog": "task_epilogs",
    }
    job = node.job(**{key[hook]: [path := node.script("slow", f"echo mounting; {gate}")]}).start(
        wait=hook != "Prolog"
    )
    if hook == "Epilog":
        job.end()
    elif hook != "Prolog":
        job.launch(job.batch("true"))
    gate.reached()
    for user, output in (("root", ["mounting"]), ("alice", ["mounting"] if "Task" in hook else [])):
        (wait,) = json.loads(stat_as(user, "--json").stdout)[0]["waiting_for"]
        assert (wait["what"].startswith(f"{hook} {path}"), wait["output"]) == (True, output)
    assert f"waiting for {hook} {path}" in stat_as("root").stdout
    gate.open()
    job.extern.wait_for("Running")


def test_it_names_the_job_whose_epilog_is_in_the_way(node):
    gate = node.gate()
    node.job(epilogs=[node.script("slow", str(gate))]).start().end()
    gate.reached()
    later = node.job().start(wait=False)

    def waits():
        return [
            wait["what"]
            for job in json.loads(node.command("stat", "43", "--json").stdout)
            for wait in job["waiting_for"]
        ]

    until(lambda: waits() == ["the Epilog of job 42"], "the wait to show")
    gate.open()
    later.extern.wait_for("Running")


def test_users_see_their_own_jobs_and_no_others(node, users_can_run_it):
    node.job(42).start()
    node.job(43, uid=BOB).start()
    seen = {
        user: [job["job_id"] for job in json.loads(stat_as(user, "--json").stdout)]
        for user in ("root", "alice", "bob")
    }
    assert seen == {"root": [42, 43], "alice": [42], "bob": [43]}
    refused = stat_as("bob", "42", "--json")
    assert (refused.returncode, json.loads(refused.stdout)) == (1, []) and "is not yours" in refused.stderr


def socket_of_job_42():
    with open("/proc/net/unix") as sockets:
        (name,) = {line.split("@")[1].strip() for line in sockets if "@csupervisor-stat-42-" in line}
    return name


def test_a_supervisor_tells_another_user_nothing_even_if_asked_directly(node, job):
    name = socket_of_job_42()

    def answer(uid):
        with socket.socket(socket.AF_UNIX) as connection:
            os.seteuid(uid)
            try:
                connection.connect(f"\0{name}")
            finally:
                os.seteuid(0)
            return connection.recv(1)

    assert (answer(1000), answer(BOB)) == (b"{", b"")


@pytest.mark.parametrize("earlier_questions", [0, 200])
def test_a_supervisor_that_is_stopped_is_named_and_the_others_are_shown(node, earlier_questions):
    stopped, _ = node.job(42).start().extern.worker_pid, node.job(43).start()
    os.kill(stopped, signal.SIGSTOP)
    for _ in range(earlier_questions):
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as connection:
            connection.connect_ex(f"\0{socket_of_job_42()}")
    done = node.command("stat", "--json")
    os.kill(stopped, signal.SIGCONT)
    assert (done.returncode, [job["job_id"] for job in json.loads(done.stdout)]) == (1, [43])
    assert "job 42 has not answered" in done.stderr
