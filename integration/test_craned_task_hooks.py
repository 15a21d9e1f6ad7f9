"""TaskProlog, `--task-prolog`, `--task-epilog` and TaskEpilog under craned."""

import os
from pathlib import Path

import pytest

from .standins import ALICE, HOME, LAB, MIB, PATIENCE, PROBE, alive, cgroups, until

OUTPUT = Path(HOME, "Crane-42.out")
TASK = f"{PROBE} task; exit"
HOOKS = ["TaskProlog", "user-prolog", "user-epilog", "TaskEpilog"]


def all_four(node, **settings):
    job = node.job(
        task_prologs=[node.probed("TaskProlog", "echo export A=1; echo unset LANG")],
        task_epilogs=[node.probed("TaskEpilog")],
        **settings,
    ).start()
    user = {
        "task_prolog": node.probed("user-prolog", "echo export B=$A$A"),
        "task_epilog": node.probed("user-epilog"),
    }
    return job, user


def test_task_hooks_run_in_order_as_the_task_does(node):
    node.craned.popen |= {"umask": 0, "extra_groups": [0]}
    job, user = all_four(node)
    Path(HOME, "input").write_text("for the task\n")
    assert job.run(job.batch(f"{PROBE} task; cat", stdin="input", **user)) == ("Completed", 0)
    assert node.seen.names == [*HOOKS[:2], "task", *HOOKS[2:]]
    assert OUTPUT.read_text() == "for the task\n"
    for hook in (node.seen[name] for name in HOOKS):
        assert hook.numbers("Uid") == hook.numbers("Gid") == {ALICE}
        assert hook.numbers("Groups") == {ALICE, LAB}
        assert (hook.cwd, hook.membership) == (HOME, node.seen["task"].membership)
        assert (hook.fds, hook.stdin_is_null, hook.status["Umask"]) == ({0, 1, 2}, True, "0022")
        assert int(hook.status["SigIgn"], 16) == int(hook.status["SigBlk"], 16) == 0
    task = node.seen["task"].env
    assert (task["A"], task["B"], "LANG" in task) == ("1", "11", False)
    assert node.seen["TaskEpilog"].env.items() >= task.items()


def test_task_hooks_are_told_whose_job_it_is_and_how_the_task_ended(node):
    job, user = all_four(node, init={"enable_slurm_compatible_env": True})
    job.run(job.batch("kill -TERM $$", env={"CRANE_JOB_USER": "root"}, **user))
    told = {"CRANE_JOB_USER": "alice", "CRANE_JOB_UID": "1000", "CRANE_JOB_GID": "1000", "CRANE_STEP_ID": "1"}
    told |= {"CRANE_JOB_WORK_DIR": HOME, "SLURM_JOB_USER": "alice", "SLURM_JOB_UID": "1000"}
    prolog = {"CRANE_SCRIPT_CONTEXT": "TaskProlog", "SLURM_SCRIPT_CONTEXT": "prolog_task"}
    epilog = {"CRANE_SCRIPT_CONTEXT": "TaskEpilog", "SLURM_SCRIPT_CONTEXT": "epilog_task"}
    epilog["CRANE_TASK_EXIT_CODE"] = "143"
    for name, own in zip(HOOKS, [prolog, prolog, epilog, epilog], strict=True):
        env = node.seen[name].env
        assert env.items() >= (told | own).items()
        assert Path(env["CRANE_JOB_CGROUP"]) == cgroups.directory("job_42")
        assert "SLURM_UID" not in env
    assert "CRANE_TASK_EXIT_CODE" not in node.seen["TaskProlog"].env


@pytest.mark.parametrize(
    ("body", "verdict"),
    [
        ("exit 143", "exited 143"),
        ("kill -TERM $$", "killed by SIGTERM"),
        ("trap 'exit 0' TERM; sleep 300 & wait", "timed out after 1 s"),
        (None, "not started"),
    ],
)
def test_a_failed_task_prolog_stops_its_list_and_the_task_but_not_the_epilog(node, body, verdict):
    script = node.script("bad", f"echo no scratch >&2; {body}") if body else "/etc/crane/bad"
    job = node.job(
        task_prologs=[script, node.probed("later")],
        task_epilogs=[node.probed("epilog")],
        hook_settings={"prolog_timeout": 1 if "timed out" in verdict else 0},
    ).start()
    step = job.launch(job.batch(TASK, task_prolog=node.probed("user")))
    assert step.finish() == ("Failed", 329)
    assert node.seen.names == ["epilog"]
    assert script in OUTPUT.read_text() and verdict in OUTPUT.read_text()
    assert not body or "no scratch" in OUTPUT.read_text()
    assert script in step.reports[-1].reason
    assert node.cranectld.calls == []


def test_failed_task_epilogs_all_run_and_are_only_logged(node):
    job = node.job(task_epilogs=[node.probed("first", "exit 5"), node.probed("second")]).start()
    step = job.launch(job.batch("true", task_epilog=node.probed("user", "exit 4")))
    assert step.finish() == ("Completed", 0)
    assert node.seen.names == ["user", "first", "second"]
    assert "exited 5" in step.log.read_text()
    assert node.cranectld.calls == []


def test_a_cancel_stops_a_task_prolog_and_the_epilog_still_runs(node):
    gate = node.gate()
    job = node.job(task_prologs=[node.script("held", gate)], task_epilogs=[node.probed("epilog")]).start()
    step = job.launch(job.batch(TASK))
    gate.reached()
    step.terminate()
    assert step.finish() == ("Cancelled", 320)
    assert node.seen.names == ["epilog"]


def test_the_time_limit_counts_the_task_prologs(node):
    job = node.job(task_prologs=[node.script("held", node.gate())]).start()
    assert job.run(job.batch(TASK, time_limit={"seconds": 1})) == ("ExceedTimeLimit", 325)
    assert node.seen.names == []


def test_a_cancel_never_cuts_an_epilog_short_and_the_result_waits_for_it(node):
    gate = node.gate()
    job = node.job(task_epilogs=[node.script("held", f"{gate} && {PROBE} finished; exit")]).start()
    step = job.launch(job.batch("exit 3"))
    gate.reached()
    assert step.terminate() and step.change_time(limit=0)
    assert step.check().ok and step.sequence == ["Starting"]
    gate.open()
    assert step.finish() == ("Failed", 3)
    assert node.seen.names == ["finished"]


@pytest.mark.native
def test_hooks_of_different_tasks_run_at_once_and_wait_for_no_other_task(node):
    prolog, epilog, straggler = node.gate(), node.gate(), node.gate()
    job = node.job(task_prologs=[node.script("p", prolog)], task_epilogs=[node.script("e", epilog)]).start()
    frame = job.crun(f"[ $CRANE_PROCID != 0 ] || {straggler}", tasks=31)
    step = job.launch(frame)
    prolog.reached(31)
    prolog.open()
    epilog.reached(30)
    epilog.open()
    node.crun(frame).wait_for_exits(30)
    straggler.open()
    assert step.finish() == ("Completed", 0)


@pytest.mark.native
def test_no_prologs_exit_status_is_lost_while_other_tasks_end(node):
    job = node.job(task_prologs=[node.script("most", "[ $CRANE_PROCID -ge 200 ] || exit 3")]).start()
    frame = job.crun("echo ran", tasks=230)
    assert job.launch(frame).finish(within=3 * PATIENCE) == ("Failed", 329)
    crun = node.crun(frame)
    assert crun.stderr.count(b"exited 3") == 200
    assert {task for task, text in crun.stdout.items() if text} == set(range(200, 230))
    assert {task for task, (code, _) in crun.exits.items() if code} == set(range(200))


def test_a_prologs_daemon_does_not_hold_it_up_and_ends_with_the_task(node):
    speak, spoke, task = node.gate(), node.gate(), node.gate()
    daemon = node.script("daemon", f"{speak}; head -c 1000000 /dev/zero && {spoke}")
    job = node.job(task_prologs=[node.script("prolog", f"{daemon} & exit 0")]).start()
    step = job.launch(job.batch(task))
    task.reached()
    speak.open()
    pid = spoke.reached()
    task.open()
    assert step.finish() == ("Completed", 0)
    assert not alive(pid)


def test_endless_hook_output_takes_bounded_memory_and_disk(node):
    gate = node.gate()
    job = node.job(
        task_prologs=[node.script("flood", "yes >&2 & yes")],
        task_epilogs=[node.script("held", gate)],
        hook_settings={"prolog_timeout": 1},
    ).start()
    step = job.launch(job.batch(TASK))
    gate.reached()
    assert step.peak_memory() < 64 * MIB
    gate.open()
    assert step.finish() == ("Failed", 329)
    stored = [OUTPUT, *Path("/var/crane").rglob("*"), *Path("/var/lib/csupervisor").rglob("*")]
    assert sum(path.stat().st_size for path in stored) < 4 * MIB


def test_an_export_cut_by_the_output_limit_is_skipped_with_a_warning(node):
    prolog = node.script("long", f"echo export WHOLE=1; echo export CUT={'x' * 100}")
    job = node.job(task_prologs=[prolog], hook_settings={"max_output_size": 50}).start()
    assert job.run(job.batch(TASK)) == ("Completed", 0)
    assert node.seen["task"].env["WHOLE"] == "1" and "CUT" not in node.seen["task"].env
    assert prolog in OUTPUT.read_text()


def test_an_export_too_large_for_exec_is_never_cut(node):
    job = node.job(task_prologs=[node.script("huge", "printf 'export HUGE=%0200000d\\n' 0")]).start()
    status, _ = job.run(job.batch(TASK))
    assert OUTPUT.read_text()
    assert node.seen.names == [] if status == "Failed" else "HUGE" not in node.seen["task"].env


def test_a_users_hooks_have_a_timeout_and_an_output_limit_without_any_configuration(node, job):
    prolog = node.script("bare", "sleep 0.1; echo export A=1", header="")
    epilog = node.script("epilog", f"sleep 0.1; {PROBE} epilog; exit")
    assert job.run(job.batch(TASK, task_prolog=prolog, task_epilog=epilog)) == ("Completed", 0)
    assert node.seen.names == ["task", "epilog"] and node.seen["task"].env["A"] == "1"


def test_a_timeout_of_zero_is_none(node):
    job = node.job(
        task_prologs=[node.script("slow", "sleep 0.2")], hook_settings={"prolog_timeout": 0}
    ).start()
    assert job.run(job.batch("true")) == ("Completed", 0)


@pytest.mark.native
def test_the_joint_timeout_overrides_and_applies_to_each_script(node):
    brief = node.script("brief", "sleep 1.1")
    job = node.job(task_prologs=[brief] * 3, hook_settings={"prolog_epilog_timeout": 3}).start()
    assert job.run(job.batch(TASK, task_prolog=node.script("user", "sleep 300"))) == ("Failed", 329)
    assert "/etc/crane/user" in OUTPUT.read_text() and "timed out after 3 s" in OUTPUT.read_text()


def test_a_users_hook_is_judged_with_the_users_groups_and_not_as_root(node, job):
    for_the_group, for_root = node.probed("group"), node.probed("root")
    os.chown(for_the_group, 0, LAB)
    os.chmod(for_the_group, 0o750)
    os.chmod(for_root, 0o700)
    assert job.run(job.batch("true", task_prolog=for_the_group)) == ("Completed", 0)
    assert job.run(job.batch("true", task_prolog=for_root)) == ("Failed", 329)
    assert node.seen.names == ["group"]


@pytest.mark.parametrize(
    ("hook", "rule", "result", "drains"),
    [
        ("task_prologs", "warn", ("Completed", 0), 0),
        ("task_prologs", "drain", ("Failed", 329), 1),
        ("task_epilogs", "drain", ("Completed", 0), 1),
    ],
)
def test_a_sites_script_says_what_its_failure_does(node, hook, rule, result, drains):
    script = node.script("ruled", f"#CHOOK --on-failure {rule}\necho sick >&2; exit 3")
    job = node.job(**{hook: [script]}).start()
    assert job.run(job.batch("true")) == result
    until(lambda: len(node.cranectld.drains) == drains, "the drain")
    assert all(script in reason and "sick" in reason for reason in node.cranectld.drains)
    assert node.cranectld.statuses == []


def test_a_sites_epilog_may_fail_the_task(node):
    job = node.job(task_epilogs=[node.script("ruled", "#CHOOK --on-failure fail\nexit 3")]).start()
    status, code = job.run(job.batch("true"))
    assert status == "Failed" and code not in (0, 326, 328)
    assert node.cranectld.calls == []


def test_a_sites_script_may_lengthen_its_timeout_and_a_users_may_not_nor_drain(node):
    site = node.script("site", "#CHOOK --timeout 100\nsleep 1.2")
    user = node.script("user", "#CHOOK --timeout 100 --on-failure drain\nsleep 300")
    job = node.job(task_prologs=[site], hook_settings={"prolog_timeout": 1}).start()
    assert job.run(job.batch("true", task_prolog=user)) == ("Failed", 329)
    assert user in OUTPUT.read_text() and "timed out after 1 s" in OUTPUT.read_text()
    job.end()
    assert node.cranectld.calls == []


def test_a_users_hook_that_is_a_fifo_does_not_hang_the_supervisor(job):
    os.mkfifo(fifo := f"{HOME}/fifo", 0o777)
    assert job.run(job.batch("true", task_prolog=fifo)) == ("Failed", 329)


@pytest.mark.parametrize("kill", ["kill", "kill_worker", "kill_both"])
def test_the_task_epilog_of_a_killed_supervisor_is_run_by_the_end_of_the_job(node, kill):
    gate = node.gate()
    job = node.job(task_epilogs=[node.probed("epilog")]).start()
    step = job.launch(job.batch(gate))
    task = gate.reached()
    getattr(step, kill)()
    assert job.end() == ("Completed", 0)
    assert node.seen["epilog"].numbers("Uid") == {ALICE}
    assert not alive(task)
    assert (node.leftovers(), node.seen.names) == ([], ["epilog"])
