"""Survivors, strangers, odd names and long jobs do not make `run` harm the node or forget a job."""

import json
import os
import resource
import subprocess
from pathlib import Path

import pytest

from csupervisor.procs import marks
from csupervisor.store.records import MAX_OUTPUT_CHARS

from .harness import until

RED = "\x1b[31m"
JOB = 10**9 + os.getpid()  # it names a cgroup, which tests that run side by side must not share


def test_a_survivor_of_a_killed_job_leaves_its_recovery_to_someone_outside(each_site):
    site = each_site
    site.hooks(Epilog='note "Epilog $CRANE_JOB_ID"')
    survivor = 'mark survivor; await killed; csupervisor recover 2>"$site/said"; note "status $?"; sleep 200'
    job = site.start_job(f"({survivor}) & wait", "--job-id", JOB)
    site.process("survivor")
    job.kill()
    site.open_gate("killed")
    try:
        assert until(lambda: site.notes, "the survivor's recovery to end") == ["status 1"]
        assert "from outside" in (site.directory / "said").read_text()
        assert f"waiting for `csupervisor recover`: job {JOB}" in site.call("node").stdout
    finally:
        recovered = site.call("recover")
    assert (recovered.status, site.notes[1:], site.survivors()) == (0, [f"Epilog {JOB}"], [])


def test_a_stranger_who_copies_a_hooks_mark_is_not_ended_with_it(site):
    site.hooks(TaskProlog="mark hook; await never")
    job = site.start_job()
    mark = resource.prlimit(site.process("hook").pid, marks.RLIMIT_LOCKS)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        resource.prlimit(stranger.pid, marks.RLIMIT_LOCKS, mark)
        job.popen.terminate()
        job.wait()
        assert (stranger.poll(), site.survivors()) == (None, [])
    assert site.node()["state"] == "IDLE"


def test_a_process_is_named_by_its_escaped_comm_and_not_its_command_line(tmp_path):
    comm = f"{RED}0123456789"  # at 15 characters, psutil would go on to read the command line
    (program := tmp_path / f"{comm}-and-more").symlink_to("/bin/sh")
    with subprocess.Popen([program], stdin=subprocess.PIPE) as process:
        until(lambda: Path(f"/proc/{process.pid}/comm").read_text() == f"{comm}\n", "its name")
        text = marks.describe([process.pid])
    assert text.isprintable() and f"pid {process.pid} (" in text and "[31m0123456789, state" in text


def test_a_stored_drain_reason_is_escaped_when_it_is_shown(site):
    site.call("node", "drain", "--reason", "aREDb")
    stored = site.state / "node.json"
    stored.write_text(stored.read_text().replace("RED", json.dumps(RED).strip('"')))
    shown = site.call("node").stdout
    assert "[31mb" in shown and RED not in shown


def test_a_steps_own_hooks_cannot_swell_the_record(site):
    line = "x" * 300
    for number in range(60):
        site.write(f"d/{number:02}", f"#!/bin/sh\nprintf '{line}\\n%.0s' 0 1 2 3 4 5 6 7 8 9 >&2\n", 0o755)
    site.configure(CrunProlog="d/*")
    site.hooks(Epilog="echo last words >&2")
    assert site.run().status == 0
    record = json.dumps(site.show())
    assert MAX_OUTPUT_CHARS / 2 < record.count(line) * len(line) <= MAX_OUTPUT_CHARS
    assert "last words" in record


def test_a_finished_step_leaves_no_cgroup_in_its_allocation(site, has_cgroups):
    if not has_cgroups:
        pytest.skip("needs root or a delegated cgroup")
    site.hooks(Prolog='note "$CRANE_JOB_CGROUP"')
    job = site.start_job("csupervisor run -- true && note ran; await go", command="alloc")
    site.wait_for_note("ran")
    left = {name for name in os.listdir(site.notes[0]) if name.startswith("step_")}
    site.open_gate("go")
    assert job.wait().status == 0
    assert left <= {"step_0"}
