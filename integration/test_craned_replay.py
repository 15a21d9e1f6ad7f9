"""Frames that the real craned wrote, held to what upstream's supervisor did with them."""

import json
import os
import stat
import time
from pathlib import Path

import pytest

from .standins import ALICE, HOME, SUCCESS, alive, cgroups, delimited, pb, until

RECORDINGS = Path(__file__).with_name("recordings")
OUTPUT = f"{HOME}/Crane-42.out"
OWED = Path("/var/lib/csupervisor/owed")


class Replay:
    def __init__(self, node, name):
        if 0 not in os.sched_getaffinity(0):
            pytest.skip("the recorded jobs hold CPU 0")
        self.node, self.folder = node, RECORDINGS / name
        self.observed = json.loads((self.folder / "observed.json").read_text())
        for path, text in self.observed["scripts"].items():
            node.script(path, text, header="")
        self.job = node.job(42, res=self._read("init.daemon.bin")[0].step_spec.res)

    def _read(self, name):
        data = (self.folder / name).read_bytes()
        frame = pb.Init.FromString(data[2:])
        assert delimited(data[2:]) == data
        return frame, data

    def _frame(self, name, **changes):
        """The recorded bytes, unless this machine's cgroup version or the caller changes a field."""
        recorded, data = self._read(name)
        frame = self.job.place(self._read(name)[0])
        frame.step_spec.MergeFrom(pb.Step(**changes))
        return frame, data if frame == recorded else None

    def start_job(self, *, wait=True):
        frame, data = self._frame("init.daemon.bin")
        self.job.start(frame, data=data, wait=wait)
        if "login_env" in self.observed:
            assert self.job.extern.environment().items() >= self.observed["login_env"].items()
        return self.job

    def start(self, **changes):
        frame, data = self._frame("init.bin", **changes)
        return self.start_job().start_step(frame, data=data)

    def launch(self, **changes):
        step = self.start(**changes)
        assert step.execute() == SUCCESS
        return step

    def verify(self, *, unlike=(), told=None):
        """Ends the job and compares it with the recording, less the parts named.

        `told` is part of the one line that we add to the output, where upstream ends a task without a word.
        """
        for step in self.job.steps[1:]:
            step.finish()
        if not self.job.ended:
            self.job.end()
        last = self.observed["processes"][-1:]
        until(lambda: set(last) <= set(self.node.seen.names), f"probe {last}")
        actual = {
            "statuses": {str(step.frame.step_id): step.sequence for step in self.job.steps},
            "processes": self.node.seen.names,
            "output_files": {str(path): describe(path) for path in Path(HOME).glob("*[-]*")},
        }
        if told:
            output = actual["output_files"][OUTPUT]
            *lines, last = output["content"].splitlines(keepends=True)
            assert last.startswith("csupervisor: ") and told in last
            output["content"] = "".join(lines)
        if "task" in actual["processes"]:
            task = self.node.seen["task"]
            assert task.numbers("Uid") == task.numbers("Gid") == {ALICE}
            assert (task.cwd, task.cgroup()) == (HOME, f"/crane/{self.job.cgroup}/step_1/user/task_0")
            added = {"STEP_ID": "1", "STEP_NODELIST": "node1", "STEP_NUM_NODES": "1", "STEP_NUM_TASKS": "1"}
            added |= {"TASKS_PER_NODE": "1", "GTIDS": "0", "LOCALID": "0", "WORKING_DIR": HOME}
            assert {name: task.env.pop(f"CRANE_{name}") for name in added} == added
            assert task.env.pop("CRANE_NODELIST") == task.env["CRANE_JOB_NODELIST"]
            actual["task_env"] = task.env
        compared = [key for key in actual if key not in unlike]
        assert {key: actual[key] for key in compared} == {key: self.observed.get(key) for key in compared}


def describe(path):
    info = path.stat()
    mode = oct(stat.S_IMODE(info.st_mode))
    return {"content": path.read_text(), "mode": mode, "uid": info.st_uid, "gid": info.st_gid}


@pytest.mark.parametrize(
    "name",
    [
        "v1/batch_ok",
        "v1/runinjob_ok",
        "v1/task_hooks",
        "v2/batch_ok",
        "v2/fractional_cpu",
        "v2/runinjob_ok",
        "v2/task_hooks",
    ],
)
@pytest.mark.kernel
@pytest.mark.lengthy
def test_a_job_left_to_itself_goes_as_recorded(node, name):
    replay = Replay(node, name)
    replay.launch()
    replay.verify()


def test_bad_cwd(node):
    replay = Replay(node, "v1/bad_cwd")
    replay.launch()
    replay.verify()


@pytest.mark.kernel
@pytest.mark.lengthy
def test_oom(node):
    replay = Replay(node, "v2/oom")
    replay.launch()
    replay.verify(told="out of memory")


def test_time_limit(node):
    replay = Replay(node, "v1/time_limit")
    replay.launch()
    replay.verify(told="time limit")


def test_io_patterns(node):
    Path(HOME, "in.txt").write_text("line from stdin\n")
    replay = Replay(node, "v1/io_patterns")
    replay.launch()
    replay.verify()


def test_compressed_rpc(node):
    node.craned.start(gzip=True)
    replay = Replay(node, "v1/compressed_rpc")
    replay.launch()
    replay.verify()


def test_calloc(node):
    replay = Replay(node, "v1/calloc")
    step = replay.launch()
    assert step.status() == "Running"
    until(lambda: list(OWED.rglob("*step-1*")), "the step to be admitted, and so to owe its epilog")
    assert step.terminate("NORMAL_COMPLETION")
    replay.verify()


def test_cancel(node):
    replay = Replay(node, "v1/cancel")
    step = replay.launch()
    assert alive(node.seen["task"].pid)
    assert step.terminate()
    replay.verify(told="cancelled")


def test_cancel_before_execute(node):
    replay = Replay(node, "v1/cancel_before_execute")
    assert replay.start().terminate()
    replay.verify()


def test_change_time_limit(node):
    # The new limit counts from the start time, which must not be in this machine's future.
    replay = Replay(node, "v1/change_time_limit")
    step = replay.launch(start_time={"seconds": int(time.time()) - 2})
    assert alive(node.seen["task"].pid)
    assert step.change_time(limit=3)
    replay.verify(told="time limit")


def test_craned_restart(node):
    replay = Replay(node, "v1/craned_restart")
    step = replay.launch()
    assert alive(node.seen["task"].pid)
    assert node.craned.restart() == {
        "42.0": pb.Checked(ok=True, job_id=42, supervisor_pid=replay.job.extern.pid, status="Running"),
        "42.1": pb.Checked(ok=True, job_id=42, step_id=1, supervisor_pid=step.pid, status="Running"),
    }
    replay.verify()


def test_crun(node):
    replay = Replay(node, "v1/crun")
    crun = node.crun(replay.launch().frame)
    crun.type(b"typed\n")
    replay.verify()
    assert crun.registrations == ["node1"]
    assert crun.stdout == {0: b"step prolog ran\nstdin: typed\nhello from task\n"}
    assert (crun.stderr, crun.exits) == (b"to stderr\n", {0: (3, False)})


def test_daemon_only(node):
    replay = Replay(node, "v1/daemon_only")
    login = node.bystander("sleep", "300")
    assert replay.start_job().extern.adopt(login.pid) == SUCCESS
    assert cgroups.of_process(login.pid) == "/crane/job_42/step_0/user"
    replay.verify()
    assert not alive(login.pid)


# From here on, upstream's result is one that this supervisor changes on purpose.


def test_step_prolog_only_has_its_directives_applied(node):
    replay = Replay(node, "v1/step_prolog_only")
    replay.observed["task_env"]["FROM_STEP"] = "1"
    replay.observed["output_files"][OUTPUT]["content"] = "step prolog ran\nhello from task\nto stderr\n"
    replay.launch()
    replay.verify()


def test_task_hooks_order_lets_each_script_see_the_earlier_changes(node):
    replay = Replay(node, "v1/task_hooks_order")
    saw = zip(["z", "a", "Z", "9", "step prolog"], ["", "z", "a", "Z", "9"], strict=True)
    lines = "".join(f"{script} saw LAST_PROLOG_THAT_RAN={last}\n" for script, last in saw)
    replay.observed["output_files"][OUTPUT]["content"] = f"{lines}hello from task\nto stderr\n"
    replay.launch()
    replay.verify()


def test_task_prolog_parsing_reads_bytes_from_stdout_only_and_warns(node):
    replay = Replay(node, "v1/task_prolog_parsing")
    del replay.observed["task_env"]["FROM_STDERR"]
    replay.observed["task_env"] |= {"CRLF": "x", "NOT_UTF8": os.fsdecode(b"\xff")}
    replay.launch()
    replay.verify(unlike=["output_files"])
    lines = Path(OUTPUT).read_text().splitlines()
    warnings = [line for line in lines if "task_prolog.sh" in line]
    assert [line for line in lines if line not in warnings] == [
        "",
        "indented",
        "hello from task",
        "to stderr",
    ]
    assert len(warnings) >= 3  # export NOVALUE, export 1BAD=x, and the unset of two names


def test_task_prolog_fail_is_a_prolog_error_that_names_the_script(node):
    replay = Replay(node, "v1/task_prolog_fail")
    replay.observed["statuses"]["1"] = ["Starting", "Completing(Failed, 329)"]
    replay.launch()
    replay.verify(unlike=["output_files"])
    output = Path(OUTPUT).read_text()
    assert "/etc/crane/task_prolog.sh" in output and "exited 7" in output
    assert "never shown" not in output


def test_runinjob_prolog_fail_drains_and_fails_the_job(node):
    replay = Replay(node, "v1/runinjob_prolog_fail")
    replay.observed["statuses"]["0"] = ["Completing(Failed, 329)"]
    replay.start_job(wait=False)
    assert until(lambda: node.cranectld.statuses) == [(42, 0, "Failed", 329)]
    replay.verify()
    assert len(node.cranectld.drains) == 1


def test_runinjob_epilog_slow_runs_to_its_end(node):
    replay = Replay(node, "v1/runinjob_epilog_slow")
    replay.observed["processes"].append("epilog_end")
    replay.launch()
    replay.verify()
    assert node.cranectld.calls == []
