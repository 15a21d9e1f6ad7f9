"""CraneSched's Prolog/Epilog guide, line by line, through the companions and under RunInJob."""

import pytest

from ..standins import ALICE, PROBE, until
from .site import COMPANIONS, ETC, RUN_IN_JOB, probed

CONFIGURED = ("CranectldProlog", "CrunProlog", "TaskProlog", "TaskEpilog", "CrunEpilog", "CranectldEpilog")
GUIDES_TASK_PROLOG = "echo export VARIABLE_1=HelloWorld; echo unset MANPATH; echo print from the TaskProlog"
GUIDES_PROLOG = """
echo "$(date +%Y) $CRANE_JOB_ID $CRANE_JOB_ACCOUNT $CRANE_JOB_NODELIST" >>/var/crane/prolog.log
[ "$(free -m | awk '/^Mem:/ {print $7}')" -ge 200 ]
"""


def on_each(cluster, name):
    return [f"{name}@{node.name}" for node in cluster.nodes]


def hooks_seen(cluster, *hosts):
    """In order, without the names of their hosts."""
    return [name for name, _, host in (seen.partition("@") for seen in cluster.seen.names) if host in hosts]


def test_all_ten_hooks_run_in_order_each_as_its_user_and_on_its_machine(start, mode, nodes):
    cluster = start(nodes=nodes, mode=mode, prolog="", epilog="", hooks=dict.fromkeys(CONFIGURED, ""))
    options = [f"--{name}={probed(name, name, '')}" for name in ("task-prolog", "task-epilog")]
    crun = cluster.crun(f"-N{nodes}", *options, probed("task", "task", "")).finish()
    assert (crun.returncode, crun.job.result()) == (0, ("Completed", 0))
    cluster.seen["CranectldEpilog@login1"]
    for node in cluster.nodes:
        cluster.seen[f"Epilog@{node.name}"]
        order = ["Prolog", "TaskProlog", "task-prolog", "task", "task-epilog", "TaskEpilog", "Epilog"]
        assert hooks_seen(cluster, node.name) == order
        for name in order:
            uid = 0 if name in ("Prolog", "Epilog") else ALICE
            assert cluster.seen[f"{name}@{node.name}"].numbers("Uid") == {uid}
    uids = {"CranectldProlog": 0, "CrunProlog": ALICE, "CrunEpilog": ALICE, "CranectldEpilog": 0}
    assert sorted(hooks_seen(cluster, "login1")) == sorted(uids)
    assert {name: cluster.seen[f"{name}@login1"].numbers("Uid").pop() for name in uids} == uids


def test_a_batch_job_has_the_hooks_with_no_search_path_and_the_guides_examples_work(start, mode, nodes):
    hooks = {"TaskProlog": GUIDES_TASK_PROLOG, "TaskEpilog": "echo print not from a TaskEpilog"}
    cluster = start(nodes=nodes, mode=mode, prolog=GUIDES_PROLOG, epilog="", hooks=hooks)
    job = cluster.cbatch(
        f'{PROBE} task\necho "$VARIABLE_1 ${{MANPATH-unset}}"', f"-N{nodes}", env={"MANPATH": "/x"}
    )
    assert (job.result(), job.output) == (("Completed", 0), "from the TaskProlog\nHelloWorld unset\n")
    main = next(name.partition("@")[2] for name in cluster.seen.names if name.startswith("TaskProlog"))
    year, *logged = (ETC / "../../var/crane/prolog.log").read_text().splitlines()[0].split()
    assert (year.isdigit(), logged[:2], main in logged[2] or "[" in logged[2]) == (
        True,
        [str(job.id), "lab"],
        True,
    )
    assert not any("PATH" in cluster.seen[f"{hook}@{main}"].env for hook in ("Prolog", "Epilog"))
    task, prolog = cluster.seen["task"].env, cluster.seen[f"TaskProlog@{main}"].env
    assert {name: task.get(name) for name in task.keys() - prolog.keys() - {"PATH"}} == {
        "VARIABLE_1": "HelloWorld"
    }


def test_a_node_with_no_step_has_its_epilog_and_its_prolog_only_under_runinjob(start, mode):
    cluster = start(nodes=2, mode=mode, prolog="", epilog="")
    job = cluster.cbatch("hostname", "-N2")
    assert job.result() == ("Completed", 0)
    for name in on_each(cluster, "Epilog"):
        cluster.seen[name]
    prologs = sorted(name for name in cluster.seen.names if name.startswith("Prolog"))
    assert prologs == (on_each(cluster, "Prolog") if mode == RUN_IN_JOB else [f"Prolog@{job.output.strip()}"])


def test_scripts_run_in_reverse_order(start, mode):
    names = ["z", "a", "Z", "A", "9", "0"]
    paths = [f"{directory}/{name}" for directory in ("prolog.d", "epilog.d") for name in names]
    cluster = start(mode=mode, scripts=dict.fromkeys(sorted(paths), ""))
    assert cluster.cbatch("true").result() == ("Completed", 0)
    cluster.seen["epilog.d/0@node1"]
    assert hooks_seen(cluster, "node1") == paths


def test_runinjob_runs_both_in_the_jobs_cgroup_and_the_companions_outside(start, mode):
    cluster = start(mode=mode, prolog="", epilog="")
    job = cluster.cbatch("true")
    assert job.result() == ("Completed", 0)
    assert (f"/job_{job.id}/" in cluster.seen["Prolog@node1"].cgroup()) == (mode == RUN_IN_JOB)


@pytest.mark.parametrize("kind", ["cbatch", "crun"])
def test_a_failed_prolog_fails_the_job_and_drains_only_its_node(start, mode, nodes, kind):
    sick, task = f"node{nodes}", f"{PROBE} task; exit"
    prolog = f'[ $HOSTNAME != {sick} ] || {{ echo "GPU 3 is lost" >&2; exit 1; }}'
    cluster = start(nodes=nodes, mode=mode, prolog=prolog, epilog="")
    if kind == "crun":
        job = (crun := cluster.crun(f"-N{nodes}", "sleep 1000").finish()).job
        assert not cluster.site.is_ours or (crun.returncode, "GPU 3 is lost" in crun.stderr) == (125, True)
    else:
        job = cluster.cbatch(f"crun -N{nodes} --mem 50M sleep 1000; sleep 1000; {task}", f"-N{nodes}")
    assert job.result() == ("Failed", 329)
    reason = f"Prolog /etc/crane/prolog.d/50 failed for job {job.id}: exited 1: GPU 3 is lost"
    assert cluster.drains() == {sick: reason}
    for name in on_each(cluster, "Epilog"):
        cluster.seen[name]


def test_a_failed_epilog_drains_its_node_and_the_job_keeps_its_result(start, mode, nodes):
    sick = f"node{nodes}"
    cluster = start(
        nodes=nodes, mode=mode, epilog=f'[ $HOSTNAME != {sick} ] || {{ echo "no reset" >&2; exit 2; }}'
    )
    job = cluster.cbatch("true", f"-N{nodes}")
    assert job.result() == ("Completed", 0)
    reason = f"Epilog /etc/crane/epilog.d/50 failed for job {job.id}: exited 2: no reset"
    assert until(cluster.drains, "the drain") == {sick: reason}


def test_a_failed_task_prolog_fails_that_task_alone(start, mode, nodes):
    cluster = start(nodes=nodes, mode=mode, hooks={"TaskProlog": '[ "$CRANE_PROCID" != 1 ]'})
    crun = cluster.crun(f"-N{nodes}", "-n2", "echo task $CRANE_PROCID").finish()
    assert (crun.stdout, crun.job.result(), cluster.drains()) == ("task 0\n", ("Failed", 329), {})


def test_cruns_own_failed_task_prolog_fails_the_task_and_its_task_epilog_is_only_logged(start):
    cluster = start()
    failing = probed("failing", "failing", "exit 1")
    crun = cluster.crun(f"--task-prolog={failing}", "echo ran").finish()
    assert (crun.stdout, crun.job.result()) == ("", ("Failed", 329))
    crun = cluster.crun(f"--task-epilog={failing}", "echo ran").finish()
    assert (crun.stdout, crun.job.result(), cluster.drains()) == ("ran\n", ("Completed", 0), {})


def test_the_other_epilogs_failures_are_only_logged(start, mode, nodes):
    hooks = dict.fromkeys(("TaskEpilog", "CrunEpilog", "CranectldEpilog"), "exit 1")
    cluster = start(nodes=nodes, mode=mode, hooks=hooks)
    crun = cluster.crun(f"-N{nodes}", "echo ran").finish()
    assert (crun.stdout, crun.job.result(), cluster.drains()) == ("ran\n" * nodes, ("Completed", 0), {})
    for name in ("TaskEpilog@node1", "CrunEpilog@login1", "CranectldEpilog@login1"):
        cluster.seen[name]


def test_a_failed_cranectld_prolog_fails_the_job_and_drains_nothing(start, mode):
    cluster = start(mode=mode, epilog="", hooks={"CranectldProlog": "exit 1"})
    job = cluster.cbatch("echo ran")
    assert (job.result()[0], job.output, cluster.drains()) in [
        (state, "", {}) for state in ("Failed", "Cancelled")
    ]


def test_a_failed_crun_prolog_keeps_the_step_from_running(start):
    cluster = start(hooks={"CrunProlog": "exit 1"})
    crun = cluster.crun("echo ran").finish()
    assert (crun.returncode != 0, "ran" in crun.stdout, cluster.drains()) == (True, False, {})


@pytest.mark.parametrize("hook", ["Prolog", "Epilog"])
@pytest.mark.parametrize("overridden", [False, True], ids=["its-own-key", "PrologEpilogTimeout"])
def test_a_script_that_outlasts_its_timeout_drains_the_node(start, mode, hook, overridden):
    settings = {f"{hook}Timeout": 900, "PrologEpilogTimeout": 6} if overridden else {f"{hook}Timeout": 6}
    cluster = start(mode=mode, settings=settings, **{hook.lower(): "sleep 1000"})
    job = cluster.cbatch("true")
    assert job.result() == (("Failed", 329) if hook == "Prolog" else ("Completed", 0))
    reason = f"{hook} /etc/crane/{hook.lower()}.d/50 failed for job {job.id}: timed out after 6 s"
    assert until(cluster.drains, "the drain") == {"node1": reason}


@pytest.mark.ours
@pytest.mark.parametrize("serial", [True, False], ids=["Serial", "concurrent"])
def test_serial_runs_a_nodes_prologs_one_at_a_time(start, gate, serial):
    held = gate()
    cluster = start(mode=COMPANIONS, prolog=str(held), settings={"PrologFlags": "Serial"} if serial else {})
    jobs = [cluster.cbatch("true") for _ in range(2)]
    held.reached(1 if serial else 2)
    if serial:
        until(lambda: len(cluster["node1"].pids("csupervisor: [")) >= 4, "both jobs to reach the node")
        for job in jobs:
            job.wait_for("Configuring", "Running")
        assert len(held.arrivals) == 1
    held.open()
    assert [job.result() for job in jobs] == [("Completed", 0)] * 2
