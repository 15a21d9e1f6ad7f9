"""What a supervisor keeps on disk: who may read or change it, the logs, and a disk that is full."""

import json
import os
import stat
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from .standins import ALICE, BOB, HOME, PROBE
from .standins.tls import Certificate

SOCKETS = Path("/tmp/crane")
SCRIPTS = Path("/var/crane/craned/scripts")
LOGS = Path("/var/crane/supervisor")
STATE = Path("/var/lib/csupervisor")


def owner_and_mode(path):
    info = path.lstat()
    return info.st_uid, stat.S_IMODE(info.st_mode)


def assert_only_root_may_change(directory):
    owner, mode = owner_and_mode(directory)
    assert (directory.is_symlink(), owner, mode & 0o022) == (False, 0, 0), directory


@pytest.mark.parametrize(("umask", "output_mode"), [(0, 0o644), (0o077, 0o600)])
def test_only_the_output_files_mode_depends_on_craneds_umask(node, umask, output_mode):
    node.craned.popen["umask"] = umask
    gate, hook = node.gate(), node.script("hook", "echo words")
    job = node.job(prologs=[hook], epilogs=[hook], task_epilogs=[hook]).start()
    step = job.launch(job.batch(gate))
    gate.reached()
    assert owner_and_mode(step.script) == (ALICE, 0o700)
    assert owner_and_mode(Path(HOME, "Crane-42.out")) == (ALICE, output_mode)
    for path in (step.socket, job.extern.socket, step.log, *filter(Path.is_file, STATE.rglob("*"))):
        assert owner_and_mode(path) == (0, 0o600), path
    cgroups = Path("/sys/fs/cgroup").glob("**/job_42/step_1/user/**/")
    for directory in (SOCKETS, SCRIPTS, LOGS, *STATE.glob("**/"), *cgroups):
        assert_only_root_may_change(directory)
    gate.open()
    assert step.finish() == ("Completed", 0)


@pytest.mark.parametrize("link", [os.symlink, os.link], ids=["symbolic", "hard"])
def test_a_link_in_place_of_the_socket_or_the_script_is_not_followed(node, link):
    victims = []
    for path in (SOCKETS / "step_42.1.sock", SCRIPTS / "Crane-42.1.sh"):
        path.parent.mkdir(parents=True)
        victims.append(Path(node.script(path.parent.with_name("victim"), "precious", header="", mode=0o640)))
        link(victims[-1], path)
    job = node.job().start()
    assert job.run(job.batch("true")) == ("Completed", 0)
    for victim in victims:
        assert (victim.read_text(), owner_and_mode(victim)) == ("precious\n", (0, 0o640))
        victim.unlink()


def test_a_link_in_place_of_the_log_is_not_followed(node):
    victim = Path(node.script("victim", "precious", header=""))
    LOGS.mkdir()
    (LOGS / "42.0.log").symlink_to(victim)
    node.job().start().end()
    assert victim.read_text() == "precious\n"


@pytest.mark.parametrize("planted", ["directory", "link", "file"])
def test_a_user_who_takes_tmp_crane_first_gains_nothing(node, planted):
    bobs = node.scratch / "bobs"
    command = {"directory": "mkdir -m 777 $0", "link": "mkdir -m 777 $1; ln -s $1 $0", "file": "touch $0"}[
        planted
    ]
    subprocess.run(["sh", "-c", command, SOCKETS, bobs], user=BOB, group=BOB, check=True)
    job = node.job().start()
    assert_only_root_may_change(SOCKETS)
    assert list(bobs.glob("*")) == []
    assert job.run(job.batch("true")) == ("Completed", 0)


def test_no_user_may_replace_a_script_in_a_directory_that_craned_left_open(node, job):
    SCRIPTS.mkdir(exist_ok=True)
    SCRIPTS.chmod(0o777)
    gate = node.gate()
    step = job.launch(job.batch(gate))
    gate.reached()
    assert subprocess.run(["rm", "-f", step.script], user=BOB, group=BOB, capture_output=True).returncode
    gate.open()
    assert step.finish() == ("Completed", 0)


@pytest.mark.parametrize("stream", ["stdout", "stderr", "stdin"])
def test_a_users_link_opens_nothing_of_roots(node, job, stream):
    victim = Path(node.script("victim", "precious", header="", mode=0o600))
    Path(HOME, "link").symlink_to(victim)
    assert job.run(job.batch(f"{PROBE} task", **{stream: "link"})) == ("Failed", 324)
    assert (victim.read_text(), node.seen.names) == ("precious\n", [])


def test_an_output_path_that_only_root_may_write_is_not_created(job):
    assert job.run(job.batch("true", stdout="/etc/crane/output")) == ("Failed", 324)
    assert not Path("/etc/crane/output").exists()


def test_an_output_file_that_blocks_does_not_block_the_supervisor(job):
    os.mkfifo(fifo := Path(HOME, "fifo"))
    fifo.chmod(0o666)
    step = job.launch(job.batch("sleep 300", stdin="fifo"))
    assert step.status() == "Running"
    step.terminate()
    assert step.finish()[0] == "Cancelled"


def test_a_state_directory_that_a_user_may_write_is_not_used(node):
    node.craned.env["CSUPERVISOR_STATE_DIR"] = str(state := node.scratch / "state")
    state.mkdir()
    os.chown(state, BOB, BOB)
    job = node.job(epilogs=[node.probed("Epilog")]).start()
    assert job.run(job.batch("true")) == ("Completed", 0)
    job.end()
    assert (node.leftovers(), node.seen.names, list(state.iterdir())) == ([], ["Epilog"], [])


def test_the_log_holds_no_keys_and_no_values_of_variables(node):
    certificate = Certificate.make()
    prolog = node.script(
        "prolog", "echo export EXPORTED=exported-secret; echo export bad-name=malformed-secret"
    )
    job = node.job(tls=certificate, task_prologs=[prolog], init={"debug_level": "trace"})
    job.start(job.daemon(env={"TOKEN": "submitted-secret"})).extern.environment()
    job.run(job.batch("true", env={"TOKEN": "submitted-secret"}))
    job.end()
    assert sorted(path.name for path in LOGS.iterdir()) == ["42.0.log", "42.1.log"]
    for path in LOGS.iterdir():
        text = path.read_text()
        assert text and "-secret" not in text and certificate.key.splitlines()[1] not in text


def test_the_log_level_is_honoured_and_an_unknown_one_does_no_harm(node, job):
    sizes = {}
    for level in ("trace", "error", "off", "chatty"):
        frame = job.batch("true")
        frame.debug_level = level
        step = job.launch(frame)
        assert step.finish() == ("Completed", 0)
        sizes[level] = step.log.stat().st_size if step.log.exists() else 0
    assert sizes["trace"] > 0 == sizes["error"] == sizes["off"]


@pytest.mark.native
def test_the_log_is_rotated_by_size_and_count(node):
    epilogs = [node.script(f"failing-{n:02}", "exit 1") for n in range(60)]
    job = node.job(task_epilogs=epilogs, init={"max_log_file_size": 1000, "max_log_file_num": 2}).start()
    step = job.launch(job.batch("true"))
    step.finish()
    logs = sorted(LOGS.glob("42.1.*"))
    assert [path.name for path in logs] == ["42.1.1.log", "42.1.2.log", "42.1.log"]
    assert all(path.stat().st_size <= 1000 and owner_and_mode(path) == (0, 0o600) for path in logs)
    kept = "".join(path.read_text() for path in logs)
    assert "failing-59" in kept and "failing-00" not in kept


def fill(directory):
    with open(directory / "filler", "wb", buffering=0) as filler, pytest.raises(OSError, match="No space"):
        while True:
            filler.write(bytes(4096))


@pytest.mark.parametrize("moment", ["before-the-job", "during-the-task"])
def test_a_step_runs_and_reports_when_the_log_and_state_directories_are_full(node, moment):
    gate = node.gate()
    job = node.job(
        epilogs=[node.probed("Epilog")], task_epilogs=[node.probed("TaskEpilog", "seq 9999; false")]
    )
    with ExitStack() as mounts:
        for directory in (LOGS, STATE):
            directory.mkdir()
            subprocess.run(
                ["mount", "-t", "tmpfs", "-o", "size=256k,mode=755", "tmpfs", directory], check=True
            )
            mounts.callback(subprocess.run, ["umount", "--lazy", directory], check=True)
            if moment == "before-the-job":
                fill(directory)
        step = job.start().launch(job.batch(f"{gate}; exit 3"))
        gate.reached()
        if moment == "during-the-task":
            fill(LOGS)
            fill(STATE)
        gate.open()
        assert step.finish() == ("Failed", 3)
        assert job.end() == ("Completed", 0)
        assert (node.leftovers(), node.seen.names) == ([], ["TaskEpilog", "Epilog"])
        for path in STATE.rglob("*.json"):
            json.loads(path.read_text())
        listing = node.command("show", "--list")
        assert "Traceback" not in listing.stderr and "damaged" not in listing.stderr
