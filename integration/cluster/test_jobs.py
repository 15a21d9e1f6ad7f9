"""How jobs end, and what users and administrators do to them on the way."""

import time

import pytest

from ..standins import HOME, PROBE, until
from .jobs import accounted
from .site import probed

WITH_HOOKS = {"prolog": "", "epilog": "", "hooks": {"TaskProlog": "", "TaskEpilog": ""}}


def test_a_batch_job_has_its_scripts_result(start):
    cluster = start()
    results = {
        "true": ("Completed", 0),
        "exit 7": ("Failed", 7),
        "kill -SEGV $$": ("Failed", 256 + 11),
        "exec dd if=/dev/zero of=/dev/null bs=400M count=1": ("OutOfMemory", 256 + 9),
        "setsid sleep 1000 &": ("Completed", 0),
    }
    jobs = {script: cluster.cbatch(script) for script in results}
    assert {script: job.result() for script, job in jobs.items()} == results


@pytest.mark.ours
def test_a_batch_jobs_signal_reaches_its_cruns_tasks_on_every_node_once(start, gate):
    running, cluster = gate(), start(nodes=2)
    task = cluster.script("task", f"trap 'echo $HOSTNAME' USR1; {running} & wait; sleep 2 & wait")
    began = time.time()
    job = cluster.cbatch(f"crun --quiet -N2 -c1 --mem 50M {task}", "-N2", "-t1:0:0", "--signal", "USR1@600")
    running.reached(2)
    cluster.login.run("ccontrol", "update", f"job={job.id}", f"timelimit=0:10:{int(time.time() - began) + 3}")
    assert (job.result(), sorted(job.output.split())) == (("Completed", 0), ["node1", "node2"])


def test_the_time_limit_sends_term(start, gate):
    running, cluster = gate(), start(**WITH_HOOKS)
    job = cluster.cbatch(f"trap 'echo saved; exit' TERM; {running} & wait")
    running.reached()
    job.limit_time(11)
    assert (job.result(), job.output.splitlines()[0]) == (("ExceedTimeLimit", 325), "saved")
    cluster.seen["TaskEpilog@node1"], cluster.seen["Epilog@node1"]


def test_a_cancelled_job_has_its_epilogs(start, gate, mode, nodes):
    running, cluster = gate(), start(mode=mode, nodes=nodes, **WITH_HOOKS)
    job = cluster.cbatch(f"crun --quiet -N{nodes} --mem 50M '{running}'", f"-N{nodes}")
    running.reached(nodes)
    job.cancel()
    assert (job.result()[0], job.step_result(2)[0], cluster.settle()) == ("Cancelled", "Cancelled", [])
    ended = [name for name in cluster.seen.names if "Epilog" in name]
    assert (ended.count("Epilog@node1"), len(ended)) == (1, 2 * nodes + 1)


@pytest.mark.parametrize("restart", [False, True], ids=["plainly", "over-craneds-restart"])
def test_a_suspended_job_goes_on_when_it_is_resumed(start, gate, mode, restart):
    running, cluster = gate(), start(mode=mode, **WITH_HOOKS)
    job = cluster.cbatch(f"{running}; {PROBE} resumed; true")
    running.reached()
    job.control("suspend")
    job.wait_for("Suspended")
    if restart:
        cluster.restart_craned(cluster["node1"])
    running.open()
    assert (job.info()["status"], "resumed" in cluster.seen.names) == ("Suspended", False)
    job.control("resume")
    assert (job.result(), cluster.drains()) == (("Completed", 0), {})


def test_a_running_job_outlives_a_restart_of_either_daemon(start, gate, mode):
    running, cluster = gate(), start(mode=mode, **WITH_HOOKS)
    job = cluster.cbatch(f"{running}; exit 3")
    running.reached()
    cluster.restart_craned(cluster["node1"])
    cluster.login.stop("cranectld")
    cluster.start_cranectld()
    cluster.wait_for_nodes()
    running.open()
    assert (job.result(), cluster.settle()) == (("Failed", 3), [])
    assert cluster.seen.names.count("Epilog@node1") == 1


def test_a_requeued_job_has_its_hooks_twice(start, gate, mode):
    running, cluster = gate(), start(mode=mode, prolog="", epilog="")
    job = cluster.cbatch(str(running))
    running.reached()
    job.control("requeue")
    running.reached(2)
    running.open()
    assert (job.result(), cluster.settle()) == (("Completed", 0), [])
    assert cluster.seen.names == ["Prolog@node1", "Epilog@node1"] * 2


def test_each_job_of_an_array_has_its_index_and_its_hooks(start):
    cluster = start(prolog="", epilog="")
    cluster.cbatch(f"{PROBE} task; true", "--array", "1-3")
    until(lambda: cluster.seen.names.count("Epilog@node1") == 3, "three Epilogs", 120)
    assert sorted(task.env["CRANE_ARRAY_TASK_ID"] for task in cluster.seen.all("task")) == ["1", "2", "3"]


def test_calloc_holds_one_job_for_several_steps(start, mode, nodes):
    cluster = start(mode=mode, nodes=nodes, prolog="", epilog="")
    calloc = cluster.calloc(f"-N{nodes}")
    calloc.type(f"crun --quiet -N{nodes} --mem 50M hostname >{HOME}/hosts; " * 2 + "exit\n")
    assert (calloc.finish().job.result()[0], cluster.settle()) == ("Completed", [])
    names = [node.name for node in cluster.nodes]
    assert sorted(cluster.login.run("cat", f"{HOME}/hosts").stdout.split()) == names
    assert sorted(cluster.seen.names) == [f"{hook}@{name}" for hook in ("Epilog", "Prolog") for name in names]


def test_cattach_shows_a_running_steps_output(start, gate):
    running, cluster = gate(), start()
    crun = cluster.crun(probed("task", "task", f"echo early; {running}; echo late"))
    running.reached()
    cattach = cluster.cattach(f"{crun.job.id}.1")
    assert cattach.read_line() == "early\n"
    running.open()
    assert (crun.finish().stdout, cattach.finish().stdout) == ("early\nlate\n", "late\n")


def test_a_burst_of_jobs_on_three_nodes_all_complete_with_their_hooks(start, mode):
    cluster = start(mode=mode, nodes=3, **WITH_HOOKS)
    cluster.cbatch("true", "--cpus-per-task", "0.2", "--mem", "100M", "--repeat", 30)
    assert cluster.settle() == []
    jobs = accounted(cluster.login, "--state", "all")
    assert [(job["status"], job["exit_code"]) for job in jobs] == [("Completed", 0)] * 30
    hooks = [name.partition("@")[0] for name in cluster.seen.names]
    assert {hook: hooks.count(hook) for hook in hooks} == dict.fromkeys(
        ["Prolog", "TaskProlog", "TaskEpilog", "Epilog"], 30
    )
