"""How a batch task starts, and what its exit becomes."""

import time
from pathlib import Path

import pytest

from .standins import ALICE, HOME, LAB, PROBE, resources

OUTPUT = Path(HOME, "Crane-42.out")
TASK = f"{PROBE} task; exit"


@pytest.mark.parametrize(
    ("body", "result"),
    [
        ("true", "Completed, 0"),
        ("exit 143", "Failed, 143"),
        ("kill -TERM $$", "Failed, 271"),
        ("kill -KILL $$", "Failed, 265"),
    ],
)
def test_a_step_sends_starting_and_then_its_result(job, body, result):
    before = time.time()
    step = job.launch(job.batch(body))
    step.finish()
    assert step.sequence == ["Starting", f"Completing({result})"]
    assert before - 1 <= step.reports[0].timestamp <= step.reports[1].timestamp <= time.time()
    job.end()
    assert job.extern.sequence == ["Running", "Completing(Completed, 0)"]


def test_a_task_inherits_nothing_but_what_is_its_own(node):
    node.craned.env["CRANED_ONLY"] = "1"
    node.craned.popen |= {"umask": 0, "extra_groups": [0, 6]}
    job = node.job().start()
    job.run(job.batch(TASK, gid=[3000, 3001], env={}))
    task = node.seen["task"]
    assert (task.numbers("Uid"), task.numbers("Gid")) == ({ALICE}, {3000})
    assert task.numbers("Groups") == {3000, 3001, ALICE, LAB}
    assert {int(task.status[key], 16) for key in ("SigIgn", "SigBlk", "CapEff", "CapPrm")} == {0}
    assert (task.status["Umask"], task.fds, task.stdin_is_null) == ("0022", {0, 1, 2}, True)
    assert [name for name in task.env if not name.startswith("CRANE_")] == []


def test_the_jobs_and_the_tasks_variables_beat_submitted_ones(node, job):
    stale = ["CRANE_JOB_ID", "CRANE_PROCID", "CRANE_PROC_ID", "CRANE_TIMELIMIT", "CRANE_STEP_ID"]
    env = dict.fromkeys(stale, "7") | {"ODD": "a=b\n你 'c'"}
    job.run(job.batch(TASK, env=env, time_limit={"seconds": 100 * 3600 + 61}))
    seen = node.seen["task"].env
    assert [seen[name] for name in stale] == ["42", "0", "0", "100:01:01", "1"]
    assert seen["ODD"] == env["ODD"]
    assert not any(name.startswith("SLURM") for name in seen)


def test_slurm_names_describe_this_nodes_share_of_the_step(node):
    job = node.job(init={"enable_slurm_compatible_env": True}).start()
    spread = {"nodelist": ["node0", "node1"], "task_node_list": [0, 0, 0, 1, 1]}
    job.run(job.crun(TASK, tasks=[3, 4], env={"SLURM_PROCID": "0"}, **spread))
    envs = [task.env for task in node.seen.all("task")]
    assert sorted((env["SLURM_PROCID"], env["SLURM_LOCALID"]) for env in envs) == [("3", "0"), ("4", "1")]
    for env in envs:
        assert sorted(env["SLURM_GTIDS"].split(",")) == ["3", "4"]
        assert (env["SLURM_STEP_NUM_TASKS"], env["SLURM_CPU_BIND_TYPE"]) == ("5", "none")


def test_get_user_env_gives_a_login_shell_with_home_and_shell(node, job):
    Path(HOME, ".bash_profile").write_text("export FROM_PROFILE=1\n")
    job.run(job.batch(TASK, get_user_env=True))
    assert node.seen["task"].env.items() >= {"HOME": HOME, "SHELL": "/bin/bash", "FROM_PROFILE": "1"}.items()


@pytest.mark.parametrize("kind", ["Batch", "Container"])
def test_a_batch_script_runs_under_its_interpreter_with_the_options(job, kind):
    frame = job.batch("cat; false; echo reached", type=kind, batch_meta={"interpreter": "/bin/sh -e"})
    assert job.run(frame) == ("Failed", 1)
    assert OUTPUT.read_text() == ""


def test_an_array_task_expands_its_own_numbers(job):
    job.run(job.batch("echo hi", stdout="%A_%3a_%j_%U.out", array_task={"array_job_id": 40, "task_id": 2}))
    assert Path(HOME, "40_002_42_%U.out").read_text() == "hi\n"


@pytest.mark.parametrize(("append", "kept"), [(True, "old text\n"), (False, ""), (None, "")])
def test_an_output_file_is_appended_to_only_when_asked(job, append, kept):
    OUTPUT.write_text("old text\n")
    OUTPUT.chmod(0o666)
    job.run(job.batch("echo new", append=append))
    assert OUTPUT.read_text() == f"{kept}new\n"


def test_one_path_for_stdout_and_stderr_loses_nothing(job):
    job.run(job.batch("echo one; echo two >&2; echo three", stdout="both", stderr="both"))
    assert Path(HOME, "both").read_text() == "one\ntwo\nthree\n"


@pytest.mark.parametrize(
    ("spec", "code"),
    [
        pytest.param({"uid": 4999}, 321, id="unknown-user"),
        pytest.param({"stdout": "%256j"}, 323, id="pattern-too-wide"),
        pytest.param({"cwd": "/var/crane/locked"}, 324, id="directory-that-only-root-may-enter"),
        pytest.param({"stdin": "missing"}, 324, id="missing-input"),
        pytest.param({"stdout": "missing/out"}, 324, id="missing-output-directory"),
        pytest.param({"env": {"HUGE": "x" * 200_000}}, 324, id="value-too-large-for-exec"),
    ],
)
def test_a_launch_failure_is_a_status_with_a_reason_and_never_an_rpc_error(node, job, spec, code):
    Path("/var/crane/locked").mkdir(0o700)
    step = job.launch(job.batch(TASK, **spec))
    assert step.finish() == ("Failed", code)
    assert step.sequence[0] == "Starting" and step.reports[1].reason
    assert node.seen.names == []


def test_a_launch_failure_is_explained_on_the_tasks_stderr(job):
    job.run(job.batch("true", cwd=f"{HOME}/missing", stdout=str(OUTPUT)))
    assert f"{HOME}/missing" in OUTPUT.read_text()


def test_a_script_that_cannot_be_stored_fails_the_step(node):
    job = node.job(init={"crane_script_dir": "/dev/null/scripts"}).start()
    assert job.run(job.batch("true")) == ("Failed", 323)


@pytest.mark.native
def test_a_step_of_too_many_tasks_is_refused_through_a_status(node, job):
    frame = job.batch(TASK, task_res_map=dict.fromkeys(range(65537), resources(1.0, memory=0)))
    step = job.launch(frame)
    assert step.finish()[0] == "Failed"
    assert "65536" in step.reports[-1].reason
    assert node.seen.names == []


def test_a_step_with_no_tasks_still_ends(job):
    step = job.launch(job.batch("true", task_res_map={}))
    step.finish()
    assert [report.status for report in step.reports] == ["Starting", "Completing"]


def test_a_step_reports_its_highest_code_once_every_task_has_ended(node, job):
    gate = node.gate()
    frame = job.crun(f"case $CRANE_PROCID in 0) exit 9;; 1) exit 2;; 2) {gate};; esac", tasks=3)
    step = job.launch(frame)
    gate.reached()
    node.crun(frame).wait_for_exits(2)
    assert step.status() == "Running"
    gate.open()
    assert step.finish() == ("Failed", 9)
    assert node.crun(frame).exits == {0: (9, False), 1: (2, False), 2: (0, False)}
