"""Odd requests, open directories and slow peers neither drain the node nor let the wrong thing run."""

import os
import subprocess
import time
from pathlib import Path

import pytest

from .standins import BOB, MIB, PROBE, pb, resources, until
from .standins.cranectld import Cranectld


def may_bob_rename(path):
    argv = ["mv", path, f"{path}.old"]
    return not subprocess.run(argv, user=BOB, group=BOB, extra_groups=[], capture_output=True).returncode


@pytest.mark.kernel
def test_a_memory_limit_too_small_for_a_worker_still_runs_the_job(node):
    job = node.job(res=resources(memory=10 * MIB)).start()
    assert (job.run(job.batch("true")), job.end()) == (("Completed", 0), ("Completed", 0))


@pytest.mark.parametrize("cwd", ["/a\0b", "/" + "a" * 140_000], ids=["nul", "long"])
def test_a_submitters_value_that_exec_refuses_is_left_out_for_roots_hooks(node, cwd):
    job = node.job(prologs=[node.probed("Prolog")], epilogs=[node.probed("Epilog")], name="n" * 140_000)
    assert job.start(job.daemon(cwd=cwd)).end() == ("Completed", 0)
    assert (node.leftovers(), node.seen.names, node.cranectld.calls) == ([], ["Prolog", "Epilog"], [])
    for name in node.seen.names:
        told = node.seen[name].env
        assert told["CRANE_JOB_ID"] == "42" and not {"CRANE_JOB_WORK_DIR", "CRANE_JOB_NAME"} & told.keys()


def test_no_user_may_swap_the_script_or_log_directory_under_an_open_parent(node):
    for parent in ("/var/crane/craned", "/var/crane/logs"):
        os.makedirs(parent, exist_ok=True)
        os.chmod(parent, 0o777)
    job = node.job(init={"log_dir": "/var/crane/logs/supervisor"}).start()
    step = job.start_step(job.batch("exit 7"))
    assert not may_bob_rename(step.script.parent)
    assert step.log.exists() and not may_bob_rename(step.log.parent)
    step.execute()
    assert step.finish() == ("Failed", 7)


def test_no_script_is_written_below_a_directory_that_a_user_got_to_first(node):
    theirs = Path(node.scratch, "craned")
    theirs.mkdir()
    os.chown(theirs, BOB, BOB)
    job = node.job(init={"crane_script_dir": f"{theirs}/scripts"}).start()
    assert job.run(job.batch(f"{PROBE} task; true")) == ("Failed", 323)
    assert (node.seen.names, list(theirs.iterdir())) == ([], [])


def test_a_step_is_not_handed_to_the_fallback_after_a_failed_prolog(node):
    node.craned.env["CSUPERVISOR_FALLBACK"] = node.probed("upstream")
    node.craned.env["CSUPERVISOR_RETRY_SECONDS"] = "0"
    node.cranectld.stop()
    job = node.job(prologs=[node.script("check", "exit 1")]).start()
    result = job.run(job.crun(f"{PROBE} task; true", meta={"mpi": "pmix"}))
    assert (result, node.seen.names) == (("Failed", 329), [])
    node.cranectld.start()
    until(lambda: node.cranectld.drains, "the drain that was owed")


class SlowCranectld(Cranectld):
    """Acts on a status at once, and answers only after the 5 s that other calls are given."""

    answered = False

    def _hear(self, request, context):
        reply = super()._hear(request, context)
        if isinstance(request, pb.StatusChange):
            time.sleep(6)
            self.answered = True
        return reply


def test_a_slow_cranectld_hears_of_a_failed_prolog_once(node):
    node.cranectld.stop()
    node.cranectld = SlowCranectld(node.craned)
    node.cranectld.start()
    job = node.job(prologs=[node.script("check", "exit 1")]).start(wait=False)
    until(lambda: node.cranectld.answered, "the answer")
    assert job.end() == ("Failed", 329)
    assert node.cranectld.statuses == [(job.id, 0, "Failed", 329)]
