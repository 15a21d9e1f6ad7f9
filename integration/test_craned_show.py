"""`csupervisor show` for jobs that ran under craned."""

import json
import subprocess
from pathlib import Path

import pytest

from .standins import ALICE, until

pytestmark = pytest.mark.native


def show(node, *arguments):
    shown = node.command("show", *arguments, "--json")
    assert shown.returncode == 0, shown.stderr
    return json.loads(shown.stdout)


def hooks(record):
    return [(hook["hook"], hook["script"], hook["verdict"]) for hook in record["hooks"]]


def test_a_job_is_shown_with_the_hooks_of_all_its_steps_while_it_runs_and_after(node):
    gate, ok, bad = node.gate(), node.script("ok", ""), node.script("bad", "echo last words >&2; exit 4")
    job = node.job(prologs=[ok], task_prologs=[ok], task_epilogs=[bad], epilogs=[ok]).start()
    step = job.launch(job.batch(f"{gate}; exit 3", task_prolog=ok))
    gate.reached()
    before = [("Prolog", ok, "ok"), ("TaskProlog", ok, "ok"), ("--task-prolog", ok, "ok")]
    until(lambda: hooks(show(node, 42)) == before, "the prologs to be shown")
    assert show(node, 42)["status"] == "Running"
    gate.open()
    step.finish()
    job.end()
    assert node.leftovers() == []
    record = show(node)
    assert (record["job_id"], record["status"], record["exit_code"]) == (42, "Failed", 3)
    assert hooks(record) == [*before, ("TaskEpilog", bad, "exited 4"), ("Epilog", ok, "ok")]
    assert all(hook["seconds"] >= 0 for hook in record["hooks"])
    assert "last words" in node.command("show", 42).stdout
    assert "42" in node.command("show", "--list").stdout


@pytest.mark.parametrize("interpreter", ["", "/bin/sh -e"])
def test_a_batch_task_is_named_by_its_script(node, job, interpreter):
    said = node.script("said", "")
    Path(said).chmod(0o666)
    job.run(job.batch(f'echo "$0" >{said}', batch_meta={"interpreter": interpreter}))
    job.end()
    (task,) = show(node, 42)["tasks"]
    assert task["command"] == f"{interpreter} {Path(said).read_text()}".strip()


def test_a_cancelled_job_is_shown_with_both_kinds_of_exit_code(node, job):
    gate = node.gate()
    step = job.launch(job.batch(gate))
    gate.reached()
    step.terminate()
    step.finish()
    job.end()
    record = show(node, 42)
    assert (record["status"], record["exit_code"], record["crane_exit_code"]) == ("Cancelled", 137, 265)


def test_a_failed_prolog_is_shown_as_text_and_to_root_alone(node):
    script = node.script("check", r"printf '\033[2Jroots-words\n' >&2; exit 3")
    job = node.job(prologs=[script], name="\x1b]0;title\a").start(wait=False)
    until(lambda: node.cranectld.statuses, "the job to fail")
    job.end()
    record = show(node, 42)
    assert (record["status"], hooks(record)) == ("Failed", [("Prolog", script, "exited 3")])
    text = node.command("show", 42).stdout
    assert "roots-words" in text and "\x1b" not in text and "\a" not in text
    search = ["grep", "-rls", "roots-words", "/var/lib/csupervisor", "/var/crane"]
    assert subprocess.run(search, user=ALICE, group=ALICE, extra_groups=[], capture_output=True).stdout == b""


def test_a_requeued_job_is_shown_as_its_latest_run(node):
    for name, code in [("first", 1), ("second", 0)]:
        job = node.job(42, task_prologs=[node.script(name, "")]).start()
        job.run(job.batch(f"exit {code}"))
        job.end()
    record = show(node, 42)
    assert (record["status"], hooks(record)) == ("Completed", [("TaskProlog", "/etc/crane/second", "ok")])
