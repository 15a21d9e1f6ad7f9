"""--jobs jobs of `true` in a real cluster of one node, 64 at a time, with the four hooks of `companions`.

Each sample has a new cluster, which has run one such job. The span starts before `cbatch --repeat`, and ends when
`cqueue` is empty. That is not asked until the last Epilog has run, so polling costs nothing. The daemons share the
CPUs, and the CPU time includes them. Every log is at the level `info`.
"""

import json
import time
from contextlib import contextmanager
from functools import cache

from integration.cluster.cluster import Cluster, wipe
from integration.cluster.jobs import UNDER_WAY, accounted, poll
from integration.cluster.seed import make_seed
from integration.cluster.site import Site
from integration.standins import until

from ..hooks import Failure, each_runs
from ..processes import cpu_seconds
from ..section import PEER, Row, Section, Target
from .jobs import AT_A_TIME

BURST_SECONDS = 600
NODE = {"cpu": AT_A_TIME, "memory": "64G"}  # a core for each job, so that no quota throttles a supervisor


@cache
def _seed(prefix):

    return make_seed(prefix)


@contextmanager
def _cluster(bench, program):
    mongo, controller_files = _seed(bench.crane)
    mongo.restore()
    wipe()
    config = {
        "CraneCtldDebugLevel": "info",
        "CranedDebugLevel": "info",
        "Supervisor": {"Path": program, "LogDir": "supervisor", "DebugLevel": "info"},
        "JobLifecycleHook": bench.hooks.node_keys(program),
    }
    cluster = Cluster(bench.crane, Site(program, node=NODE, config=config), controller_files)
    try:
        cluster.start()
        bench.hooks.install()
        yield cluster
    except AssertionError as error:  # how the harness says that a command or a daemon failed
        raise Failure(str(error)) from error
    finally:
        cluster.destroy()


def _play(bench, cluster, count):
    def queue_is_empty():
        return not json.loads(cluster.login.run("cqueue", "--json").stdout)["job_info_list"]

    due = bench.hooks.epilog.runs + count
    with each_runs(*bench.hooks.of_a_job, times=count):
        cluster.cbatch("true", "--repeat", count)
        until(lambda: bench.hooks.epilog.runs >= due, "the last Epilog", BURST_SECONDS, every=0.05)
        until(queue_is_empty, "the queue to empty", every=0.1)


def _burst(bench, program):
    with _cluster(bench, program) as cluster:
        _play(bench, cluster, 1)
        cpu, started = cpu_seconds(), time.monotonic()
        _play(bench, cluster, bench.jobs)
        figures = {"burst": time.monotonic() - started, "cpu": cpu_seconds() - cpu}
        return figures | {"wrong": sum(status != "Completed" for status in _results(cluster, bench.jobs + 1))}


def _results(cluster, count):
    """A job leaves the queue before it is in the database."""

    def statuses():
        found = [job["status"] for job in accounted(cluster.login, "--max-lines", count)]
        return len(found) == count and set(found).isdisjoint(UNDER_WAY) and found

    return poll(statuses, "cacct to have every job's result")


def _rows(bench):
    label = f"{bench.jobs} jobs with all four hooks in a real cluster, {AT_A_TIME} at a time"
    return [
        Row("burst", label, (Target("≤ the peer", 1, PEER),)),
        Row("cpu", "CPU time of those jobs, with the daemons'"),
        Row("wrong", "Those that did not end Completed", (Target("0", 0),), "count", summary=max),
    ]


BURST = Section("cluster", 3, _rows, _burst, baseline=True, needs_crane=True)
