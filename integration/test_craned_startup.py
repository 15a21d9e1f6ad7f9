"""The handshake, and the ways in which craned may have been started."""

import os
import signal
from pathlib import Path

import pytest

from .standins import CSUPERVISOR, HOME, MIB, PROBE, alive, cgroups, delimited, until
from .standins.messages import varint
from .standins.processes import title

pytestmark = pytest.mark.native

# Fields 1000 to 1003, one of each wire type.
UNKNOWN_FIELDS = b"\xc0\x3e\x07" + b"\xc9\x3e12345678" + b"\xd2\x3e\x03abc" + b"\xdd\x3e1234"


def test_the_forked_pid_stands_for_the_step_under_its_title(job):
    step = job.start_step(job.batch("true"))
    assert step.check().supervisor_pid == step.pid
    until(lambda: title(step.pid).startswith("csupervisor: [42.1]"), "the front's title")
    assert title(step.worker_pid) == "csupervisor: [42.1] worker"
    step.execute()
    assert step.finish() == ("Completed", 0)
    assert step.returncode == 0


def test_a_frame_larger_than_a_pipe_is_read_whole(job):
    env = {f"V{n}": "x" * 1000 for n in range(500)}
    assert job.run(job.batch(f"[ ${{#V499}} = 1000 ] # {'y' * 2 * MIB}", env=env)) == ("Completed", 0)


def test_unknown_fields_in_the_frame_are_passed_over(job):
    frame = job.batch("exit 3")
    frame.step_spec.MergeFromString(UNKNOWN_FIELDS)
    step = job.start_step(frame, data=delimited(UNKNOWN_FIELDS + frame.SerializeToString() + UNKNOWN_FIELDS))
    step.execute()
    assert step.finish() == ("Failed", 3)


@pytest.mark.parametrize(
    ("damage", "close_input"),
    [
        pytest.param(lambda whole: b"", True, id="empty"),
        pytest.param(lambda whole: whole[:1], True, id="cut-in-the-length"),
        pytest.param(lambda whole: whole[:-1], True, id="one-byte-short"),
        pytest.param(lambda whole: varint(64 * MIB + 1), False, id="oversized"),
        pytest.param(lambda whole: b"\xff" * 11, False, id="endless-length"),
        pytest.param(lambda whole: delimited(b"\x4a\x7fshort"), False, id="field-longer-than-the-frame"),
        pytest.param(lambda whole: delimited(b""), False, id="no-step"),
    ],
)
def test_a_bad_frame_is_refused_with_a_message_before_any_hook(node, damage, close_input):
    job = node.job(prologs=[node.probed("prolog")]).allocate()
    frame = job.daemon()
    data = damage(delimited(frame.SerializeToString()))
    supervisor = node.craned.spawn(frame, data=data, close_input=close_input)
    assert supervisor.answer == b"\x00"
    assert supervisor.wait_for_exit() == 1
    assert "frame" in node.craned.output and "Traceback" not in node.craned.output
    assert (supervisor.reports, node.seen.names) == ([], [])
    cgroups.destroy(job.cgroup)


def test_a_requeued_job_replaces_the_socket_that_a_crash_left(node):
    Path("/tmp/crane").mkdir()
    os.mknod("/tmp/crane/step_42.0.sock", 0o140600)
    assert node.job(42).start().extern.status() == "Running"


@pytest.mark.parametrize(
    "command",
    [
        pytest.param('"$@" <&- >&- 2>&-', id="closed"),
        pytest.param("--input-fd 0 --output-fd 1 <&$2- >&$4- 2>&-", id="reused-for-the-pipes"),
    ],
)
def test_a_daemonised_craned_need_not_pass_on_descriptors_0_to_2(node, command):
    node.craned.program = node.script("daemonised", f"exec {CSUPERVISOR} {command}")
    prolog = node.script("print", "echo print first")
    job = node.job(prologs=[node.probed("prolog")], task_prologs=[prolog]).start()
    assert job.run(job.batch(f"{PROBE} task; echo out; echo err >&2")) == ("Completed", 0)
    assert Path(HOME, "Crane-42.out").read_text() == "first\nout\nerr\n"
    for name in ("prolog", "task"):
        assert node.seen[name].fds == {0, 1, 2}
        assert node.seen[name].stdin_is_null


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT], ids=lambda n: n.name)
def test_a_signal_to_craneds_process_group_does_not_end_the_job(node, number):
    craned = node.bystander("sleep", "300", process_group=0)
    node.craned.popen["process_group"] = craned.pid
    prolog, task = node.gate(), node.gate()
    job = node.job(prologs=[node.script("prolog", prolog)], epilogs=[node.probed("epilog")]).start(wait=False)
    prolog.reached()
    prolog.open()
    job.extern.wait_for("Running")
    step = job.launch(job.batch(f"{task}; exit 3"))
    task.reached()
    os.killpg(craned.pid, number)
    assert craned.wait() == -number
    assert step.status() == "Running"
    task.open()
    assert step.finish() == ("Failed", 3)
    assert node.seen.names == []
    assert job.end() == ("Completed", 0)
    assert until(lambda: node.seen.names) == ["epilog"]


def test_a_signal_straight_after_the_handshake_is_ignored(node):
    job = node.job().start(wait=False)
    for name in ("INT", "TERM", "TSTP", "QUIT", "PIPE", "USR1", "USR2", "ALRM", "HUP"):
        for pid in (job.extern.pid, job.extern.worker_pid):
            os.kill(pid, signal.Signals[f"SIG{name}"])
    job.extern.wait_for("Running")
    assert job.end() == ("Completed", 0)


def test_text_that_is_not_utf_8_reaches_the_task_as_it_was_sent(job):
    frame = job.batch('echo "$VALUE" @@@@', env={"VALUE": "@@@@"}, name="@@@@", stdout="%x")
    gbk = "你好".encode("gbk")
    step = job.start_step(frame, data=delimited(frame.SerializeToString().replace(b"@@@@", gbk)))
    step.execute()
    assert step.finish() == ("Completed", 0)
    assert Path(HOME, os.fsdecode(gbk)).read_bytes() == gbk + b" " + gbk + b"\n"


@pytest.mark.parametrize(
    "spec",
    [{"env": {"A=B": "", "": "x", "NUL": "a\0b"}}, {"cwd": "a\0b"}, {"task_prolog": "/a\0b"}, {"gid": []}],
    ids=["env", "cwd", "hook", "no-group"],
)
def test_values_that_the_kernel_cannot_take_still_give_a_result_and_never_roots_group(node, job, spec):
    step = job.launch(job.batch(f"{PROBE} task; exit", **spec))
    assert step.finish()[1] in (0, 323, 324, 329)
    assert "internal error" not in step.reports[-1].reason
    assert all(0 not in task.numbers("Gid") | task.numbers("Groups") for task in node.seen.all("task"))


def test_the_check_for_leftovers_sees_a_process_and_a_file(node):
    untidy = f'setsid sleep 300 & touch /tmp/crane/extra; exec {CSUPERVISOR} "$@"'
    Path("/tmp/crane").mkdir()
    node.craned.program = node.script("untidy", untidy)
    node.job().start().end()
    until(lambda: not alive(node.jobs[0].extern.worker_pid), "the worker to exit")
    process, file = node.leftovers(within=0)
    assert "sleep 300" in process and file == "file /tmp/crane/extra"
    os.kill(int(process.split()[1].rstrip(":")), signal.SIGKILL)
    os.unlink("/tmp/crane/extra")
