"""Terminations, time limits, deadlines and `--signal`."""

import signal
import time
from pathlib import Path

import pytest

from .standins import HOME, NO_DEADLINE, PROBE, SLOWDOWN, alive, until

UNKNOWN_SOURCE = 99
SLEEP = f"{PROBE} task; exec sleep 300"


def running(node, job, frame):
    step = job.launch(frame)
    assert alive(node.seen["task"].pid)
    return step


@pytest.mark.parametrize(
    ("kind", "source", "result"),
    [
        ("batch", "USER_CANCEL", ("Cancelled", 265)),
        ("batch", "PREEMPT", ("Cancelled", 265)),
        ("batch", UNKNOWN_SOURCE, ("Cancelled", 265)),
        ("batch", "NORMAL_COMPLETION", ("Failed", 271)),
        ("batch", "FRONTEND_DISCONNECT", ("Failed", 271)),
        ("crun", "USER_CANCEL", ("Cancelled", 265)),
        ("crun", "NORMAL_COMPLETION", ("Failed", 257)),
        ("crun", "FRONTEND_DISCONNECT", ("Failed", 257)),
    ],
)
def test_each_source_ends_a_running_step_with_its_own_signal_and_status(node, job, kind, source, result):
    step = running(node, job, getattr(job, kind)(SLEEP))
    assert step.terminate(source)
    assert step.finish() == result
    if kind == "crun":
        assert node.crun(step.frame).exits == {0: (result[1] - 128, True)}


@pytest.mark.parametrize(
    ("source", "result"), [("NORMAL_COMPLETION", ("Completed", 0)), ("FRONTEND_DISCONNECT", ("Failed", 0))]
)
def test_a_task_that_handles_the_signal_keeps_its_own_code(node, job, source, result):
    step = running(node, job, job.batch(f"trap 'exit 0' TERM; sleep 300 & {PROBE} task; wait"))
    step.terminate(source)
    assert step.finish() == result


@pytest.mark.parametrize("source", ["USER_CANCEL", "PREEMPT", "FRONTEND_DISCONNECT"])
def test_a_step_cancelled_before_execution_runs_nothing(node, source):
    job = node.job(task_prologs=[node.probed("prolog")], task_epilogs=[node.probed("epilog")]).start()
    step = job.start_step(job.batch(SLEEP))
    assert step.terminate(source)
    assert step.finish() == ("Cancelled", 0)
    assert node.seen.names == []


def test_normal_completion_before_execution_exits_without_a_report(job):
    step = job.start_step(job.batch("true"))
    assert step.terminate("NORMAL_COMPLETION")
    assert step.wait_for_exit() == 0
    assert step.sequence == ["Starting"]


@pytest.mark.parametrize(
    ("source", "status"),
    [("NORMAL_COMPLETION", "Completed"), ("USER_CANCEL", "Cancelled"), ("FRONTEND_DISCONNECT", "Failed")],
)
def test_calloc_holds_no_process_and_ends_with_320(node, job, source, status):
    step = job.launch(job.calloc())
    assert step.status() == "Running"
    assert not step.script.exists()
    step.terminate(source)
    assert step.finish() == (status, 320)
    assert node.crun(step.frame).registrations == []


def test_calloc_has_a_time_limit(job):
    assert job.run(job.calloc(time_limit={"seconds": 1})) == ("ExceedTimeLimit", 325)


def test_the_time_limit_decides_the_result_however_the_task_exits(node, job):
    gate = node.gate()
    step = job.launch(frame := job.crun(f"trap 'echo HUP; exit 0' HUP; {gate} & wait"))
    gate.reached()
    step.change_time(limit=1)
    assert step.finish() == ("ExceedTimeLimit", 325)
    assert node.crun(frame).stdout[0] == b"HUP\n"


def test_a_cancel_during_the_grace_kills_but_the_first_cause_stands(node, job):
    body = f"trap '{PROBE} term' TERM; {PROBE} task; while :; do sleep 300 & wait; done"
    step = running(node, job, job.batch(body))
    step.change_time(limit=0)
    assert alive(node.seen["term"].pid)
    step.terminate()
    assert step.finish() == ("ExceedTimeLimit", 325)
    assert node.seen.names == ["task", "term"]


@pytest.mark.parametrize("seconds", [2, -100], ids=["soon", "already-past"])
def test_a_deadline_ends_the_step(job, seconds):
    frame = job.batch("sleep 300", deadline_time={"seconds": int(time.time()) + seconds})
    assert job.run(frame) == ("Deadline", 330)


def test_the_largest_time_limit_is_no_limit(job):
    assert job.run(job.batch("sleep 0.1", time_limit={"seconds": 315576000000})) == ("Completed", 0)


@pytest.mark.parametrize(
    ("limit", "deadline", "result"),
    [
        pytest.param(50, None, ("ExceedTimeLimit", 325), id="limit"),
        pytest.param(None, 50, ("Deadline", 330), id="deadline"),
        pytest.param(40, 50, ("ExceedTimeLimit", 325), id="the-earlier-wins"),
        pytest.param(50, 50, ("Deadline", 330), id="the-deadline-wins-a-tie"),
    ],
)
def test_a_change_counts_from_the_start_time_and_may_end_the_step_at_once(node, job, limit, deadline, result):
    start = int(time.time()) - 100
    step = running(node, job, job.batch(SLEEP, start_time={"seconds": start}))
    assert step.change_time(limit=limit, deadline=deadline and start + deadline)
    assert step.finish() == result


def test_a_change_of_the_limit_keeps_the_deadline(node, job):
    step = running(node, job, job.batch(SLEEP))
    assert step.change_time(deadline=int(time.time()) + 2)
    assert step.change_time(limit=NO_DEADLINE)
    assert step.finish() == ("Deadline", 330)


def test_a_change_before_execution_is_answered_and_kept(job):
    step = job.start_step(job.batch("sleep 300"))
    assert step.change_time(limit=1)
    step.execute()
    assert step.finish() == ("ExceedTimeLimit", 325)


def test_a_job_suspended_past_its_old_limit_goes_on_when_resumed(node, job):
    gate = node.gate()
    step = job.launch(job.batch(gate))
    gate.reached()
    old_end = int(time.time()) + 4 * SLOWDOWN
    step.change_time(limit=old_end - step.frame.step_spec.start_time.seconds)
    job.suspend()
    until(lambda: time.time() > old_end + 0.5)
    job.resume(limit=3600)
    gate.open()
    assert step.finish() == ("Completed", 0)


@pytest.mark.v1_guest
@pytest.mark.kernel
def test_a_suspended_job_can_be_cancelled(node, job):
    step = running(node, job, job.batch(SLEEP))
    job.suspend()
    step.terminate()
    assert step.finish() == ("Cancelled", 265)


def before_the_end(number, seconds, flag):
    return {"signal_number": number, "signal_time": seconds, "signal_flag": flag}


@pytest.mark.native
def test_a_batch_only_signal_reaches_the_shell_alone_and_others_miss_it(job):
    signals = [
        before_the_end(signal.SIGUSR2, 3600, "BATCH_ONLY"),  # not in the future, so dropped
        before_the_end(signal.SIGUSR2, 3599, "NONE"),
        before_the_end(signal.SIGUSR1, 3598, "BATCH_ONLY"),
    ]
    body = "trap 'echo USR1' USR1; sleep 300 & wait; sleep 0.1; kill $!; wait $!; echo child $?"
    assert job.run(job.batch(body, signals=signals)) == ("Completed", 0)
    assert Path(HOME, "Crane-42.out").read_text() == "USR1\nchild 143\n"


@pytest.mark.native
def test_a_plain_signal_reaches_every_task_of_a_crun(node, job):
    signals = [before_the_end(signal.SIGUSR1, 3599, "NONE")]
    frame = job.crun("sleep 300", tasks=2, signals=signals, step_type="PRIMARY")
    assert job.run(frame) == ("Failed", 256 + signal.SIGUSR1)
    assert node.crun(frame).exits == dict.fromkeys([0, 1], (128 + signal.SIGUSR1, True))


def test_an_inner_steps_own_time_limit_does_not_bring_the_jobs_signal(job):
    signals = [before_the_end(signal.SIGUSR1, 3599, "NONE")]
    assert job.run(job.crun("sleep 1.3", signals=signals, step_type="COMMON")) == ("Completed", 0)


def test_a_plain_signal_reaches_an_inner_step_by_the_jobs_clock_and_spares_the_script(node, job):
    script, task, signals = node.gate(), node.gate(), [before_the_end(signal.SIGUSR1, 600, "NONE")]
    primary = job.launch(job.batch(script, signals=signals))
    inner = job.launch(job.crun(str(task), signals=signals))
    task.reached()
    primary.change_time(limit=int(time.time() - primary.frame.step_spec.start_time.seconds) + 602)
    assert inner.finish() == ("Failed", 256 + signal.SIGUSR1)
    script.open()
    assert primary.finish() == ("Completed", 0)


def test_a_signal_that_does_not_exist_harms_nothing(job):
    signals = [before_the_end(999, 3599, "BATCH_ONLY"), before_the_end(-1, 3599, 77)]
    assert job.run(job.batch("sleep 1.3", signals=signals)) == ("Completed", 0)
