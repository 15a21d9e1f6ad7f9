"""Groups, nice and the time limit are looked at when they matter, and not trusted from before."""

import os
import signal
import time
from pathlib import Path

import pytest

from .doors import through
from .standins import HOME, processes, until

GROUPS = Path("/etc/group")
GRANT = f"echo gpu-users:x:2345:alice >>{GROUPS}"
REVOKE = f"sed -i 's/^lab:x:2000:alice$/lab:x:2000:/' {GROUPS}"


@pytest.fixture(autouse=True)
def groups_are_put_back():
    before = GROUPS.read_text()
    yield
    GROUPS.write_text(before)


def test_a_group_that_the_prolog_grants_reaches_the_first_step(door):
    door.hooks(Prolog=GRANT, TaskProlog="note $(id -G)", TaskEpilog="note $(id -G)")
    assert (door.play("note $(id -G)").status, door.notes) == ("Completed", ["1000 2000 2345"] * 3)


def test_a_group_that_the_last_jobs_epilog_revokes_is_gone_for_a_job_that_waited_for_it(node):
    gate = node.gate()
    node.job(epilogs=[node.script("revoke", f"{gate}; {REVOKE}")]).start().end()
    gate.reached()
    job = node.job().start(wait=False)
    until(lambda: job.extern.log.exists() and "waiting for the Epilog" in job.extern.log.read_text())
    gate.open()
    job.extern.wait_for("Running")
    assert job.run(job.batch("id -G", stdout="out")) == ("Completed", 0)
    assert Path(HOME, "out").read_text() == "1000\n"


@through("run")
def test_a_group_that_a_recovered_epilog_revokes_is_gone_for_the_run_that_recovered_it(door):
    door.hooks(Epilog=REVOKE)
    door.start("linger task")
    door.site.process("task")
    door.process.kill()
    assert (door.site.run("note $(id -G)", "--user=alice").status, door.notes) == (0, ["1000"])


def test_a_job_has_the_nice_that_craned_has_today(node):
    level = node.scratch / "nice"
    node.craned.program = node.script("niced", f'exec nice -n $(<{level}) {node.craned.program} "$@"')
    node.end_template()
    for step in (0, 5, 2):
        level.write_text(str(step))
        job = node.job(prologs=[node.script("prolog", f"nice >{node.scratch}/seen")]).start()
        assert job.run(job.batch("nice", stdout="out")) == ("Completed", 0)
        seen = [int(path.read_text()) for path in (node.scratch / "seen", Path(HOME, "out"))]
        assert seen == [min(os.nice(0) + step, 19)] * 2
        job.end()
    node.end_template()


@pytest.mark.native
def test_a_task_that_ended_in_time_while_its_supervisor_was_stopped_has_not_timed_out(door, node):
    gate, seconds = node.gate(), 3
    door.start(str(gate), seconds=seconds)
    task = gate.reached()
    over = time.monotonic() + seconds
    os.kill(supervisor := door.process.pid if door.local else door.step.worker_pid, signal.SIGSTOP)
    until(lambda: "(stopped)" in Path(f"/proc/{supervisor}/status").read_text(), "the stop")
    gate.open()
    until(lambda: not processes.alive(task) and time.monotonic() > over, "the time limit to pass")
    os.kill(supervisor, signal.SIGCONT)
    assert door.finish() == ("Completed", "", "")
    assert not door.local or door.process.wait().status == 0
