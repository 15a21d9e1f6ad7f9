"""KillWait, and CRANE_KILL_ON_BAD_EXIT."""

from pathlib import Path

import pytest

from .doors import ALL, through
from .standins import HOME, SLOWDOWN, until
from .standins.node import CONFIG

SAVES = "trap 'note term; await go; exit 0' TERM; note started; await never & wait"
BAD_EXIT = {"CRANE_KILL_ON_BAD_EXIT": "1", "PATH": "/usr/bin:/bin"}


def saving(running, saved):
    return f"trap '{saved}; exit 0' TERM; {running} & wait"


def job_with(node, kill_wait):
    CONFIG.write_text(f"ControlMachine: ctld\nCsupervisor: {{KillWait: {kill_wait}}}")
    return node.job().start()


@through(*ALL)
def test_a_cancel_sends_term_and_waits_and_the_user_is_told_once(door):
    door.settings(KillWait=200)
    door.start(SAVES)
    door.site.wait_for_note("started")
    door.cancel()
    door.site.wait_for_note("term")
    door.local or door.cancel()  # a second ccancel changes nothing
    waits = [wait["what"] for wait in door.json("stat")[0]["waiting_for"]]
    assert any(what.startswith("the processes of step 1 to end (cancelled") for what in waits)
    door.site.open_gate("go")
    ended = door.finish()
    assert (ended.status, len(ended.lines)) == ("Cancelled", 1)
    assert ended.lines[0].endswith("; sending TERM, and KILL after 200 s")


@pytest.mark.kernel
@pytest.mark.parametrize("cause", ["cancel", "time limit"])
def test_what_ignores_term_is_killed_after_it(door, cause):
    door.settings(KillWait=SLOWDOWN)
    body = "trap 'note term' TERM; mark task; while :; do sleep 1 & wait; done"
    door.start(body, seconds=3600 if cause == "cancel" else 3 * SLOWDOWN)
    door.site.process("task")
    if cause == "cancel":
        door.cancel()
    ended = door.finish()
    assert (ended.status, door.notes) == ("Cancelled" if cause == "cancel" else "ExceedTimeLimit", ["term"])
    assert f"KILL after {SLOWDOWN} s" in ended.stderr and door.site.survivors() == []


def test_with_0_there_is_no_term(door):
    door.settings(KillWait=0)
    door.start(SAVES)
    door.site.wait_for_note("started")
    door.cancel()
    assert (door.finish().status, door.notes) == ("Cancelled", ["started"])


@pytest.mark.parametrize("source", ["USER_CANCEL", "PREEMPT"])
@pytest.mark.parametrize("crun_dies_first", [False, True])
def test_a_step_inside_the_job_has_the_grace_too_and_the_job_reports_last(node, source, crun_dies_first):
    job, script, running, saved = job_with(node, 200), node.gate(), node.gate(), node.gate()
    primary, inner = job.launch(job.batch(script)), job.launch(job.crun(saving(running, saved)))
    script.reached()
    running.reached()
    if crun_dies_first:
        node.crun(inner.frame).die()
    primary.terminate(source)
    saved.reached()
    until(lambda: "source 400" in inner.log.read_text(), "the inner step to be told")
    assert primary.sequence == ["Starting"]
    assert "sending TERM" in Path(HOME, "Crane-42.out").read_text()
    saved.open()
    assert (inner.finish()[1], primary.finish()) == (0, ("Cancelled", 256 + 15))


def test_a_job_that_ends_by_itself_gives_its_steps_no_grace(node):
    job, script, running = job_with(node, 200), node.gate(), node.gate()
    primary, inner = job.launch(job.batch(script)), job.launch(job.crun(f"trap '' TERM; {running}"))
    running.reached()
    script.open()
    assert (primary.finish(), inner.finish()) == (("Completed", 0), ("Cancelled", 265))


def test_a_task_that_fails_ends_its_step_with_its_own_code(node, job):
    gate = node.gate()
    frame = job.crun(f"[ $CRANE_PROCID != 1 ] || exit 3; {gate}", tasks=3, env=BAD_EXIT)
    assert job.run(frame) == ("Failed", 3)
    assert b"task 1 failed: exited 3" in node.crun(frame).stderr


@through("run")
@pytest.mark.parametrize(("value", "notes"), [("1", ["term"]), ("0", ["finished"])])
def test_under_run_too_and_only_if_it_is_asked_for(door, value, notes):
    other = "trap 'note term; exit 99' TERM; mark other; await failed & wait; note finished"
    door.site.hooks(TaskEpilog=f'[ {value} = 1 ] || touch "$site/failed"')
    body = f"if [ $CRANE_PROCID = 0 ]; then seen other; exit 7; fi; {other}"
    done = door.site.run(body, "-n2", env={"CRANE_KILL_ON_BAD_EXIT": value})
    assert (done.status, door.notes, door.site.show()["status"]) == (7, notes, "Failed")
