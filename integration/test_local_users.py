"""`--user`: who each hook and task is, and that nothing of the user's is touched as root."""

import json
import os
import socket
from contextlib import closing

import pytest

from tests.harness import CSUPERVISOR, NO_CGROUPS, until
from tests.terminal import Terminal

from .local import becoming, local_site

pytestmark = pytest.mark.native

AS_ALICE = ("--user", "alice")
IDENTITY = "$(grep -E '^(Uid|Gid|Groups|CapEff):' /proc/self/status) $USER $HOME"
ALICE = f"Uid: {'1000 ' * 4}Gid: {'1000 ' * 4}Groups: 1000 2000 CapEff: {0:016} alice /home/alice"


@pytest.fixture
def site():
    with local_site() as site:
        yield site


def test_task_and_crun_hooks_are_the_users_and_node_hooks_are_roots(site):
    theirs = ["CrunProlog", "TaskProlog", "TaskEpilog", "CrunEpilog"]
    roots = ["CranectldProlog", "Prolog", "Epilog", "CranectldEpilog"]
    site.hooks(**{hook: f"note {hook} {IDENTITY}" for hook in theirs})
    site.hooks(
        **{hook: f"note {hook} $UID $USER $CRANE_JOB_USER $CRANE_JOB_UID $CRANE_JOB_GID" for hook in roots}
    )
    own = [f"{flag}={site.script(f'note {flag} {IDENTITY}')}" for flag in ("--task-prolog", "--task-epilog")]
    assert site.run(f"note task {IDENTITY}", *AS_ALICE, *own, extra_groups=[4, 1001]).status == 0
    assert dict(note.split(" ", 1) for note in site.notes) == {
        **dict.fromkeys([*theirs, "task", "--task-prolog", "--task-epilog"], ALICE),
        **dict.fromkeys(roots, "0 root alice 1000 1000"),
    }


@pytest.mark.parametrize(("user", "status", "notes"), [("alice", 0, ["prolog"]), ("bob", 125, [])])
def test_a_script_behind_a_supplementary_group_runs_only_for_its_members(site, user, status, notes):
    script = site.script("note prolog")
    os.chown(script, 0, 2000)
    script.chmod(0o750)
    assert (site.run("true", "--user", user, "--task-prolog", script).status, site.notes) == (status, notes)


@pytest.mark.parametrize("flag", ["--task-prolog", "--epilog"])
def test_the_header_of_a_file_that_the_user_cannot_read_is_not_read_for_them(site, flag):
    done = site.run("true", *AS_ALICE, flag, site.write("private", "#CHOOK --secret\n", 0o700))
    assert done.said("Permission denied")
    assert "secret" not in done.stderr


@pytest.mark.parametrize("tasks", [1, 2])
@pytest.mark.parametrize("path", ["roots/new", "roots/old", "link"])
def test_an_output_path_that_only_root_may_write_fails_and_changes_nothing(site, path, tasks):
    old = site.write("roots/old", "precious")
    (site.directory / "link").symlink_to(old)
    done = site.run("note task", *AS_ALICE, "-o", path, "-n", tasks)
    assert (done.status, site.notes) == (125, [])
    assert done.said(path, "Permission denied")
    assert (os.listdir(old.parent), old.read_text()) == (["old"], "precious")


def test_output_files_belong_to_the_user(site):
    site.run("true", *AS_ALICE, "-o", "%u.out", umask=0)
    found = (site.directory / "alice.out").stat()
    assert (found.st_uid, found.st_gid, found.st_mode & 0o777) == (1000, 1000, 0o644)


def test_a_directory_or_command_that_only_root_may_use_is_refused(site):
    (site.directory / "closed").mkdir(0o700)
    assert site.run("true", *AS_ALICE, "-D", "closed").said("closed", "Permission denied")
    assert site.call("run", *AS_ALICE, "--", site.write("tool", "#!/bin/sh\n", 0o700)).status == 126


def test_the_user_can_change_neither_the_state_nor_the_cgroups_nor_signal_the_supervisor(site):
    tries = [
        'ls "$site/state"',
        'touch "$site/state/node.json"',
        'mkdir "$CRANE_JOB_CGROUP/x"',
        "kill -0 $PPID",
    ]
    tries.append('echo $$ >"$CRANE_JOB_CGROUP/../../cgroup.procs"')
    site.hooks(TaskProlog="\n".join(f"{attempt} || note refused" for attempt in tries))
    assert (site.run("true", *AS_ALICE, umask=0).status, site.notes) == (0, ["refused"] * len(tries))


def test_another_users_task_reads_roots_terminal_but_does_not_control_it(site):
    task = site.script("read word; note $word; : </dev/tty || note no terminal")
    with closing(Terminal(site, CSUPERVISOR, "run", *AS_ALICE, "--", task)) as terminal:
        terminal.type("typed\n")
        assert (terminal.wait(), site.notes) == (0, ["typed", "no terminal"])


def test_a_users_task_dies_with_its_supervisor_and_is_recovered_as_that_user(site):
    site.hooks(TaskEpilog=f"note {IDENTITY}", CrunEpilog=f"note {IDENTITY}", Epilog="note $UID")
    job = site.start_job("linger task", *AS_ALICE)
    task = site.process("task")
    job.kill()
    until(lambda: not task.alive, "the task to die")
    site.call("recover")
    assert site.notes == [ALICE, ALICE, "0"]


def test_in_a_users_allocation_the_command_and_its_steps_are_the_users(site, users_can_run_it):
    site.hooks(Prolog="note $UID ${PLANTED-clean}")
    script = site.script(f"note {IDENTITY}")
    done = site.alloc(f"note {IDENTITY}; PLANTED=1 csupervisor run --prolog {script} -- {script}", *AS_ALICE)
    assert (done.status, site.notes) == (0, [ALICE, ALICE, "0 clean", ALICE])


@pytest.mark.parametrize("flag", ["--user root", "-C own.yaml", "--cgroup-root /", "-o roots/new"])
def test_a_users_step_gains_no_privilege(site, users_can_run_it, flag):
    site.write("own.yaml", f"JobLifecycleHook:\n  Prolog: {site.script('note prolog')}\n")
    roots = site.write("roots/old", "").parent
    assert site.alloc(f"csupervisor run {flag} -- {site.script('note task')}", *AS_ALICE).status == 125
    assert (site.notes, os.listdir(roots)) == ([], ["old"])


def test_an_allocation_takes_no_step_from_another_user(site, users_can_run_it):
    job = site.start_job("keep command; mark command; await gate", *AS_ALICE, command="alloc")
    site.process("command")
    site.wrapper = becoming("bob")
    done = site.run("note task", env=site.environment("command"))
    site.open_gate("gate")
    assert (done.status, job.wait().status, site.notes) == (125, 0, [])


def test_an_allocation_outlives_callers_that_make_no_sense(site):
    job = site.start_job("keep command; mark command; await gate", command="alloc")
    site.process("command")
    env = site.environment("command")
    for request in (b"", b"junk\n", b"[]\n", b'{"argv": 1}\n', b"[" * 100000 + b"\n"):
        with socket.socket(socket.AF_UNIX) as caller:
            caller.connect(f"\0{env['CSUPERVISOR_ALLOCATION']}")
            caller.sendall(b"\0" + request)
            caller.shutdown(socket.SHUT_WR)
            assert json.loads(caller.makefile().readlines()[-1]) == {"exit": 125}
    assert site.call("run", "--", "true", env=env).status == 0
    site.open_gate("gate")
    assert job.wait()[::2] == (0, "")


def test_an_ordinary_user_runs_jobs_only_as_themselves_and_keeps_state_at_home(site, users_can_run_it):
    site.wrapper = becoming("alice")
    site.hooks(Prolog="note $UID")
    env = {"CSUPERVISOR_STATE_DIR": None}
    assert site.run("true", "--user", "bob", env=env).said("only root")
    done = site.run("(linger orphan &); seen orphan", *AS_ALICE, env=env)
    assert (done.status, done.messages, site.notes, site.survivors()) == (0, [], ["1000"], [])
    assert done.said(NO_CGROUPS)
    assert (site.directory / ".local/state/csupervisor").stat().st_uid == 1000
