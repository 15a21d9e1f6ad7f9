"""Calls that come twice, in the wrong state or from a newer craned, and a craned that goes away."""

import time

import grpc
import pytest

from .standins import ERR_CGROUP, ERR_INVALID_PARAM, HOME, PROBE, SUCCESS, cgroups, pb, until

UNKNOWN_FIELD = b"\xd2\x3e\x03abc"


def test_check_status_follows_a_step_through_its_states(node, job):
    gate = node.gate()
    step = job.start_step(job.batch(gate))
    assert step.check() == pb.Checked(
        ok=True, job_id=42, step_id=1, supervisor_pid=step.pid, status="Starting"
    )
    step.execute()
    assert step.status() == "Running"
    node.craned.stop()
    gate.open()
    until(lambda: step.status() == "Completing", "Completing")
    node.craned.start()
    assert step.finish() == ("Completed", 0)


def test_execute_is_answered_while_a_task_prolog_still_runs(node):
    gate = node.gate()
    job = node.job(task_prologs=[node.script("held", gate)]).start()
    step = job.launch(job.batch(f"{PROBE} task"))
    gate.reached()
    assert (step.status(), node.seen.names) == ("Running", [])
    gate.open()
    assert step.finish() == ("Completed", 0)


def test_a_second_execute_starts_nothing(node, job):
    gate = node.gate()
    step = job.launch(job.batch(gate))
    assert step.execute() == SUCCESS
    gate.reached()
    assert step.execute() == SUCCESS
    gate.open()
    assert step.finish() == ("Completed", 0)
    assert len(gate.arrivals) == 1


def test_calls_after_the_end_change_nothing_and_the_epilog_runs_once(node):
    job = node.job(task_epilogs=[node.probed("epilog")]).start()
    gate = node.gate()
    step = job.launch(job.batch(gate))
    gate.reached()
    node.craned.stop()
    assert step.terminate() and step.terminate("FRONTEND_DISCONNECT")
    until(lambda: step.status() == "Completing", "Completing")
    assert step.terminate("NORMAL_COMPLETION") and step.change_time(limit=0)
    assert step.execute() == SUCCESS
    node.craned.start()
    step.finish()
    assert step.sequence == ["Starting", "Completing(Cancelled, 265)"]
    assert (len(gate.arrivals), node.seen.names) == (1, ["epilog"])


def test_execute_after_a_cancel_starts_nothing(node, job):
    step = job.start_step(job.batch(f"{PROBE} task"))
    node.craned.stop()
    step.terminate()
    assert step.execute() == SUCCESS
    node.craned.start()
    assert step.finish() == ("Cancelled", 0)
    assert node.seen.names == []


def test_the_extern_step_declines_what_is_meant_for_other_steps(job):
    assert job.extern.execute() == ERR_INVALID_PARAM
    assert job.extern.terminate()
    job.extern.change_time(limit=0)
    assert job.extern.status() == "Running"
    job.end()
    assert job.extern.sequence == ["Running", "Completing(Completed, 0)"]


@pytest.mark.kernel
@pytest.mark.lengthy
def test_only_the_extern_step_adopts_a_login(node, job):
    login = node.bystander("sleep", "300")
    step = job.start_step(job.batch("true"))
    assert step.adopt(login.pid) == ERR_INVALID_PARAM
    assert "crane" not in cgroups.of_process(login.pid)
    step.execute()
    assert step.finish() == ("Completed", 0)


@pytest.mark.parametrize("pid", [0, -1, 4_000_000])
@pytest.mark.kernel
@pytest.mark.lengthy
def test_adopting_what_is_no_process_is_an_error_that_moves_nothing(job, pid):
    assert job.extern.adopt(pid) in (ERR_CGROUP, ERR_INVALID_PARAM)
    assert cgroups.processes("job_42/step_0/user") == set()


def test_a_login_gets_the_steps_variables_and_none_of_a_task(node):
    job = node.job(init={"enable_slurm_compatible_env": True})
    env = job.start(job.daemon(get_user_env=True)).extern.environment()
    assert env.items() >= {"HOME": HOME, "SHELL": "/bin/bash", "USER": "alice", "CRANE_JOB_ID": "42"}.items()
    assert (env["CRANE_TIMELIMIT"], "SLURM_GTIDS" in env) == ("01:00:00", False)
    assert not {"CRANE_PROCID", "CRANE_PROC_ID", "SLURM_PROCID", "SLURM_LOCALID"} & env.keys()


@pytest.mark.parametrize("executed", [False, True], ids=["starting", "running"])
def test_shutdown_of_an_ordinary_step_does_not_leave_it_stuck(node, job, executed):
    gate = node.gate()
    step = job.start_step(job.batch(gate))
    if executed:
        step.execute()
        gate.reached()
    node.craned.stop()
    step.call("ShutdownSupervisor")
    node.craned.start()
    assert step.wait_for_exit() == 0


def test_unknown_fields_methods_and_garbage_get_an_answer_and_the_step_goes_on(node, job):
    gate = node.gate()
    step = job.start_step(job.batch(f"{gate}; exit 3"))
    assert step.call("ExecuteStep", UNKNOWN_FIELD, pb.Code).code == SUCCESS
    assert step.call("CheckStatus", UNKNOWN_FIELD, pb.Checked).status == pb.Status.Running
    assert step.call("ChangeStepTimeConstraint", UNKNOWN_FIELD, pb.Ok).ok
    assert not step.call("ReceivePmixPort", reply=pb.Ok).ok
    with pytest.raises(grpc.RpcError) as unknown:
        step.call("SuspendStep")
    assert unknown.value.code() == grpc.StatusCode.UNIMPLEMENTED
    with pytest.raises(grpc.RpcError) as garbage:
        step.call("TerminateStep", b"\xff\xff\xff")
    assert garbage.value.code() != grpc.StatusCode.DEADLINE_EXCEEDED
    gate.open()
    assert step.finish() == ("Failed", 3)


@pytest.mark.parametrize("spec", [{"type": 9}, {"step_type": 9}], ids=["type", "step_type"])
def test_a_step_of_an_unknown_kind_still_ends_with_a_result(job, spec):
    step = job.launch(job.batch("true", **spec))
    assert step.finish()[1] not in (326, 328)
    assert [report.status for report in step.reports] == ["Starting", "Completing"]


def test_a_result_is_held_while_craned_is_away_and_keeps_its_time(node, job):
    gate = node.gate()
    step = job.launch(job.batch(f"{gate}; exit 3"))
    node.craned.stop()
    gate.open()
    until(lambda: step.status() == "Completing", "Completing")
    ended = time.time()
    time.sleep(3)  # The outage: longer than craned's limit, and than upstream waits.
    assert {name: pb.Status.Name(reply.status) for name, reply in node.craned.restart().items()} in (
        {"42.0": "Running", "42.1": "Completing"},
        {"42.0": "Running"},
    )
    assert step.finish() == ("Failed", 3)
    assert step.reports[-1].timestamp <= ended


def test_a_refused_report_is_repeated_unchanged(node, job):
    step = job.start_step(job.batch("exit 3"))
    node.craned.refusals = 2
    step.execute()
    assert step.finish() == ("Failed", 3)
    assert node.craned.refused == [step.reports[-1]] * 2


def test_reports_made_while_craned_is_away_arrive_in_order(node, job):
    node.craned.stop()
    step = job.start_step(job.batch("exit 3"), wait=False)
    step.execute()
    until(lambda: step.status() == "Completing", "Completing")
    node.craned.start()
    step.finish()
    assert step.sequence == ["Starting", "Completing(Failed, 3)"]


def test_the_extern_step_holds_its_result_too(node, job):
    node.craned.wait_for_answers()
    job.extern.check()  # by now it has read the answer to Running, and will not repeat that
    node.craned.stop()
    job.extern.call("ShutdownSupervisor")
    until(lambda: job.extern.status() == "Completing", "Completing")
    job.extern.call("ShutdownSupervisor")
    node.craned.start()
    job.extern.finish()
    assert job.extern.sequence == ["Running", "Completing(Completed, 0)"]
