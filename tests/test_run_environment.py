"""What hooks and tasks start with: variables, directory, descriptors and signals."""

import os
import pwd
import signal
from pathlib import Path

import pytest

NODE_HOOKS = ["CranectldProlog", "Prolog", "Epilog", "CranectldEpilog"]
TASK_HOOKS = ["TaskProlog", "TaskEpilog"]
HOOKS = ["CrunProlog", "CrunEpilog", *NODE_HOOKS, *TASK_HOOKS]
US = pwd.getpwuid(os.geteuid())


def environments(site, *flags, **options):
    site.hooks(**{hook: f"keep {hook}" for hook in HOOKS})
    assert site.run("keep task; exit 7", *flags, **options).status == 7
    return {name: site.environment(name) for name in [*HOOKS, "task"]}


def having(environments, variable):
    return {name: env[variable] for name, env in environments.items() if variable in env}


def test_node_and_controller_hooks_get_the_jobs_variables_and_none_of_the_submitters(site):
    submitted = {"SECRET": "x", "CRANE_JOB_ID": "1", "CRANE_JOB_USER": "mallory", "CRANE_OTHER": "x"}
    seen = environments(site, "-J", "a name", "-A", "physics", "-p", "gpu", "-n", 1, env=submitted)
    for hook in NODE_HOOKS:
        env = seen[hook]
        assert {name for name in env if not name.startswith("CRANE_")} == {"HOME", "USER"}
        assert (env["HOME"], env["USER"]) == (US.pw_dir, US.pw_name)
        assert "CRANE_OTHER" not in env
        assert int(env["CRANE_JOB_ID"]) >= 4000000001
        told = [env[f"CRANE_JOB_{name}"] for name in ("NAME", "ACCOUNT", "PARTITION", "NODELIST", "USER")]
        assert told == ["a name", "physics", "gpu", os.uname().nodename, US.pw_name]
    assert set(having(seen, "SECRET")) == {"CrunProlog", "CrunEpilog", *TASK_HOOKS, "task"}
    assert seen["task"]["CRANE_JOB_ID"] == seen["Prolog"]["CRANE_JOB_ID"]


def test_each_hook_is_told_what_is_known_at_its_turn(site):
    seen = environments(site, "-D", "/usr")
    told = [*NODE_HOOKS, *TASK_HOOKS]
    assert having(seen, "CRANE_SCRIPT_CONTEXT") == {hook: hook for hook in told}
    owner = {"USER": US.pw_name, "UID": str(os.geteuid()), "GID": str(os.getegid()), "WORK_DIR": "/usr"}
    for name, value in owner.items():
        assert having(seen, f"CRANE_JOB_{name}") == dict.fromkeys(told, value)
    assert having(seen, "CRANE_STEP_ID") == dict.fromkeys([*TASK_HOOKS, "task"], "1")
    assert having(seen, "CRANE_PROLOG_RAN") == {"Epilog": "1"}
    assert having(seen, "CRANE_JOB_EXIT_CODE") == {"Epilog": "7"}
    assert having(seen, "CRANE_TASK_EXIT_CODE") == {"TaskEpilog": "7"}
    assert not [name for env in seen.values() for name in env if name.startswith("SLURM")]


def test_what_needs_a_cgroup_is_unset_without_one(tree_site):
    seen = environments(tree_site, env={"CRANE_JOB_CGROUP": "/stale"})
    assert not set(having(seen, "CRANE_JOB_CGROUP")) & {*NODE_HOOKS, *TASK_HOOKS}
    assert having(seen, "CRANE_JOB_MAX_MEMORY") == having(seen, "CRANE_JOB_CPU_SECONDS") == {}


def test_slurms_names_come_with_slurms_values_and_never_slurm_uid(site):
    site.script("keep $CRANE_SCRIPT_CONTEXT", "keep.sh")
    site.configure("EnableSlurmCompatibleEnv: true", **dict.fromkeys([*NODE_HOOKS, *TASK_HOOKS], "keep.sh"))
    assert site.run().status == 0
    seen = {hook: site.environment(hook) for hook in [*NODE_HOOKS, *TASK_HOOKS]}
    assert having(seen, "SLURM_SCRIPT_CONTEXT") == {
        "CranectldProlog": "prolog_slurmctld",
        "Prolog": "prolog_slurmd",
        "TaskProlog": "prolog_task",
        "TaskEpilog": "epilog_task",
        "Epilog": "epilog_slurmd",
        "CranectldEpilog": "epilog_slurmctld",
    }
    assert having(seen, "SLURM_JOB_USER") == dict.fromkeys(seen, US.pw_name)
    assert having(seen, "SLURM_JOB_UID") == dict.fromkeys(seen, str(US.pw_uid))
    assert having(seen, "SLURM_UID") == {}


def test_a_task_prolog_has_all_of_the_tasks_environment(site):
    seen = environments(site)
    assert seen["task"].items() <= seen["TaskProlog"].items()


def test_the_callers_variables_arrive_byte_for_byte_and_python_adds_none(site):
    odd = {"EMPTY": "", "LINES2": "a\nb=c", "BYTES": os.fsdecode(b"\xff\xfe"), "中文": "值"}
    assert site.run("keep task", env=odd).status == 0
    env = site.environment("task")
    assert {name: value for name, value in env.items() if not name.startswith("CRANE_")} == site.env | odd


def test_each_task_has_its_own_rank_whatever_it_inherits(site):
    stale = {"CRANE_PROCID": "0", "CRANE_STEP_ID": "9", "CRANE_TIMELIMIT": "00:00:01"}
    site.run(
        "note $CRANE_PROCID $CRANE_NTASKS $CRANE_STEP_ID $CRANE_TIMELIMIT", "-n3", "-t1-2:3:4", env=stale
    )
    assert sorted(site.notes) == [f"{rank} 3 1 26:03:04" for rank in range(3)]


def test_the_epilog_is_told_when_no_prolog_ran(site):
    site.hooks(CranectldProlog="exit 1", Prolog="true", Epilog="note $CRANE_PROLOG_RAN $CRANE_JOB_EXIT_CODE")
    site.run()
    assert site.notes == ["0 125"]


def test_a_task_that_never_ran_has_no_exit_code_and_a_killed_one_has_the_shells(site):
    site.hooks(
        TaskProlog="[ $CRANE_PROCID = 0 ]", TaskEpilog="note $CRANE_PROCID ${CRANE_TASK_EXIT_CODE-unset}"
    )
    site.run("kill -KILL $$", "-n2", env={"CRANE_TASK_EXIT_CODE": "0"})
    assert sorted(site.notes) == ["0 137", "1 unset"]


def test_each_hook_starts_in_its_own_directory(site):
    site.hooks(**{hook: f"note {hook} $(pwd -P)" for hook in HOOKS})
    site.run("note task $(pwd -P)", "-D", "/usr")
    assert dict(note.split() for note in site.notes) == {
        **dict.fromkeys(["CrunProlog", "CrunEpilog"], str(site.directory.resolve())),
        **dict.fromkeys(NODE_HOOKS, "/"),
        **dict.fromkeys([*TASK_HOOKS, "task"], "/usr"),
    }


def test_task_epilogs_run_after_the_task_removed_its_directory(site):
    site.hooks(TaskEpilog="note epilog")
    (site.directory / "scratch").mkdir()
    assert site.run('rmdir "$site/scratch"', "-D", "scratch").status == 0
    assert site.notes == ["epilog"]


def test_no_hook_can_read_the_tasks_input(site):
    site.hooks(**dict.fromkeys(HOOKS, "note $(readlink /proc/$$/fd/0)$(cat)"))
    assert site.run("cat", input="for the task\n").stdout == "for the task\n"
    assert site.notes == ["/dev/null"] * len(HOOKS)


@pytest.mark.parametrize("hook", ["Prolog", "TaskProlog", "task"])
def test_no_descriptor_signal_setting_or_oom_score_is_inherited(site, hook):
    def spoil():
        for number in (signal.SIGUSR1, signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2, signal.SIGCHLD])
        Path("/proc/self/oom_score_adj").write_text("500")
        os.dup2(0, 50)
        os.umask(0)

    # Not bash, which has descriptors and signal settings of its own.
    probe = site.write(
        "probe",
        f"""#!/bin/sh
exec >{site.directory}/notes
umask; cat /proc/self/oom_score_adj; ls -m /proc/self/fd; exec grep -E 'Sig(Blk|Ign)' /proc/self/status
""",
        0o755,
    )
    site.configure(**({} if hook == "task" else {hook: probe}))
    done = site.call("run", "--", probe if hook == "task" else "true", preexec_fn=spoil, close_fds=False)
    assert done.status == 0
    assert site.notes == ["0022", "0", "0, 1, 2, 3", f"SigBlk:\t{0:016}", f"SigIgn:\t{0:016}"]


def test_a_script_with_no_interpreter_line_runs_under_sh(site):
    site.configure(Prolog=site.write("plain", f"echo ran >{site.directory}/notes\n", 0o755))
    assert (site.run().status, site.notes) == (0, ["ran"])
