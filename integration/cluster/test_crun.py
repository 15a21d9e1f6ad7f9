"""crun's streams through the real cfored."""

import os
import signal

import pytest

from ..standins import until


@pytest.mark.parametrize("tasks", [1, 8, 32])
def test_every_tasks_output_arrives(start, nodes, tasks):
    tasks = max(tasks, nodes)
    options = [f"-N{nodes}", f"-n{tasks}", "--cpus-per-task", "0.05", "--mem", "500M"]
    crun = start(nodes=nodes).crun(*options, "echo $CRANE_PROCID").finish()
    assert (crun.returncode, sorted(map(int, crun.stdout.split()))) == (0, list(range(tasks)))


def test_50_mb_of_output_arrive_whole(start):
    crun = start().crun("yes 123456789 | head -c 50000000").finish()
    assert (crun.returncode, crun.stdout == "123456789\n" * 5_000_000) == (0, True), len(crun.stdout)


def test_stdin_stderr_and_the_exit_status_pass(start):
    crun = start().crun("read -r line; echo out $line; echo err >&2; exit 3")
    crun.type("hello\n")
    assert (crun.finish().stdout, "err\n" in crun.stderr, crun.returncode) == ("out hello\n", True, 3)


def test_a_pty_is_a_terminal(start, gate):
    running, cluster = gate(), start()
    crun = cluster.crun("--pty", f"test -t 0 && {running} && read -r line && echo got $line", terminal=True)
    running.reached()
    running.open()
    crun.type("hello\r")
    assert ("got hello\r\n" in crun.finish().stdout, crun.job.result()) == (True, ("Completed", 0))


def test_a_crun_that_is_killed_takes_its_step_along_and_the_epilogs_run(start, gate, nodes):
    running, cluster = gate(), start(nodes=nodes, epilog="", hooks={"TaskEpilog": ""})
    crun = cluster.crun(f"-N{nodes}", str(running))
    running.reached(nodes)
    os.kill(crun.process.pid, signal.SIGKILL)
    crun.finish().job.result()
    until(lambda: len(cluster.seen.names) == 2 * nodes, "every epilog")
