"""`csupervisor node` on a cluster's node: it asks cranectld, and changes the state there only with `--cluster`."""

import json
import math
import subprocess

import pytest

from .local import becoming
from .mishaps import STATE, read_only
from .standins import CSUPERVISOR
from .standins.messages import pb
from .standins.node import CONFIG
from .test_state_disks import owed_drain

pytestmark = pytest.mark.native


@pytest.fixture(autouse=True)
def listed(node):
    CONFIG.write_text("ControlMachine: ctld\nNodes: [{name: 'gpu[01-04],node[1-3]'}]\n")


def shown(node):
    return json.loads(node.command("node", "--json").stdout)


def drain(node, reason="fans"):
    return node.command("node", "drain", "--cluster", "--reason", reason)


def test_a_drain_by_anyone_is_shown_with_its_reason(node):
    assert (shown(node)["state"], shown(node)["cluster"]["state"]) == ("IDLE", "IDLE")
    node.cranectld.drained, node.cranectld.reason = True, "换风扇\x1b[2J"
    assert (shown(node)["state"], shown(node)["cluster"]["reason"]) == ("DRAIN", None)
    with node.cranectld.answering_cinfo():
        text, reasons = node.command("node").stdout, shown(node)["reasons"]
    assert (text.startswith("DRAIN\n"), "换风扇" in text, "\x1b" in text + reasons[0]) == (True, True, False)


def test_a_drain_and_a_resume_reach_cranectld_and_leave_the_local_node_alone(node):
    assert (drain(node, "it's the fan; $(x)").returncode, node.cranectld.drains) == (
        0,
        ["it's the fan; $(x)"],
    )
    assert (shown(node)["reason"], node.command("run", "--", "true").returncode) == ("it's the fan; $(x)", 0)
    assert (node.command("node", "resume").returncode, node.cranectld.drained) == (0, True)
    assert (node.command("node", "resume", "--cluster").returncode, node.cranectld.drained) == (0, False)
    node.cranectld.stop()
    assert (shown(node)["state"], shown(node)["cluster"]["drains"][0]["resumed"]) == ("IDLE", True)


def test_a_host_is_drained_by_its_nodes_name(node):
    CONFIG.write_text("ControlMachine: ctld\nNodes: [{name: 'cn[7-8]', NodeHostname: 'node[0-1]'}]\n")
    drain(node)
    assert {call.craned_id for call in node.cranectld.calls if isinstance(call, pb.Drain)} == {"cn8"}


def test_a_resume_by_anyone_ends_our_drain(node):
    drain(node)
    node.cranectld.drained = False
    assert (shown(node)["state"], shown(node)["reasons"]) == ("IDLE", [])


def test_a_drain_that_was_seen_to_be_over_is_no_reason_for_a_later_one(node):
    drain(node)
    node.cranectld.drained = False
    shown(node)
    node.cranectld.drained = True
    assert "fans" not in shown(node)["reason"]


def test_a_checker_that_drains_again_and_again_hides_no_hooks_drain(node):
    drain(node)
    node.job(epilogs=[node.script("reset", "echo GPU 3 >&2; exit 1")]).start().end()
    assert node.leftovers() == []
    for number in range(11):
        drain(node, f"health: {number}")
    assert "GPU 3" in shown(node)["reason"]


def test_a_plain_drain_asks_which_node_and_changes_neither(node):
    done = node.command("node", "drain", "--reason", "fans")
    assert (done.returncode, "--cluster" in done.stderr, "--local" in done.stderr) == (2, True, True)
    assert (shown(node)["state"], node.cranectld.calls) == ("IDLE", [])
    assert node.command("node", "drain", "--local", "--reason", "fans").returncode == 0
    assert (shown(node)["state"], node.cranectld.calls) == ("DRAIN", [])


def test_a_host_that_the_config_does_not_list_is_only_a_local_node(node):
    CONFIG.write_text("ControlMachine: ctld\nNodes: [{name: 'node[01-03],node[2-9]'}]")
    assert (node.command("node", "drain", "--reason", "fans").returncode, shown(node)["cluster"]) == (0, None)


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        (lambda node: node.cranectld.stop(), "cannot reach cranectld"),
        (lambda node: node.craned.register(math.inf), "down"),
        (lambda _: CONFIG.write_text("Nodes: [{name: node1}]"), "ControlMachine is not set"),
    ],
    ids=["cranectld is away", "craned is down", "no controller in the config"],
)
def test_what_cranectld_has_not_taken_exits_1_and_is_not_sent_later(node, trouble, words):
    trouble(node)
    for done in (drain(node), node.command("node", "resume", "--cluster")):
        assert (done.returncode, words in done.stderr, "Traceback" in done.stderr) == (1, True, False)
    asked, now = node.command("node"), shown(node)
    assert (asked.returncode, words in asked.stdout.lower() or words in asked.stdout) == (0, True)
    assert (now["state"], now["cluster"]["drains"], now["cluster"]["state"] in (None, "DOWN")) == (
        "IDLE",
        [],
        True,
    )


def test_a_resume_is_not_undone_by_a_drain_that_was_still_owed(node):
    owed_drain(node)
    done = node.command("node", "resume", "--cluster")
    assert (done.returncode, "no GPU" in done.stderr) == (0, True)
    assert (node.command("recover").returncode, node.cranectld.drained) == (0, False)


def test_a_node_whose_state_disk_is_read_only_can_still_be_drained(node):
    node.command("node")
    with read_only(STATE):
        assert (drain(node).returncode, node.cranectld.drains) == (0, ["fans"])


def test_only_root_may_change_it(node, users_can_run_it):
    argv = [*becoming("alice"), CSUPERVISOR, "node", "drain", "--cluster", "--reason", "mine"]
    done = subprocess.run([*argv, "--state-dir", node.scratch / "own"], capture_output=True, text=True)
    assert (done.returncode, "needs root" in done.stderr, node.cranectld.calls) == (1, True, [])
