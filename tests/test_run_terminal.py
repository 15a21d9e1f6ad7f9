"""`run` and `alloc` on a real terminal."""

import shlex
from contextlib import ExitStack, closing

import psutil
import pytest

from .harness import CSUPERVISOR, until
from .terminal import Terminal

SHELL = ["env", "PS1=ready> ", "bash", "--norc", "--noprofile", "--noediting", "-i"]
RUN, ALLOC = [CSUPERVISOR, "run", "--"], [CSUPERVISOR, "alloc", "--"]
CTRL_C, CTRL_Z = "\x03", "\x1a"


@pytest.fixture
def terminal(site):
    with ExitStack() as stack:
        yield lambda *argv: stack.enter_context(closing(Terminal(site, *argv)))


@pytest.mark.parametrize("prefix", [RUN, ALLOC + RUN], ids=["run", "step"])
def test_a_task_reads_the_terminal(site, terminal, prefix):
    task = site.script('[ -t 0 -a -t 1 -a -t 2 ] && read one && read two </dev/tty && echo "got $one $two"')
    session = terminal(*prefix, task)
    session.type("a\nb\n")
    session.expect("got a b")
    assert session.wait() == 0


@pytest.mark.parametrize("prefix", [RUN, ALLOC + RUN], ids=["run", "step"])
def test_ctrl_c_cancels_the_job(site, terminal, prefix):
    site.hooks(TaskEpilog="note task epilog", Epilog="note $CRANE_JOB_EXIT_CODE")
    session = terminal(*prefix, site.script("linger child & seen child; linger task"))
    site.process("task")
    session.type(CTRL_C)
    assert (session.wait(), site.notes, site.survivors()) == (130, ["task epilog", "130"], [])
    assert site.show()["status"] == "Cancelled"


@pytest.mark.parametrize("prefix", [RUN, ALLOC + RUN], ids=["run", "step"])
def test_one_ctrl_c_leaves_the_task_its_grace(site, terminal, prefix):
    task = "trap '' HUP; trap 'sleep 0.5; note saved; exit' INT; mark task; while :; do sleep 0.05; done"
    session = terminal(*prefix, site.script(task))
    site.process("task")
    session.type(CTRL_C)
    assert (session.wait(), site.notes) == (130, ["saved"])


@pytest.mark.parametrize("hook", ["TaskEpilog", "Epilog"])
def test_ctrl_c_does_not_reach_an_epilog(site, terminal, hook):
    site.hooks(**{hook: "mark hook; await gate; note finished"})
    session = terminal(*RUN, "true")
    site.process("hook")
    session.type(CTRL_C)
    session.expect("^C")
    site.open_gate("gate")
    session.wait()
    assert (site.notes, site.node()["state"]) == (["finished"], "IDLE")


def test_a_lost_terminal_cancels_the_job_and_its_epilogs_run(site, terminal):
    site.hooks(TaskEpilog="exit 1", Epilog="note epilog")
    session = terminal(*RUN, site.script("linger task"))
    site.process("task")
    session.hang_up()
    assert (session.wait(), site.notes, site.survivors()) == (129, ["epilog"], [])


def test_a_job_under_nohup_outlives_its_terminal(site, terminal):
    site.hooks(Epilog="note $CRANE_JOB_EXIT_CODE")
    session = terminal(*SHELL)
    session.type(f"nohup csupervisor run -- {site.script('mark task; await gate')} &\n")
    site.process("task")
    session.hang_up()
    session.wait()
    site.open_gate("gate")
    assert until(lambda: site.notes) == ["0"]


def test_ctrl_z_stops_the_task_and_fg_resumes_it(site, terminal):
    session = terminal(*SHELL)
    session.type(f"csupervisor run -- {site.script('mark task; read word; note $word')}\n")
    task = psutil.Process(site.process("task").pid)
    session.type(CTRL_Z)
    session.expect("Stopped")
    until(lambda: task.status() == psutil.STATUS_STOPPED)
    session.type("fg\nresumed\n")
    site.wait_for_note("resumed")


def test_a_shell_can_be_the_task(site, terminal):
    site.hooks(TaskEpilog="exit 1")
    session = terminal(*RUN, *SHELL)
    session.expect("ready> ")
    session.type(f"{site.script('linger command')}\n")
    site.process("command")
    session.type(CTRL_C)
    session.expect("ready> ", times=2)
    session.type("exit 5\n")
    assert session.wait() == 5
    assert "job control" not in session.screen
    assert "TaskEpilog.sh" in session.screen


def test_ctrl_c_in_an_allocations_shell_cancels_the_step_and_keeps_the_job(site, terminal):
    session = terminal(*ALLOC, *SHELL)
    session.expect("ready> ")
    session.type(f"csupervisor run -- {site.script('linger task')}\n")
    site.process("task")
    session.type(CTRL_C)
    session.expect("ready> ", times=2)
    session.type(f"csupervisor run -- {site.script('note $1 $CRANE_STEP_ID')} $?; exit\n")
    assert (session.wait(), site.notes) == (0, ["130 2"])


def test_the_terminal_comes_back_from_a_shell_that_was_killed(site, terminal):
    session = terminal(site.script(f"{shlex.join(RUN + SHELL)}; echo back; read word; note $word"))
    session.expect("ready> ")
    session.type("kill -KILL $$\n")
    session.expect("back")
    session.type("typed\n")
    assert (session.wait(), site.notes) == (0, ["typed"])


def test_a_slow_hook_is_named_while_it_is_waited_for(site, terminal):
    site.hooks(Prolog="await gate")
    session = terminal(*RUN, "true")
    session.expect(f"waiting for Prolog {site.directory}/Prolog.sh")
    site.open_gate("gate")
    assert session.wait() == 0
