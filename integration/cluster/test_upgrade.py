"""`dpkg --install` of a new deb under jobs that an old one began. It runs only with `--debs OLD NEW`."""

import os
import signal
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from . import machines, site

PROGRAM = "/usr/bin/csupervisor"
SMALL = ("--cpus-per-task", "0.18", "--mem", "150M")
HERE = (*SMALL, "--nodelist", "node1")
BOTH = ["node1", "node2"]


def install(deb):
    subprocess.run(["dpkg", "--install", deb], check=True, env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"})


@pytest.fixture
def new_deb(request, monkeypatch, tmp_path):
    """Installs the old deb on an overlay of /usr. The private node has already covered dpkg's database."""
    old, new = request.config.getoption("debs") or pytest.skip("needs --debs OLD.deb NEW.deb")
    (layers := Path("/run") / tmp_path.name).mkdir()
    for name in ("upper", "work"):
        (layers / name).mkdir()
    options = f"lowerdir=/usr,upperdir={layers}/upper,workdir={layers}/work"
    subprocess.run(["mount", "-t", "overlay", "-o", options, "overlay", "/usr"], check=True)
    try:
        install(old)
        monkeypatch.setattr(request.config.option, "supervisor", PROGRAM)
        for module in (machines, site):
            monkeypatch.setattr(module, "CSUPERVISOR", PROGRAM)
        yield new
    finally:
        subprocess.run(["umount", "--lazy", "/usr"], check=True)


def is_old(worker):
    return os.readlink(f"/proc/{worker}/exe").endswith(" (deleted)")


def runs(cluster, hook):
    """How often the hook has run, by job and node."""
    seen = [(one, node) for node in BOTH for one in cluster.seen.all(f"{hook}@{node}")]
    return Counter((int(one.env["CRANE_JOB_ID"]), node) for one, node in seen)


@pytest.mark.ours
def test_jobs_go_on_through_an_upgrade(new_deb, start, gate, mode):
    tasks, hooks, never = gate(), gate(), gate()
    cluster = start(
        nodes=2,
        mode=mode,
        prolog=f'#CHOOK --directives\n[ "$CRANE_JOB_NAME" != in-prolog ] || {hooks}\necho export FROM=prolog',
        epilog=f'[ "$CRANE_JOB_NAME" != in-epilog ] || {hooks}',
        hooks={"TaskProlog": "echo export ALSO=task-prolog", "TaskEpilog": ""},
        settings={"PrologTimeout": 300, "EpilogTimeout": 300},
    )
    node = cluster["node1"]
    say = "echo $FROM $ALSO"
    saying = cluster.script("say", say)
    inner = f"crun --quiet --cpus-per-task 0.18 --mem 100M -N2 {saying}"

    earlier = cluster.cbatch("exit 5", *HERE)
    assert earlier.result() == ("Failed", 5)
    plain = cluster.cbatch(f"{tasks}; {say}", *HERE)
    failing = cluster.cbatch(f"{tasks}; exit 3", *HERE)
    cancelled = cluster.cbatch(str(never), *HERE)
    killed = cluster.cbatch(str(never), *HERE, "--no-requeue")
    stepping = cluster.cbatch(f"{inner}; {tasks}; {inner}", *SMALL, "-N2")
    crun = cluster.crun(*HERE, cluster.script("echo", 'echo ready; read -r word; echo "$word"; exit 4'))
    assert crun.read_line() == "ready\n"
    tasks.reached(3), never.reached(2)
    in_prolog = cluster.cbatch(say, *HERE, "--job-name", "in-prolog")
    in_epilog = cluster.cbatch("true", *HERE, "--job-name", "in-epilog")
    hooks.reached(2)
    before = node.shown(earlier)

    for each in cluster.nodes:
        each.run(PROGRAM, "check")
    install(new_deb)
    for each in cluster.nodes:
        each.run(PROGRAM, "check")
        for command in ("node", "stat", "metrics"):
            each.run(PROGRAM, command)

    fresh = cluster.cbatch(f"{tasks}; {inner}", *SMALL, "-N2")
    hooks.open()  # A new job waits for the node's Epilogs.
    tasks.reached(4)
    assert [is_old(node.worker(f"{job.id}.0")) for job in (plain, fresh)] == [True, False]
    cancelled.cancel()
    os.kill(node.worker(f"{killed.id}.1"), signal.SIGKILL)
    crun.type("after\n")
    tasks.open()
    assert (crun.finish().stdout, crun.returncode) == ("after\n", 4)
    new_crun = cluster.crun(*HERE, saying).finish()
    assert (new_crun.stdout, new_crun.returncode) == ("prolog task-prolog\n", 0)

    expected = dict.fromkeys([plain, stepping, in_prolog, in_epilog, fresh, new_crun.job], ("Completed", 0))
    expected |= {earlier: ("Failed", 5), failing: ("Failed", 3), crun.job: ("Failed", 4)}
    expected |= {cancelled: ("Cancelled", 265), killed: ("Failed", 265)}
    assert {job.id: job.result() for job in expected} == {job.id: result for job, result in expected.items()}
    assert [stepping.step_result(step) for step in (2, 3)] == [("Completed", 0)] * 2
    for job, lines in ((plain, 1), (in_prolog, 1), (stepping, 4), (fresh, 2)):
        assert job.output == "prolog task-prolog\n" * lines

    assert (cluster.settle(), cluster.drains()) == ([], {})
    once = Counter([(job.id, "node1") for job in expected] + [(job.id, "node2") for job in (stepping, fresh)])
    assert (runs(cluster, "Prolog"), runs(cluster, "Epilog")) == (once, once)
    assert runs(cluster, "TaskEpilog") == runs(cluster, "TaskProlog")
    assert runs(cluster, "TaskEpilog").total() == len(expected) + 6  # three inner steps on two nodes
    for job in expected.keys() - {stepping, fresh}:
        assert node.shown(job)["status"] == expected[job][0]
        assert "epilog.d/50" in node.run(PROGRAM, "show", job.id).stdout
    assert before.keys() <= node.shown(earlier).keys()
