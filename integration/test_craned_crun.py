"""The stream to cfored: input, output, exit statuses, the pty, and a cfored that is slow or goes away."""

import os
import queue
import threading
import time
from contextlib import suppress
from pathlib import Path

import grpc
import pytest

from .standins import ALICE, HOME, MIB, PROBE, alive, pb, until
from .standins.tls import Certificate

SPEAK = "echo out $CRANE_PROCID; echo err $CRANE_PROCID >&2"


def play(node, job, frame):
    """Runs a step to its end. Returns its result and what crun saw, of which none may be dropped."""
    return finish(node, job.launch(frame))


def finish(node, step):
    result, crun = step.finish(), node.crun(step.frame)
    assert crun.dropped == 0
    assert crun.exits.keys() == set(step.frame.step_spec.task_res_map)
    assert crun.unregistered_at < step.reports[-1].at
    return result, crun


@pytest.mark.native
def test_the_stand_in_drops_a_burst_as_the_real_cfored_does(node):
    statuses = [pb.ToCfored(type="EXIT_STATUS", exit_status={"task_id": n}) for n in range(200)]
    register = pb.ToCfored(type="REGISTER", register={"job_id": 1, "step_id": 1})
    crun = node.cfored.crun(1, 1)
    replied = node.scratch / "replied"

    def requests():
        yield register
        until(replied.exists)
        yield from statuses
        yield pb.ToCfored(type="UNREGISTER")

    with grpc.insecure_channel("127.0.0.1:10012") as channel:
        stream = channel.stream_stream("/crane.grpc.CraneForeD/StepIOStream", pb.ToCfored.SerializeToString)
        for _ in stream(requests()):
            replied.touch()
    assert crun.dropped > 0 and crun.dropped + len(crun.exits) == 200


@pytest.mark.native
def test_thirty_two_tasks_that_end_at_once_lose_no_line_and_no_status(node, job):
    result, crun = play(node, job, job.crun(f"{SPEAK}; exit $CRANE_PROCID", tasks=32))
    assert result == ("Failed", 31)
    assert crun.stdout == {n: f"out {n}\n".encode() for n in range(32)}
    assert sorted(crun.stderr.decode().splitlines()) == sorted(f"err {n}" for n in range(32))
    assert crun.exits == {n: (n, False) for n in range(32)}


@pytest.mark.native
def test_a_hundred_thousand_lines_and_every_byte_value_arrive_before_the_status(node, job):
    Path(HOME, "bytes").write_bytes(data := bytes(range(256)) * 4096)
    _, crun = play(node, job, job.crun("for n in $(seq 100000); do echo $n; done; cat bytes >&2"))
    assert crun.stdout[0] == "".join(f"{n}\n" for n in range(1, 100_001)).encode()
    assert crun.stderr == data
    assert crun.events[-1] == ("exit_status", 0)


def test_input_goes_to_the_task_named_or_else_to_all(node, job):
    step = job.launch(frame := job.crun("cat", tasks=2))
    crun = node.crun(frame)
    crun.type(b"both ")
    crun.type(b"zero ", task=0)
    crun.type(b"nobody ", task=9)
    crun.type(b"one", task=1, eof=True)
    crun.type(b"last", eof=True)
    assert finish(node, step)[0] == ("Completed", 0)
    assert crun.stdout == {0: b"both zero last", 1: b"both one"}


def test_input_is_taken_while_a_task_is_not_reading_and_another_has_closed_its_end(node, job):
    gate, data = node.gate(), os.urandom(4 * MIB)
    step = job.launch(
        frame := job.crun(f"[ $CRANE_PROCID = 0 ] || exec <&-; {gate}; cat 2>&-; true", tasks=2)
    )
    gate.reached(2)
    for offset in range(0, len(data), 65536):
        node.crun(frame).type(data[offset : offset + 65536])
    node.crun(frame).type(eof=True)
    gate.open()
    assert finish(node, step)[1].stdout[0] == data


def test_unknown_messages_from_cfored_are_passed_over(node, job):
    step = job.launch(frame := job.crun("cat"))
    node.crun(frame).send(pb.FromCfored(type=77))
    node.crun(frame).send(pb.FromCfored(type="INPUT"))
    node.crun(frame).send_x11(5, b"for no connection")
    node.crun(frame).type(b"still here", eof=True)
    assert finish(node, step)[1].stdout[0] == b"still here"


@pytest.mark.parametrize(
    ("patterns", "stdout", "stderr"),
    [
        pytest.param({"stdout": "none", "stderr": "none"}, {}, "", id="none"),
        pytest.param({"stdout": "1", "stderr": "0"}, {1: b"out 1\n"}, "err 0\n", id="one-task"),
        pytest.param(
            {"stdout": "out-%j", "stderr": "1"}, {0: b"out 0\n", 1: b"out 1\n"}, "err 1\n", id="cruns-file"
        ),
    ],
)
def test_patterns_choose_what_is_forwarded(node, job, patterns, stdout, stderr):
    _, crun = play(node, job, job.crun(SPEAK, tasks=2, **patterns))
    assert (crun.stdout, crun.stderr.decode()) == (stdout, stderr)
    assert list(Path(HOME).glob("out-*")) == []


def test_only_the_task_named_gets_input(node, job):
    step = job.launch(frame := job.crun("cat", tasks=2, stdin="1"))
    node.crun(frame).type(b"typed", eof=True)
    assert finish(node, step)[1].stdout == {1: b"typed"}


def test_per_task_files_are_opened_on_the_node_as_the_user(node, job):
    for n in range(2):
        Path(HOME, f"in{n}").write_text(f"in {n}\n")
    _, crun = play(
        node, job, job.crun(f"cat; {SPEAK}", tasks=2, stdin="in%t", stdout="out%t", stderr="err%t")
    )
    assert (crun.stdout, crun.stderr) == ({}, b"")
    for n in range(2):
        assert Path(HOME, f"out{n}").read_text() == f"in {n}\nout {n}\n"
        assert Path(HOME, f"err{n}").read_text() == f"err {n}\n"
        assert Path(HOME, f"out{n}").stat().st_uid == ALICE


@pytest.mark.parametrize(
    ("spec", "code", "words"),
    [
        pytest.param({"cwd": "/missing"}, 324, b"/missing", id="directory"),
        pytest.param({"stdout": "/etc/crane/out%t"}, 324, b"/etc/crane/out0", id="roots-file"),
        pytest.param({"uid": 4999}, 321, b"4999", id="user"),
        pytest.param({"task_prolog": "/bin/false"}, 329, b"exited 1", id="prolog"),
    ],
)
def test_crun_hears_why_a_task_never_started_and_does_not_exit_0(node, job, spec, code, words):
    result, crun = play(node, job, job.crun("true", **spec))
    assert result == ("Failed", code)
    assert words in crun.stderr and crun.exits[0][0] != 0
    assert not Path("/etc/crane/out0").exists()


def test_a_background_process_that_holds_the_pipes_does_not_hold_the_step(node, job):
    result, crun = play(node, job, job.crun("setsid sleep 300 & echo done"))
    assert (result, crun.stdout[0]) == (("Completed", 0), b"done\n")


def test_a_task_may_reopen_its_streams_by_name(node, job):
    result, crun = play(node, job, job.crun("echo out >/dev/stdout && echo err >/dev/stderr"))
    assert (result, crun.stdout[0], crun.stderr) == (("Completed", 0), b"out\n", b"err\n")


def pty(job, command, **spec):
    return job.crun(
        command, stdin="0", stdout="0", stderr="none", meta={"pty": True, "term_env": "vt100"}, **spec
    )


def test_a_pty_is_the_tasks_own_controlling_terminal(node, job):
    command = 'stat -c %u $(tty); echo "$TERM ready" >/dev/tty; read x; echo "got $x" >&2; read x'
    step = job.launch(frame := pty(job, command, task_prolog=node.script("greet", "echo print hello")))
    crun = node.crun(frame)
    crun.wait_for_output(b"ready")
    crun.type(eof=True)
    crun.type(b"typed\n")
    crun.wait_for_output(b"got typed")
    crun.type(b"\x03")
    assert finish(node, step)[0] == ("Failed", 258)
    assert crun.stdout[0].split(b"\r\n")[:5] == [b"hello", b"1000", b"vt100 ready", b"typed", b"got typed"]
    assert (crun.stderr, crun.exits) == (b"", {0: (130, True)})


def test_a_pty_has_the_size_that_crun_sent_if_a_terminal_can_have_it(node, job):
    for sent, shown in [
        ({"rows": 50, "columns": 132}, b"50 132"),
        (None, b"24 80"),
        ({"rows": 50}, b"24 80"),
        ({"rows": 50, "columns": 2**16}, b"24 80"),
    ]:
        result, crun = play(node, job, job.crun("stty size", meta={"pty": True, "terminal_size": sent}))
        assert (result, crun.stdout[0]) == (("Completed", 0), shown + b"\r\n")


def test_a_pty_step_always_ends_with_all_of_its_output(node, job):
    lines = "".join(f"{n}\r\n" for n in range(1, 5001)).encode()
    for background in ["", "", "", "(trap '' HUP; sleep 300) &", "setsid sleep 300 &"]:
        result, crun = play(node, job, pty(job, f"{background} seq 5000"))
        assert (result, crun.stdout[0]) == (("Completed", 0), lines)


@pytest.mark.parametrize("issued", [False, True], ids=["self-signed", "issued"])
def test_the_stream_uses_the_clusters_certificate(node, issued):
    certificate = Certificate.make(issued=issued)
    node.cfored.start(tls=certificate)
    job = node.job(tls=certificate).start()
    assert play(node, job, job.crun("echo secret"))[1].stdout[0] == b"secret\n"


@pytest.mark.parametrize("wrong", ["signer", "name"])
def test_a_cfored_with_the_wrong_certificate_is_told_nothing(node, wrong):
    node.craned.env["CSUPERVISOR_RETRY_SECONDS"] = "1"
    ours = Certificate.make(domain="other.test") if wrong == "name" else Certificate.make()
    node.cfored.start(tls=ours if wrong == "name" else Certificate.make())
    job = node.job(tls=ours).start()
    frame = job.crun("echo secret; sleep 300")
    assert job.run(frame)[0] == "Failed"
    assert node.crun(frame).registrations == []


@pytest.mark.parametrize("outage", ["stream", "server"])
def test_after_a_reconnect_the_output_made_meanwhile_arrives_and_input_works(node, job, outage):
    away, back = node.gate(), node.gate()
    step = job.launch(frame := job.crun(f"echo before; {away}; echo during; {back}; cat"))
    crun = node.crun(frame)
    crun.wait_for_output(b"before")
    crun.break_stream() if outage == "stream" else node.cfored.stop()
    until(lambda: "cfored" in step.log.read_text(), "the loss to be noticed")
    away.open()
    back.reached()
    back.open()
    if outage == "server":
        node.cfored.start()
    crun.type(b"after\n", eof=True)
    assert finish(node, step)[0] == ("Completed", 0)
    assert (crun.stdout[0], crun.registrations) == (b"before\nduring\nafter\n", ["node1", "node1"])


def test_a_cfored_that_stays_away_hangs_the_task_up(node):
    node.craned.env["CSUPERVISOR_RETRY_SECONDS"] = "1"
    job = node.job(task_epilogs=[node.probed("epilog")]).start()
    step = job.launch(frame := job.crun(f"{PROBE} task; echo up; exec sleep 300"))
    node.crun(frame).wait_for_output(b"up")
    node.cfored.stop()
    assert step.finish() == ("Failed", 257)
    assert node.seen.names == ["task", "epilog"] and not alive(node.seen["task"].pid)


@pytest.mark.native
@pytest.mark.parametrize("reads", [True, False], ids=["reads-later", "never-reads"])
def test_input_beyond_the_buffer_waits_in_bounded_memory(node, job, reads):
    gate, chunks, sent = node.gate(), 100, []
    step = job.launch(frame := job.crun(f"{gate}; {'wc -c' if reads else 'echo unread'}"))
    crun = node.crun(frame)

    def flood():
        with suppress(queue.Full):
            while len(sent) < chunks and not crun.unregistered_at:
                crun.type(bytes(MIB))
                sent.append(time.monotonic())
            crun.type(eof=True)

    threading.Thread(target=flood, daemon=True).start()
    until(lambda: sent and time.monotonic() > sent[-1] + 0.3, "the input to back up")
    assert step.peak_memory() < 64 * MIB
    gate.open()
    assert finish(node, step)[0] == ("Completed", 0)
    assert crun.stdout[0] == (b"%d\n" % (chunks * MIB) if reads else b"unread\n")
