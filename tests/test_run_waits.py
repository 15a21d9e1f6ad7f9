"""Time in which nothing can happen: a stopped `run`, a turn under `Serial`, and the grace after a cancel."""

import signal
import time
from contextlib import closing

import pytest

from .harness import CSUPERVISOR, until
from .terminal import Terminal

TIMEOUT = 3
SHELL = ["env", "PS1=ready> ", "bash", "--norc", "--noprofile", "--noediting", "-i"]
SAVING = "trap 'sleep 0.5; note saved; exit 0' TERM; mark child; while :; do sleep 0.05; done"
HELD = f"#CHOOK --timeout {TIMEOUT} --on-failure drain\nmark hook; await gate; note finished"


@pytest.mark.parametrize("hook", ["Prolog", "TaskProlog", "Epilog"])
def test_a_hook_that_exits_while_run_is_stopped_has_not_timed_out(site, hook):
    site.hooks(**{hook: HELD})
    job = site.start_job()
    script = site.process("hook")
    job.signal(signal.SIGSTOP)
    site.open_gate("gate")
    until(lambda: not script.alive, "the hook to exit")
    time.sleep(TIMEOUT)
    job.signal(signal.SIGCONT)
    done = job.wait()
    assert (done.status, done.messages, site.notes, site.node()["state"]) == (0, [], ["finished"], "IDLE")


def test_ctrl_z_during_a_prolog_and_fg_after_its_timeout_runs_the_job(site):
    site.hooks(Prolog=HELD)
    with closing(Terminal(site, *SHELL)) as session:
        session.type(f"{CSUPERVISOR} run -- {site.script('note task')}\n")
        site.process("hook")
        session.type("\x1a")
        session.expect("Stopped")
        site.open_gate("gate")
        time.sleep(TIMEOUT + 0.5)
        session.type("fg; exit\n")
        assert (session.wait(), site.notes, site.node()["state"]) == (0, ["finished", "task"], "IDLE")


@pytest.mark.parametrize(
    "command",
    ["{} & wait", "{}; note too far", "setsid {} & wait", "({} &); sleep 200"],
    ids=["background", "foreground", "own-session", "orphan"],
)
def test_the_children_of_a_cancelled_allocations_command_get_their_grace(each_site, command):
    job = each_site.start_job(command.format(each_site.script(SAVING)), command="alloc")
    each_site.process("child")
    job.signal(signal.SIGTERM)
    assert (job.wait().status, each_site.notes, each_site.survivors()) == (143, ["saved"], [])


@pytest.mark.parametrize("hook", ["CranectldProlog", "Prolog", "TaskProlog", "Epilog"])
def test_a_hooks_orphan_ends_at_its_timeout_whatever_the_limit_on_locks(each_site, hook):
    each_site.wrapper += ["prlimit", "--locks=1000"]
    each_site.hooks(
        **{hook: f"#CHOOK --timeout {TIMEOUT} --on-failure warn\n(linger orphan &); sleep 200"},
        CranectldEpilog="mark last; await gate",
    )
    job = each_site.start_job("mark task; await gate" if "Prolog" in hook else "true")
    each_site.process("task" if "Prolog" in hook else "last")
    assert not each_site.process("orphan").alive
    each_site.open_gate("gate")
    assert job.wait().said(hook, "timed out")


def start_holder(site, hook):
    """A job is in that node hook until the gate opens. The waiter's Prolog notes whether it still is."""
    hold = "[ -e $site/holder.stat ] || { mark holder; await gate; }"
    held = 'read -r pid _ <$site/holder.stat; grep -qs "^State:.[RSD]" /proc/$pid/status'
    bodies = {"Prolog": f"[ $CRANE_JOB_NAME = holder ] || note Prolog $({held} && echo overlaps)"}
    site.hooks(**bodies | {hook: f"{hold}\n{bodies.get(hook, '')}"})
    site.configure(PrologFlags="Serial")
    holder = site.start_job("true", "-Jholder")
    site.process("holder")
    return holder


def start_waiter(site):
    waiter = site.start_job("note task")
    until(lambda: "Serial" in waiter.stderr, "the wait to be named")
    return waiter


@pytest.mark.parametrize("hook", ["Prolog", "Epilog"])
def test_the_wait_for_a_stopped_holder_of_serial_is_named(site, hook):
    holder = start_holder(site, hook)
    holder.signal(signal.SIGSTOP)
    waiter = start_waiter(site)
    assert site.notes == []
    site.open_gate("gate")
    holder.signal(signal.SIGCONT)
    assert (holder.wait().status, waiter.wait().status, site.notes[:2]) == (0, 0, ["Prolog", "task"])


def test_term_ends_the_wait_for_a_turn(site):
    holder = start_holder(site, "Prolog")
    holder.signal(signal.SIGSTOP)
    waiter = start_waiter(site)
    waiter.signal(signal.SIGTERM)
    assert (waiter.wait().status, site.notes) == (143, [])
    site.open_gate("gate")
    holder.signal(signal.SIGCONT)
    assert holder.wait().status == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_an_epilog_that_waits_for_its_turn_is_not_lost_to_a_signal(site, number):
    """TERM could only skip it or run it out of turn. KILL is the way out, and leaves it owed."""
    site.hooks(
        Prolog="[ $CRANE_JOB_NAME != holder ] || { mark holder; await gate; note Prolog; }",
        Epilog="[ $CRANE_JOB_NAME = holder ] || note Epilog",
    )
    site.configure(PrologFlags="Serial")
    waiter = site.start_job("mark task; await finish")
    site.process("task")
    holder = site.start_job("true", "-Jholder")
    site.process("holder")
    site.open_gate("finish")
    until(lambda: "this job's Epilog is owed" in waiter.stderr, "the wait to be named")
    waiter.signal(number)
    site.open_gate("gate")
    waiter.wait()
    assert (holder.wait().status, site.call("recover").status, site.notes) == (0, 0, ["Prolog", "Epilog"])


def test_no_prolog_overlaps_the_epilog_of_a_killed_recovery(site):
    held = 'read -r pid _ <$site/again.stat; grep -qs "^State:.[RSD]" /proc/$pid/status'
    site.hooks(
        CranectldProlog="[ $CRANE_JOB_NAME = lost ] || { mark waiter; await go; }",
        Prolog=f"[ $CRANE_JOB_NAME = lost ] || note Prolog $({held} && echo overlaps)",
        Epilog="[ -e $site/again.stat ] || { linger again & wait; }",
    )
    site.configure(PrologFlags="Serial")
    waiter = site.start_job("true")
    site.process("waiter")
    lost = site.start_job("linger task", "-Jlost")
    site.process("task")
    lost.kill()
    recovery = site.start("recover")
    site.process("again")
    recovery.kill()
    site.open_gate("go")
    assert (waiter.wait().status, site.call("recover").status, site.notes) == (0, 0, ["Prolog"])


@pytest.mark.parametrize("hook", ["Prolog", "Epilog"])
def test_no_prolog_overlaps_the_hook_of_a_killed_holder_of_serial(each_site, hook):
    holder = start_holder(each_site, hook)
    waiter = start_waiter(each_site)
    holder.kill()
    until(lambda: each_site.notes, "the waiter's Prolog")
    each_site.open_gate("gate")
    assert (waiter.wait().status, each_site.notes[:2]) == (0, ["Prolog", "task"])
    assert each_site.call("recover").status == 0
