"""A crun step keeps moving, and does not crash cfored, when either side is slow, absent or one of several."""

import random
import zlib

import pytest

from .standins import MIB, PATIENCE, until

pytestmark = pytest.mark.native

PIECE = 1 << 16


def type_bulk(crun, mebibytes):
    """Returns the checksum of what was typed."""
    source, checksum = random.Random(0), 0
    for _ in range(mebibytes * MIB // PIECE):
        crun.type(data := source.randbytes(PIECE))
        checksum = zlib.crc32(data, checksum)
    crun.type(eof=True)
    return checksum


@pytest.mark.native
def test_a_filter_gets_all_its_input_from_a_cfored_that_takes_no_output_while_it_sends(node, job):
    frame = job.crun("cat")
    crun = node.crun(frame)
    crun.keep_stdout = False
    crun.keeps_up = True  # with what gRPC has buffered meanwhile
    crun.reading.clear()
    step = job.launch(frame)
    checksum = type_bulk(crun, 40)
    crun.reading.set()
    assert step.finish() == ("Completed", 0)
    assert (crun.stdout_size, crun.stdout_crc, crun.stderr) == (40 * MIB, checksum, b"")


@pytest.mark.native
def test_a_task_that_reads_nothing_does_not_starve_the_one_that_does(node, job):
    gate = node.gate()
    frame = job.crun(f"[ $CRANE_PROCID = 0 ] || {gate}; wc -c", tasks=2)
    step, crun = job.launch(frame), node.crun(frame)
    type_bulk(crun, 30)
    crun.wait_for_output(b"\n")
    gate.open()
    assert step.finish() == ("Completed", 0)
    assert crun.stdout == dict.fromkeys((0, 1), b"%d\n" % (30 * MIB))


def test_a_second_stream_of_a_cancelled_step_is_left_only_after_the_last_report(node, job):
    frame = job.crun("cat")
    step, crun = job.launch(frame), node.crun(frame)
    crun.type(b"first\n")
    crun.wait_for_output(b"first\n")
    crun.break_stream()
    crun.type(b"second\n")
    crun.wait_for_output(b"second\n")
    step.terminate()
    assert step.finish()[0] == "Cancelled"
    assert len(crun.registrations) == 2 and 0 in crun.exits
    assert until(lambda: crun.unregistered_at, "the step to unregister") > step.wait_for("Completing").at


def test_a_step_whose_output_never_reached_cfored_is_not_completed(node):
    node.craned.env["CSUPERVISOR_RETRY_SECONDS"] = "1"
    job, gate = node.job().start(), node.gate()
    step = job.launch(job.crun(f"{gate}; echo lost"))
    node.cfored.stop()
    gate.open()
    assert step.finish() == ("Failed", 0)
    assert "cfored" in step.reports[-1].reason.lower()


def test_the_time_limit_ends_a_step_whose_tasks_are_done_and_whose_output_is_stuck(node, job):
    frame = job.crun("timeout 1 cat /dev/zero; true")  # long enough to fill every buffer on the way
    crun = node.crun(frame)
    crun.keep_stdout = False
    crun.reading.clear()
    step = job.launch(frame)
    until(lambda: "task 0: ok" in step.log.read_text(), "the task to end")
    step.change_time(limit=1)
    assert step.finish(within=2 * PATIENCE) == ("ExceedTimeLimit", 325)


def test_a_node_of_a_wide_step_sends_small_messages_and_only_the_statuses_of_failures(node, job):
    names = [f"node{number}" for number in range(1, 257)]
    frame = job.crun("((CRANE_PROCID)) && exit 3; head -c 300000 /dev/zero", tasks=2, nodelist=names)
    (crun := node.crun(frame)).absent.clear()
    assert job.run(frame) == ("Failed", 3)
    assert (crun.stdout_size, crun.exits) == (300000, {1: (3, False)})
    assert crun.events.count(("output", 0)) >= 3


def test_words_in_any_case_and_numbers_beyond_the_tasks_mean_what_they_do_to_crun(node, job):
    frame = job.crun("cat; echo out; echo err >&2", stdin="NONE", stdout="2024", stderr="All")
    assert job.run(frame) == ("Completed", 0)
    assert (node.crun(frame).stdout[0], node.crun(frame).stderr) == (b"out\n", b"err\n")
