"""The shells that csupervisor starts for itself, the front and a login shell, never get in a job's way."""

import signal
import subprocess
from pathlib import Path

import pytest

import csupervisor

from .mishaps import mounted
from .standins import HOME, processes, until

HOSTILE = {"TMOUT": "0.01", "SHELLOPTS": "errexit:nounset", "BASH_FUNC_read%%": "() { return 1; }"}


@pytest.fixture
def sh_is_bash():
    with mounted(Path("/bin/sh").resolve(), "--bind", "/bin/bash"):
        yield


def variables(pid):
    until(lambda: Path(f"/proc/{pid}/exe").samefile("/bin/sh"), "the shell")
    return Path(f"/proc/{pid}/environ").read_bytes()


def test_no_variable_of_craneds_reaches_a_front(node, sh_is_bash):
    node.craned.env |= HOSTILE
    task, epilog = node.gate(), node.gate()
    job = node.job(epilogs=[node.script("held", epilog)]).start()
    step = job.launch(job.batch(task))
    task.reached()
    processes.wait_until_idle()
    assert [variables(supervisor.pid) for supervisor in job.steps] == [b"", b""]
    task.open()
    assert (step.finish(), job.end()) == (("Completed", 0), ("Completed", 0))
    spare = until(lambda: [pid for pid in processes.pids() if "] spare front" in processes.title(pid)])
    assert variables(spare[0]) == b""
    epilog.open()


def test_the_recovery_that_a_front_starts_still_has_craneds_settings(node, sh_is_bash):
    node.craned.env |= HOSTILE | {"CSUPERVISOR_STATE_DIR": "/var/crane/state"}
    job = node.job(epilogs=[node.probed("Epilog")]).start()
    job.extern.kill_worker()
    job.end()
    assert (node.leftovers(), node.seen.names) == ([], ["Epilog"])


@pytest.mark.native
@pytest.mark.parametrize("kind", ["batch", "crun"])
def test_a_signal_reaches_the_script_although_the_users_profile_sets_an_exit_trap(node, job, kind):
    node.script(f"{HOME}/.bash_profile", "trap : EXIT")
    body = "trap 'echo saved >result; exit 0' USR1; sleep 300 & wait"
    flag = "BATCH_ONLY" if kind == "batch" else "NONE"
    signals = [{"signal_number": signal.SIGUSR1, "signal_time": 3600 - 2, "signal_flag": flag}]
    spec = {"get_user_env": True, "signals": signals}
    frame = job.batch(body, **spec) if kind == "batch" else job.crun(node.script("program", body), **spec)
    assert (job.run(frame), Path(HOME, "result").read_text()) == (("Completed", 0), "saved\n")


@pytest.mark.parametrize("variables", [[], ["TZ=/a b"]], ids=["as release 0.2.0 starts it", "with variables"])
def test_a_front_whose_worker_dies_runs_its_command(node, variables):
    command = node.script("recovery", f'echo "$1 ${{TZ-}}" >{node.scratch}/ran')
    front = ["/bin/sh", Path(csupervisor.__file__).with_name("craned") / "start/front.sh", *variables]
    subprocess.run([*front, command, "a=b"], stdin=subprocess.DEVNULL, env={})
    ran = until(lambda: (node.scratch / "ran").exists() and (node.scratch / "ran").read_text(), "the command")
    assert ran == f"a=b {'/a b' if variables else ''}\n"
