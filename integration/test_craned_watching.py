"""What `node`, `metrics`, `show --list` and syslog tell of a cluster's node."""

import json
import socket
from pathlib import Path

import pytest

from tests.prometheus import scrape

from .standins import PATIENCE, until

pytestmark = pytest.mark.native

RESUME = "csupervisor node resume --cluster"


def told(node, *words):
    return json.loads(node.command(*words, "--json").stdout)


def metrics(node):
    return scrape(node.command("metrics").stdout)


def test_a_drain_is_shown_while_owed_once_sent_and_after_a_resume(node):
    node.craned.env["CSUPERVISOR_SYSLOG"] = str(node.scratch / "log")
    epilog = node.script("clean", "echo scratch is busy >&2; exit 1")
    reason = f"Epilog {epilog} failed for job 42: exited 1: scratch is busy"
    job = node.job(epilogs=[epilog]).start()
    job.run(job.batch("true"))
    node.cranectld.stop()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as syslog:
        syslog.bind(node.craned.env["CSUPERVISOR_SYSLOG"])
        syslog.settimeout(PATIENCE)
        job.end()
        assert [syslog.recv(4096).decode().endswith(reason) for _ in range(2)] == [True, True]
    until(lambda: metrics(node)("owed_drains") == 1, "the drain to be owed")
    assert told(node, "node")["cluster"]["drains"] == [{"reason": reason, "sent": None, "resumed": False}]

    node.cranectld.start()
    until(lambda: node.cranectld.drains, "the drain")
    assert node.leftovers() == []
    for words in (["node"], ["node", "resume"]):
        text = node.command(*words).stdout
        assert text.startswith("DRAIN\n") and reason in text and RESUME in text
    value = metrics(node)
    assert [value("drains_total"), value("owed_drains"), value("jobs_total", status="Completed")] == [1, 0, 1]
    assert value("hook_failures_total", hook="Epilog", script=epilog) == 1
    assert [(job["status"], job["drained"]) for job in told(node, "show", "--list", "--failed")] == [
        ("Completed", True)
    ]

    path = Path("/var/lib/csupervisor/sent-drains.json")
    stored = json.loads(path.read_text())
    stored["drains"][0]["order"] -= 60 * 10**9  # a minute passes
    path.write_text(json.dumps(stored))
    for record in path.parent.glob("jobs/*"):
        record.unlink()
    node.cranectld.stop()  # so only what is known here can tell
    assert told(node, "node")["state"] == "DRAIN"
    node.job().start()
    now = until(lambda: (now := told(node, "node"))["state"] == "ALLOC" and now, "the next job")
    assert (now["reasons"], [drain["resumed"] for drain in now["cluster"]["drains"]]) == ([], [True])


def test_a_job_counts_once_however_many_steps_it_has_and_also_if_its_prolog_fails(node):
    job = node.job().start()
    job.run(job.batch("exit 0"))
    job.run(job.batch("exit 1"))
    job.end()
    job = node.job(prologs=[node.script("check", "exit 1")]).start(wait=False)
    until(lambda: node.cranectld.statuses, "the job to fail")
    job.end()
    assert node.leftovers() == []
    assert [metrics(node)("jobs_total", status=status) for status in ("Completed", "Failed")] == [1, 1]
