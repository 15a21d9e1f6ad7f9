"""The end of a job: its report, what its Epilog is told, and its line in syslog."""

import json
import re
import socket
from pathlib import Path

import pytest

from .doors import JOB, through
from .local import hog
from .standins import HOME, SLOWDOWN, until
from .standins.node import CONFIG


@pytest.fixture
def syslog(door):
    """Returns the jobs' ends that have been logged since the last call."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as listener:
        listener.bind(path := str(door.site.directory / "log"))
        door.env["CSUPERVISOR_SYSLOG"] = door.site.env["CSUPERVISOR_SYSLOG"] = path

        def ends():
            lines = []
            while True:
                try:
                    lines.append(listener.recv(9000))
                except BlockingIOError:
                    return [
                        json.loads(line.partition(b": ")[2]) for line in lines if line.startswith(b"<30>")
                    ]

        yield ends


@pytest.mark.kernel
def test_the_report_ends_the_output_and_tells_a_process_from_page_cache(door):
    door.settings(JobReport="true")
    ended = door.play(
        f"{hog(100)}; dd if=/dev/zero of={HOME}/big bs=1M count=150 status=none; rm {HOME}/big; printf done; exit 3",
        cpus=1,
    )
    state, time, cpu, memory = (ended.stderr if door.local else ended.stdout).splitlines()[-4:]
    assert ended.stdout.splitlines()[0] == "done" and state == f"csupervisor: job {JOB} ended Failed, exit 3"
    assert re.search(r"time: 00:0\d:\d\d of 01:00:00", time) and re.search(
        r"efficiency of [1-9]\d*% for 1 CPU$", cpu
    )
    figures = re.search(
        r"asked for 256 MiB; largest process ([\d.]+) MiB.*peak with page cache ([\d.]+) MiB", memory
    )
    assert 100 <= float(figures[1]) < 110 and float(figures[2]) >= 150


def test_there_is_none_by_default(door):
    assert door.play("echo hello")[1:] == ("hello\n", "")


@through("run")
def test_under_run_it_goes_to_the_output_file_if_there_is_one(door):
    door.site.configure("Csupervisor: {JobReport: true}")
    done = door.site.run("echo hello", "-o", "out")
    assert done.stderr == "" and "hello\n\ncsupervisor: job" in (door.site.directory / "out").read_text()
    assert (
        door.site.alloc("csupervisor run -- true; csupervisor run -- true").stderr.count("ended Completed")
        == 1
    )


def test_it_comes_after_the_jobs_other_steps_and_counts_them(node):
    CONFIG.write_text("ControlMachine: ctld\nCsupervisor: {JobReport: true}")
    job, gate = node.job().start(), node.gate()
    primary, inner = job.launch(job.batch(gate)), job.crun(hog(80))
    assert (job.run(inner), node.crun(inner).stderr) == (("Completed", 0), b"")
    gate.reached()
    primary.terminate("PREEMPT")
    primary.finish()
    lines = Path(HOME, "Crane-42.out").read_text().splitlines()
    assert lines[-4].endswith("ended Cancelled, exit 137 (preempted)") and "largest process 8" in lines[-1]


@pytest.mark.parametrize(
    ("body", "state"),
    [("sleep 1", "Completed"), ("sleep 1; exit 3", "Failed"), ("sleep 200", "ExceedTimeLimit")],
)
def test_the_epilog_and_syslog_have_the_state_that_show_has(door, syslog, body, state):
    door.hooks(Epilog="note $CRANE_JOB_STATE $CRANE_JOB_ELAPSED")
    door.play(body, seconds=2 * SLOWDOWN if "200" in body else 3600)
    (told, elapsed), (line,), shown = door.notes[0].split(), syslog(), door.json("show")
    assert (told, line["status"], shown["status"]) == (state,) * 3
    assert (line["job_id"], line["user"], line["exit_code"]) == (JOB, "alice", shown["exit_code"])
    assert 1 <= int(elapsed) <= shown["seconds"] + 1


def test_a_job_whose_supervisor_was_killed_has_them_from_its_recovery(door, syslog):
    door.hooks(Epilog="note $CRANE_JOB_STATE")
    door.start("linger task")
    door.site.process("task")
    door.process.kill() if door.local else door.job.extern.kill_worker()
    assert door.command("recover") == 0
    (line,) = until(syslog, "the line")
    assert (door.notes, line["status"], door.json("show")["status"]) == (["Failed"], "Failed", "Failed")
    door.local or door.job.end_for_its_dead_extern_step()
