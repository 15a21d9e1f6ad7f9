"""What a task or hook gets from craned or from `run`'s caller, and what it does not."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from .doors import ALL, Run, through
from .standins import HOME, SLOWDOWN

HOOKS = ["Prolog", "TaskProlog", "task_prolog", "task_epilog", "TaskEpilog", "Epilog"]
CPUS = sorted(os.sched_getaffinity(0))


def seen_by_all(door, value, **limits):
    """The distinct values of a shell word in the six hooks and the task."""
    door.hooks(**dict.fromkeys(HOOKS, f"note {value}"))
    assert door.play(f"note {value}", **limits).status == "Completed"
    assert len(door.notes) == len(HOOKS) + 1
    return set(door.notes)


def test_every_hook_can_reopen_its_streams(door):
    reopen = "cat /dev/stdin && echo >/dev/stdout && echo >/dev/stderr && echo >/proc/self/fd/2"
    door.hooks(**dict.fromkeys(HOOKS, f"{reopen} && note reopened"))
    assert (door.play().status, door.notes) == ("Completed", ["reopened"] * len(HOOKS))


@through("batch", "crun")
def test_a_task_can_reopen_its_streams_and_a_directive_may_come_that_way(door):
    door.hooks(task_prolog="echo export WORD=out >/dev/stdout")
    ended = door.play(": </dev/stdin && echo $WORD >>/dev/stdout && echo err >>/dev/stderr")
    assert ended == ("Completed", "out\n", "err\n")


@pytest.mark.parametrize(("given", "seen"), [("077", "0077"), ("002", "0002"), ("000", "0022")])
def test_the_umask_is_the_sites_unless_that_is_0(door, given, seen):
    door.wrapper = ["sh", "-c", f'umask {given}; exec "$@"', "sh"]
    assert seen_by_all(door, "$(umask)") == {seen}
    if not door.local:
        assert Path(HOME, "out").stat().st_mode & 0o777 == 0o644 & ~int(seen, 8)


@through(*ALL)
def test_soft_limits_are_the_sites(door):
    door.wrapper = ["prlimit", "--nofile=777:2000", "--core=4096:", "--stack=4194304:"]
    may_raise = subprocess.run([*door.wrapper, "prlimit", "--nofile=640000", "true"]).returncode == 0
    files = "640000 640000" if may_raise and not isinstance(door, Run) else "777 2000"
    assert seen_by_all(door, "$(ulimit -Sn; ulimit -Hn; ulimit -Sc; ulimit -Ss)") == {f"{files} 4 4096"}


@through("batch", "crun")
def test_no_signal_is_ignored_or_blocked_because_craned_had_it_so(door):
    door.wrapper = ["env", "--ignore-signal=PIPE,USR1,HUP", "--block-signal=USR2,TERM"]
    masks = "$(sed -nE 's/^Sig(Ign|Blk):.//p' /proc/self/status)"
    job_control = {
        1 << signal.SIGTSTP - 1 | 1 << signal.SIGTTIN - 1 | 1 << signal.SIGTTOU - 1,
        0,
    }  # bash's own
    assert {int(mask, 16) for masks in seen_by_all(door, masks) for mask in masks.split()} <= job_control


@pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")
@through("batch")
@pytest.mark.parametrize("cpus", [1.5, CPUS], ids=["fractional", "whole"])
@pytest.mark.kernel
@pytest.mark.lengthy
def test_a_pinned_craned_does_not_pin_its_jobs(door, cpus):
    door.wrapper = ["taskset", "-c", str(CPUS[0])]
    assert seen_by_all(door, "$(nproc)", cpus=cpus) == {str(len(CPUS))}


@through("run")
def test_the_callers_python_variables_reach_only_the_task(door):
    for module in ("yaml", "asyncio", "json"):
        folder = door.site.write(f"modules/{module}.py", "raise SystemExit('the wrong module')").parent
    door.env = {"PYTHONPATH": folder, "PYTHONUTF8": 0, "PYTHONWARNINGS": "error"}
    listed = "".join(f"{name}={value}\n" for name, value in door.env.items())
    assert door.play("env | grep -E '^(PYTHON|LC_)' | sort") == ("Completed", listed, "")


@through("batch")
def test_craneds_python_variables_reach_nobody(door):
    door.env["PYTHONPATH"] = str(door.site.write("modules/asyncio.py", "raise SystemExit(1)").parent)
    assert seen_by_all(door, "${PYTHONPATH-unset} ${LC_CTYPE-unset}") == {"unset unset"}


def test_no_shell_of_ours_stands_between_a_signal_and_cruns_program(node, job):
    script = node.script("program", "trap 'echo goes on; exit 0' USR1; sleep 300 & wait")
    signals = [{"signal_number": signal.SIGUSR1, "signal_time": 3600 - SLOWDOWN}]
    assert job.run(frame := job.crun(script, signals=signals)) == ("Completed", 0)
    assert node.crun(frame).stdout[0] == b"goes on\n"


@pytest.mark.parametrize("kind", ["batch", "crun"])
def test_a_tasks_parent_is_the_worker(node, job, kind):
    command = "echo $PPID >parent"
    step = job.launch(job.batch(command) if kind == "batch" else job.crun(node.script("program", command)))
    assert step.finish() == ("Completed", 0)
    assert int(Path(HOME, "parent").read_text()) == step.worker_pid


def test_a_pty_is_24_by_80_where_no_size_is_sent(node, job):
    frame = job.crun("stty size", stdin="0", stdout="0", stderr="none", meta={"pty": True})
    assert (job.run(frame), node.crun(frame).stdout[0]) == (("Completed", 0), b"24 80\r\n")
