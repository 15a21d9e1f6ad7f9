"""All that release 0.2.0 (9f1b21e) stored under craned still opens, and what it owed is run and sent.

In `state-0.2.0`, job 39 has drained the node and job 40 has ended. Every process was then killed at once,
while job 42's one task, an MPI rank, ran and job 43's drain was being refused.
"""

import json
import os
from pathlib import Path

import pytest

from tests.stored import BOOTS, figures, install

from .mishaps import STATE
from .standins import ALICE, HOME, LAB, until

SENT = "Prolog /etc/crane/gpu.sh failed for job 39: exited 1: no GPU"
OWED = "Prolog /etc/crane/disk.sh failed for job 43: exited 1: disk is full"


@pytest.fixture(params=BOOTS)
def scratch(request, node):
    """Installs the state directory, and returns the rank's scratch directory."""
    scratch = Path(node.script(node.scratch / "csupervisor.42.1.dd8d6039c0e17e14/segment", "")).parent
    os.chown(scratch, ALICE, ALICE)
    values = {"@SCRATCH@": scratch, "@BOOT@": BOOTS[request.param]}
    install(Path(__file__).with_name("state-0.2.0"), STATE, values)
    return scratch


def answer(node, *words):
    done = node.command(*words)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def drains(node):
    """Each reason, and whether cranectld has taken it."""
    listed = json.loads(answer(node, "node", "--json"))["cluster"]["drains"]
    return [(drain["reason"], bool(drain["sent"])) for drain in listed]


def test_its_drains_history_and_counters_open(node, scratch):
    assert drains(node) == [(SENT, True), (OWED, False)]
    listed = json.loads(answer(node, "show", "--list", "--json"))
    jobs = [(job["job_id"], job["status"], job["drained"]) for job in listed]
    assert jobs == [(39, "Failed", True), (40, "Failed", False), (42, "Failed", False), (43, "Failed", True)]
    assert json.loads(answer(node, "show", "--json", 40))["exit_code"] == 3
    counted = {'jobs_total{status="Failed"}': 2, "drains_total": 2, "owed_drains": 1, "damaged_files": 0}
    assert figures(answer(node, "metrics")).items() >= (counted | {"owed_epilogs": 2}).items()


@pytest.mark.parametrize("by", ["recover", "the next job"])
def test_its_epilogs_run_once_and_its_drain_is_sent_before_any_new_one(node, scratch, by):
    node.probed("own"), node.probed("TaskEpilog"), node.probed("Epilog", "exit 3")
    if by == "recover":
        assert node.command("recover").returncode == 0
    else:
        job = node.job(44).start()
        until(lambda: len(node.cranectld.drains) >= 2, "both drains")
        job.end()
    assert (node.leftovers(), node.seen.names) == ([], ["own", "TaskEpilog", "Epilog"])
    for hook in (node.seen["own"], node.seen["TaskEpilog"]):
        assert (hook.numbers("Uid"), hook.numbers("Groups"), hook.cwd) == ({ALICE}, {ALICE, LAB}, HOME)
        assert (hook.env["SCRATCH"], hook.env["CRANE_PROCID"]) == ("/scratch/42", "0")
    epilog = node.seen["Epilog"]
    assert (epilog.numbers("Uid"), epilog.env["CRANE_JOB_ID"]) == ({0}, "42")
    assert epilog.env["CRANE_PROLOG_RAN"] == "1"
    assert (scratch.exists(), list(STATE.glob("owed/*"))) == (False, [])
    first, second = node.cranectld.drains
    assert first == OWED and "job 42: exited 3" in second
    assert drains(node) == [(SENT, True), (OWED, True), (second, True)]
    counted = {"drains_total": 3, "owed_drains": 0, "owed_epilogs": 0}
    assert figures(answer(node, "metrics")).items() >= counted.items()
