"""Promises that take a grace period or a gigabyte to show.

They mostly wait, so they all play at once on one node, each in a job and a thread of its own.
"""

import os
import re
import signal
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from .standins import MIB, PATIENCE, V2, Node, alive, until

pytestmark = pytest.mark.together

MEMORY_BOUND = 64 * MIB
LONG = 60 + PATIENCE


def a_gigabyte_of_output_arrives_whole_in_bounded_memory(node, job):
    line, size, gate = b"0123456789abcdefghijklmnopqrstuvwxyz\n", 10**9, node.gate()
    frame = job.crun(f"yes {line.decode().strip()} | head -c {size}; {gate}")
    crun = node.crun(frame)
    crun.keep_stdout = False
    step = job.launch(frame)
    until(lambda: gate.arrivals, "the end of the output", within=3 * LONG)
    assert step.peak_memory() < MEMORY_BOUND
    gate.open()
    assert step.finish() == ("Completed", 0)
    block, crc = line * 27_000, 0
    for offset in range(0, size, len(block)):
        crc = zlib.crc32(block[: size - offset], crc)
    assert (crun.dropped, crun.stdout_size, crun.stdout_crc, crun.exits) == (0, size, crc, {0: (0, False)})


def a_cfored_that_stops_reading_slows_the_task_and_a_cancel_still_ends_it(node, job):
    gate, written = node.gate(), []
    gate.open()
    frame = job.crun(f"{gate}; exec yes")
    node.crun(frame).reading.clear()
    step = job.launch(frame)
    pid = gate.reached()

    def stalled():
        written.append(Path(f"/proc/{pid}/io").read_text())
        return len(written) > 100 and written[-100] == written[-1]

    until(stalled, "the task to block")
    assert step.peak_memory() < MEMORY_BOUND and step.status() == "Running"
    step.terminate()
    assert step.finish(within=LONG) == ("Cancelled", 265)


def a_task_that_ignores_its_time_limit_is_killed_after_the_grace(node, job):
    gate = node.gate()
    step = job.launch(job.batch(f"trap '' TERM; {gate}"))
    gate.reached()
    step.change_time(limit=0)
    assert step.finish(within=LONG) == ("ExceedTimeLimit", 325)
    assert step.reports[-1].at - step.sent["ChangeStepTimeConstraint"] >= 30


def a_prolog_that_ignores_its_timeout_is_killed_with_its_descendants(node, _):
    gate = node.gate()
    stubborn = node.script("stubborn", f"trap '' TERM; {gate}")
    prolog = node.script("prolog", f"trap '' TERM; (setsid {stubborn} &); {gate}")
    job = node.job(prologs=[prolog], epilogs=[node.probed("Epilog")], hook_settings={"prolog_timeout": 2})
    job.start(wait=False)
    assert "timed out after 2 s" in drain_for(node, job)
    assert len(gate.arrivals) == 2 and not any(map(alive, gate.arrivals))
    assert until(lambda: node.cranectld.statuses, "a status") == [(job.id, 0, "Failed", 329)]
    assert job.end() == ("Failed", 329)
    assert until(lambda: node.seen.names, "the Epilog") == ["Epilog"]


def a_task_that_will_not_die_drains_the_node_and_its_step_still_ends(node, job):
    gate = node.gate()
    gate.open()
    step = job.launch(job.batch(f"{gate}; exec sleep 300"))
    with unkillable(pid := gate.reached()):
        step.terminate()
        assert step.finish(within=LONG)[0] == "Cancelled"
        assert_names_the_survivor(drain_for(node, job), pid)
    forgive_the_user_cgroup(step)


def a_login_that_will_not_die_drains_the_node_within_craneds_limit(node, job):
    login = node.bystander("sleep", "300")
    job.extern.adopt(login.pid)
    with unkillable(login.pid):
        job.extern.shut_down()
        assert job.extern.finish() == ("Completed", 0)
        assert_names_the_survivor(drain_for(node, job), login.pid)
    forgive_the_user_cgroup(job.extern)


@contextmanager
def unkillable(pid):
    """v1 delivers no SIGKILL to a frozen process, and nothing under crane/ can thaw this one."""
    until(lambda: Path(f"/proc/{pid}/comm").read_text() == "sleep\n", "the exec of sleep")
    freezer = Path(f"/sys/fs/cgroup/freezer/unkillable.{pid}")
    freezer.mkdir()
    try:
        (freezer / "cgroup.procs").write_text(str(pid))
        (freezer / "freezer.state").write_text("FROZEN")
        until(lambda: (freezer / "freezer.state").read_text() == "FROZEN\n", "the freeze")
        yield
    finally:
        os.kill(pid, signal.SIGKILL)
        (freezer / "freezer.state").write_text("THAWED")
        until(lambda: not (freezer / "tasks").read_text(), "the thawed process to die")
        freezer.rmdir()


def drain_for(node, job):
    def reasons():
        return [reason for reason in node.cranectld.drains if re.search(rf"job {job.id}\b", reason)]

    return until(reasons, f"a drain for job {job.id}", within=LONG)[0]


def assert_names_the_survivor(reason, pid):
    assert re.search(rf"\b{pid}\b", reason) and "sleep" in reason and re.search(r"\bD\b|disk", reason)


def forgive_the_user_cgroup(step):
    assert all(f"{step.cgroup}/user" in leftover for leftover in step.leftovers)
    step.leftovers.clear()


SCENARIOS = [
    pytest.param(a_gigabyte_of_output_arrives_whole_in_bounded_memory, marks=pytest.mark.native),
    a_cfored_that_stops_reading_slows_the_task_and_a_cancel_still_ends_it,
    a_task_that_ignores_its_time_limit_is_killed_after_the_grace,
    a_prolog_that_ignores_its_timeout_is_killed_with_its_descendants,
]
NEED_V1 = [
    a_task_that_will_not_die_drains_the_node_and_its_step_still_ends,
    a_login_that_will_not_die_drains_the_node_within_craneds_limit,
]
needs_v1 = pytest.mark.skipif(V2, reason="v2 kills frozen processes")


@pytest.fixture(scope="module")
def outcomes(request):
    """Plays the scenarios that were selected, then checks what they left."""
    items = [item for item in request.session.items if item.path == request.path]
    selected = [item.callspec.params["scenario"] for item in items if not item.get_closest_marker("skip")]
    scenarios = [scenario for scenario in selected if not (V2 and scenario in NEED_V1)]
    with Node() as node:
        jobs = [node.job().start() for _ in scenarios]
        with ThreadPoolExecutor(len(scenarios)) as pool:
            futures = {s: pool.submit(s, node, job) for s, job in zip(scenarios, jobs, strict=True)}
        yield futures
        if not any(future.exception() for future in futures.values()):
            for job in jobs:
                job.end()
            assert node.leftovers() == []


@pytest.mark.parametrize("scenario", [*SCENARIOS, *(pytest.param(s, marks=needs_v1) for s in NEED_V1)])
def test_scenario(outcomes, scenario):
    outcomes[scenario].result()
