"""The Csupervisor section, `stat`, and a step's own GPUs."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from tests.mpi import compiled, expected

from ..standins import CSUPERVISOR, HOME, until
from .site import gpus
from .ssh import Ssh
from .test_programs import MPI, OPENS

pytestmark = pytest.mark.ours

BASE = Path("/var/crane/jobs")
PRIVATE = {"PrivateDirs": "/tmp, /dev/shm", "PrivateBase": str(BASE)}
CRUN = "crun --quiet --mem 50M"


def section(**keys):
    return {"Csupervisor": keys}


def test_a_jobs_steps_share_private_directories_that_go_with_it(start, gate, mode):
    running = gate()
    cluster = start(mode=mode, epilog="", hooks={"TaskProlog": "touch /tmp/p"}, config=section(**PRIVATE))
    first = cluster.cbatch(f"touch /tmp/t /dev/shm/s; {running}; {CRUN} 'echo $(ls /tmp) $(ls /dev/shm)'")
    running.reached()
    second = cluster.cbatch("echo $(ls /tmp) $(ls /dev/shm)")
    assert (second.result(), second.output) == (("Completed", 0), "p\n")
    running.open()
    assert (first.result(), first.output) == (("Completed", 0), "p t s\n")
    assert cluster.seen["Epilog@node1"].env["CRANE_JOB_TMP"].startswith(f"{BASE}/")
    assert (cluster.settle(), list(BASE.iterdir())) == ([], [])


def test_a_work_directory_and_an_output_file_under_tmp_are_kept(start):
    cluster, work = start(config=section(**PRIVATE)), Path("/tmp/cluster-work")
    work.mkdir()
    shutil.chown(work, "alice")
    job = cluster.cbatch("echo said; echo made >result", "--chdir", work, "--output", "/tmp/cluster-out")
    assert job.result() == ("Completed", 0)
    assert (Path("/tmp/cluster-out").read_text(), (work / "result").read_text()) == ("said\n", "made\n")


@pytest.mark.parametrize(("library", "nodes"), [("openmpi", 2), ("mpich", 1)])
def test_mpi_works_in_private_directories(start, library, nodes):
    cluster = start(nodes=nodes, config=section(**PRIVATE))
    (program := Path(HOME, "ranks")).write_bytes(compiled(library))
    program.chmod(0o755)
    done = cluster.crun(f"-N{nodes}", "--ntasks-per-node", 2, "--mem", "800M", program, env=MPI).finish()
    assert (done.returncode, sorted(done.stdout.splitlines(True))) == (
        0,
        expected(sorted([*range(nodes)] * 2)),
    )


def test_a_node_that_cannot_honour_a_setting_drains_and_says_why(start, mode):
    cluster = start(mode=mode, config=section(PrivateDirs="/tmp", PrivateBase="/no/such"))
    job = cluster.cbatch("echo ran", "--no-requeue")
    assert (job.result(), "ran" in job.output) == (("Failed", 328), False)
    assert "cannot use /no/such" in job.output and "cannot use /no/such" in cluster.drains()["node1"]


def test_a_cancel_gives_the_script_and_its_steps_term_and_time_on_all_nodes(start, gate, mode, nodes):
    running, saving = gate(), gate()
    cluster = start(mode=mode, nodes=nodes, epilog="", config=section(KillWait=200))
    step = cluster.script(
        "step", f"trap '{saving}; sleep 3; touch saved.$HOSTNAME; exit' TERM; {running} & wait"
    )
    job = cluster.cbatch(f"{CRUN} -N{nodes} {step}", f"-N{nodes}")
    running.reached(nodes)
    job.cancel()
    saving.reached(nodes)
    assert "cancelled; sending TERM, and KILL after 200 s" in job.output
    saving.open()
    assert (job.result()[0], len(list(Path(HOME).glob("saved.*")))) == ("Cancelled", nodes)


def test_a_cancelled_crun_job_has_term_and_time(start, gate):
    running, cluster = gate(), start(config=section(KillWait=200))
    crun = cluster.crun(cluster.script("step", f"trap 'sleep 6; touch saved; exit' TERM; {running} & wait"))
    running.reached()
    crun.job.cancel()
    crun.finish()
    assert (crun.job.result()[0], Path(HOME, "saved").exists()) == ("Cancelled", True)


def test_a_task_that_fails_ends_its_step_on_every_node_with_its_code(start, nodes):
    cluster = start(nodes=nodes)
    step = cluster.script("step", '[ "$CRANE_PROCID" != 1 ] || exit 3; exec sleep 1000')
    crun = cluster.crun(f"-N{nodes}", "--ntasks-per-node", 2, step, env={"CRANE_KILL_ON_BAD_EXIT": "1"})
    assert (crun.finish().returncode, crun.job.result()) == (3, ("Failed", 3))


def test_limits_hold_and_the_report_ends_the_output(start, mode):
    cluster = start(mode=mode, epilog="", config=section(Limits={"nofile": 333, "pids": 40}, JobReport=True))
    fill = "sh -c 'for n in $(seq 60); do sleep 200 & echo $n; done' >count 2>/dev/null"
    job = cluster.cbatch(f"ulimit -n; {fill}", "--time", "0:10:00")
    assert job.result()[0] == "Failed" and 30 < len(Path(HOME, "count").read_text().split()) < 40
    assert re.fullmatch(
        r"333\n\n.* ended Failed, exit 2\n.* of 00:10:00 .*\n.* for 1 CPU\n.* asked for 200 MiB; .*\n",
        job.output,
    )
    assert cluster.seen["Epilog@node1"].env["CRANE_JOB_STATE"] == "Failed"


def test_a_step_with_one_of_its_jobs_two_gpus_opens_and_is_told_of_one(start):
    cluster = start(node=gpus(2))
    look = cluster.script("look", f"echo $({OPENS}) [$CUDA_VISIBLE_DEVICES] $CRANE_STEP_GPUS")
    job = cluster.cbatch(f"{CRUN} --gres gpu:1 {look}; {look}", "--gres", "gpu:2")
    assert job.result() == ("Completed", 0)
    assert job.output in (f"{n} [0] {n}\n0 1 [0,1] 0,1\n" for n in (0, 1))


def test_a_user_sees_their_running_job_and_another_does_not(start, gate, users_can_run_it):
    running, cluster = gate(), start()
    job = cluster.cbatch(str(running))
    task = running.reached()
    seen = {
        user: json.loads(cluster["node1"].run(CSUPERVISOR, "stat", "--json", user=user).stdout)
        for user in ("alice", "bob")
    }
    running.open()
    ((shown,), none) = seen.values()
    assert (shown["job_id"], shown["state"], none) == (job.id, "running", [])
    assert task in [process["pid"] for process in shown["processes"]] and shown["memory"] > 0


@pytest.mark.parametrize("ending", ["", "exit 1"], ids=["succeeds", "fails"])
def test_a_login_to_a_second_node_waits_for_a_slow_prolog(start, prefix, gate, ending):
    running, slow = gate(), gate()
    prolog = f"#CHOOK --directives --on-failure fail\n[ -e {HOME}/begun ] || exit 0\n{slow}; sleep 6\n"
    prolog += f'touch "$CRANE_JOB_TMP/there"; echo export LICENCE=x; {ending}'
    cluster = start(nodes=2, prolog=prolog, config=section(**PRIVATE))
    job = cluster.cbatch(f"echo $HOSTNAME >begun; {running}", "-N2")
    running.reached()
    other = "node2" if Path(HOME, "begun").read_text() == "node1\n" else "node1"
    login = Ssh(prefix, cluster.login, cluster[other]).popen(
        "alice", 'echo $LICENCE $(ls "$CRANE_JOB_TMP") >seen'
    )
    slow.reached()
    slow.open()
    assert (login.wait(60) == 0, os.path.exists(f"{HOME}/seen")) == (not ending,) * 2
    assert ending or Path(HOME, "seen").read_text() == "x there\n"
    running.open()
    job.result()
    cluster.disputed.add(job.id)
    until(lambda: not any(BASE.iterdir()), "the job's directories to go")


def test_in_the_grace_a_script_can_wait_for_its_step_and_copy_its_checkpoint_out(start, gate):
    running, cluster = gate(), start(config=section(**PRIVATE, KillWait=200, JobReport=True))
    save = "sleep 4; echo state >/tmp/checkpoint; echo saved; exit"
    step = cluster.script("step", f"trap '{save}' TERM; {running} & wait")
    job = cluster.cbatch(f"trap 'wait; cp /tmp/checkpoint .; exit' TERM; {CRUN} {step} & wait")
    running.reached()
    for action in ("suspend", "resume"):
        job.control(action)
    job.cancel()
    assert (job.result()[0], Path(HOME, "checkpoint").read_text()) == ("Cancelled", "state\n")
    minutes, seconds = re.search(
        r"saved\n.*time: 00:(\d\d):(\d\d), with no limit", job.output, re.DOTALL
    ).groups()
    assert int(minutes) * 60 + int(seconds) >= 4


def test_a_step_with_a_pty_in_a_calloc_has_term_at_a_cancel(start, gate):
    running, cluster = gate(), start(config=section(KillWait=200))
    calloc = cluster.calloc()
    (job := calloc.job).wait_for("Running")
    calloc.type(
        f"{CRUN} --pty "
        + str(cluster.script("step", f"trap 'touch saved; exit' TERM; {running} & wait"))
        + "\n"
    )
    running.reached()
    job.cancel()
    assert (job.result()[0], Path(HOME, "saved").exists()) == ("Cancelled", True)
    calloc.finish()
