"""A sick node or a bad hook costs no job: requeues, retries, changes to live hooks, and `csupervisor node`."""

import json

import pytest

from ..standins import CSUPERVISOR, HOME, PROBE, processes, until
from .site import COMPANIONS, ETC, probed
from .test_access import tls  # noqa: F401

pytestmark = pytest.mark.ours

TASK = f"{PROBE} task@$HOSTNAME; true"
PAUSE = {"CSUPERVISOR_REQUEUE_SECONDS": "3"}
SICK = '#CHOOK --on-failure drain,requeue\n[ $HOSTNAME != {} ] || {{ echo "GPU 3 is lost" >&2; exit 1; }}'
OUTAGE = f"#CHOOK --on-failure requeue\n[ -e {HOME}/licence ] || {{ echo no licence >&2; exit 1; }}"


def tasks(cluster):
    return [name for name in cluster.seen.names if name.startswith("task@")]


@pytest.mark.parametrize(("width", "sick"), [(1, "node1"), (2, "node1"), (2, "node2")])
def test_a_job_leaves_a_sick_node_and_runs_once_on_the_others(start, mode, width, sick):
    cluster = start(nodes=width + 1, mode=mode, prolog=SICK.format(sick))
    spare = f"node{width + 1}"
    cluster.login.run("ccontrol", "update", f"nodeName={spare}", "state=drain", "reason=kept back")
    job = cluster.cbatch(TASK, f"-N{width}")
    until(lambda: sick in cluster.drains(), "the drain", every=0.2)
    job.wait_for("Pending")
    assert ("GPU 3 is lost" in cluster.drains()[sick], tasks(cluster)) == (True, [])
    cluster.resume(spare)
    assert (job.result(), len(tasks(cluster)), f"task@{sick}" in tasks(cluster)) == (
        ("Completed", 0),
        1,
        False,
    )


def test_an_outage_costs_no_job_and_drains_no_node(start, mode, nodes):
    prolog = OUTAGE.replace("[ -e", f"[ $HOSTNAME != node{nodes} ] || [ -e")
    cluster = start(nodes=nodes, mode=mode, prolog=prolog, env=PAUSE)
    job = cluster.cbatch(TASK, f"-N{nodes}")
    until(lambda: cluster.seen.names.count(f"Prolog@node{nodes}") == 2, "a second attempt", 60)
    cluster.script("licence", "")
    job.wait_for("Completed")  # cacct can show it as Failed between two attempts
    assert (job.result(), len(tasks(cluster)), cluster.drains()) == (("Completed", 0), 1, {})


@pytest.mark.parametrize("kind", ["--no-requeue", "crun"])
def test_a_job_that_cannot_be_requeued_fails_with_the_reason(start, mode, nodes, kind):
    cluster = start(nodes=nodes, mode=mode, prolog=SICK.format(f"node{nodes}"))
    crun = cluster.crun(f"-N{nodes}", TASK).finish() if kind == "crun" else None
    job = crun.job if crun else cluster.cbatch(TASK, f"-N{nodes}", "--no-requeue")
    assert (job.result()[0], tasks(cluster), list(cluster.drains())) == ("Failed", [], [f"node{nodes}"])
    assert "GPU 3 is lost" in (crun.stderr if crun else job.output)


@pytest.mark.parametrize("sick", ["node1", "node2"])
def test_a_job_that_is_cancelled_during_its_prolog_is_not_revived(start, gate, mode, sick):
    held = gate()
    prolog = f"#CHOOK --on-failure requeue\n[ $HOSTNAME != {sick} ] || {{ {held}; exit 1; }}"
    cluster = start(nodes=2, mode=mode, prolog=prolog, env=PAUSE)
    job = cluster.cbatch(TASK, "-N2")
    held.reached()
    job.cancel()
    held.open()
    cluster.disputed.add(job.id)  # no call tells the sick node of the cancel
    assert (job.result()[0], tasks(cluster), cluster.seen.names.count(f"Prolog@{sick}")) == (
        "Cancelled",
        [],
        1,
    )


def test_only_the_task_of_an_array_runs_again_and_the_array_counts_as_failed(start):
    prolog = f'#CHOOK --on-failure requeue\n[ "$CRANE_ARRAY_TASK_ID" != 1 ] || ! mkdir {HOME}/once'
    cluster = start(prolog=prolog, env=PAUSE)
    job = cluster.cbatch(f"{PROBE} task@$CRANE_ARRAY_TASK_ID; true", "--array", "0-1")
    assert (job.result(), sorted(tasks(cluster))) == (("Failed", 328), ["task@0", "task@1"])
    cluster.disputed.add(job.id)  # the array itself ran on no node


def test_retries_save_a_job_and_its_node(start, mode, nodes):
    flaky = f"#CHOOK --retries 2\n! mkdir {HOME}/$CRANE_SCRIPT_CONTEXT.$HOSTNAME"
    cluster = start(nodes=nodes, mode=mode, prolog=flaky, epilog=flaky)
    job = cluster.cbatch(f"crun --quiet -N{nodes} --mem 50M true", f"-N{nodes}")
    assert (job.result(), cluster.settle(), cluster.drains()) == (("Completed", 0), [], {})
    for node in cluster.nodes:
        assert [run["verdict"] for run in node.shown(job)["hooks"]] == ["exited 1", "ok"] * 2


def test_an_epilog_undoes_only_what_was_started_on_its_node(start, mode, nodes):
    scripts = {"prolog.d/60": "#CHOOK --on-failure fail\nexit 1"}
    scripts |= {f"epilog.d/un{name}": f"#CHOOK --undoes {name}" for name in ("50", "60")}
    cluster = start(nodes=nodes, mode=mode, prolog="", scripts=scripts)
    job = cluster.crun(f"-N{nodes}", TASK).finish().job
    assert (job.result()[0], cluster.settle()) == ("Failed", [])
    started = sorted(
        name.replace("prolog.d/", "epilog.d/un") for name in cluster.seen.names if "prolog.d" in name
    )
    assert started and sorted(name for name in cluster.seen.names if "epilog.d" in name) == started


def test_recovery_undoes_only_what_was_started(start, gate, mode):
    held = gate()
    scripts = {f"epilog.d/un{name}": f"#CHOOK --undoes {name}" for name in ("50", "60")}
    cluster = start(mode=mode, prolog="", scripts=scripts | {"prolog.d/60": str(held)})
    job = cluster.cbatch(TASK, "--no-requeue")
    held.reached()
    cluster.disputed.add(job.id)
    processes.end(cluster["node1"].worker(f"{job.id}.0"))
    assert (job.result()[0], cluster.settle()) == ("Failed", [])
    assert cluster.seen.names == ["prolog.d/60@node1", "epilog.d/un60@node1"]
    assert cluster.seen["epilog.d/un60@node1"].env["CRANE_NODE_REBOOTED"] == "0"


def test_a_pair_of_hooks_is_added_under_a_running_job(start, gate):
    running, cluster = gate(), start(mode=COMPANIONS, prolog="", epilog="")
    old = cluster.cbatch(str(running))
    running.reached()
    probed("epilog.d/60", "undo", f"#CHOOK --undoes 60\nrmdir {HOME}/$CRANE_JOB_ID")
    probed("prolog.d/60", "make", f"mkdir {HOME}/$CRANE_JOB_ID")
    running.open()
    assert (old.result(), cluster.cbatch("true").result()) == (("Completed", 0),) * 2
    assert (cluster.settle(), cluster.drains(), cluster.seen.names.count("undo@node1")) == ([], {}, 1)


def test_scripts_are_switched_off_removed_and_rewritten_on_a_live_cluster(start, gate, mode):
    held = gate()
    scripts = {"prolog.d/90": str(held), "prolog.d/80": "exit 1", "prolog.d/70": "exit 1", "prolog.d/60": ""}
    cluster = start(mode=mode, prolog="", scripts=scripts)
    job = cluster.cbatch(TASK)
    held.reached()
    (ETC / "prolog.d/80").chmod(0o644)
    (ETC / "prolog.d/70").unlink()
    with (ETC / "prolog.d/60").open("a"):
        held.open()
        until(lambda: "70 is passed over" in cluster["node1"].logged(), "the script before the open one")
    assert (job.result(), cluster.drains()) == (("Completed", 0), {})
    assert cluster.seen.names == ["prolog.d/90@node1", "prolog.d/60@node1", "Prolog@node1", "task@node1"]


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "TLS"])
def test_node_shows_and_changes_the_clusters_state(request, start, secure):
    cluster = start(tls=secure and request.getfixturevalue("tls"))

    def node(*words):
        return cluster["node1"].run(CSUPERVISOR, "node", *words, check=False)

    def told():
        shown = json.loads(node("--json").stdout)
        return shown["state"], shown["cluster"]["state"], shown["reason"]

    assert (node("drain", "--reason", "fans").returncode, told()) == (2, ("IDLE", "IDLE", ""))
    assert (node("drain", "--cluster", "--reason", "NHC: 风扇").returncode, cluster.drains()) == (
        0,
        {"node1": "NHC: 风扇"},
    )
    job = cluster.cbatch("true")
    assert (node("resume").returncode, told()) == (0, ("DRAIN", "DRAIN", "NHC: 风扇"))
    assert (job.info()["status"], node("resume", "--cluster").returncode) == ("Pending", 0)
    assert (job.result(), cluster.settle()) == (("Completed", 0), [])
    cluster.login.run("ccontrol", "update", "nodeName=node1", "state=drain", "reason=by hand")
    assert told() == ("DRAIN", "DRAIN", "by hand")
    cluster.resume("node1")
    cluster.login.stop("cranectld")
    assert (node("drain", "--cluster", "--reason", "fans").returncode, told()[1]) == (1, None)
    cluster.start_cranectld()
    cluster.wait_for_nodes()
