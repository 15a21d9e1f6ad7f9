"""Whole jobs under craned: an extern step with a RunInJob Prolog and Epilog, and a batch script of `true`.

job    One, from before its cgroup is made until the node is quiet again.
burst  --jobs of them, with 64 under way at any time, until the last has ended and run its Epilog. The
       stand-in craned shares the CPUs, so the wall time includes its work and the CPU time does not.
"""

import time
from concurrent.futures import ThreadPoolExecutor

from integration.standins import until

from ..craned import COMPLETED, expect, paths, warm_node
from ..processes import COMMAND_SECONDS, cpu_seconds, settle
from ..section import BASELINE, CPU, Row, Section, Target, floors

AT_A_TIME = 64
A_THIRD = Target("≤ ⅓ of the baseline", 1 / 3, BASELINE)


def _play(job) -> list:
    """Is more patient than the stand-in's defaults, since a slow subject must get through a burst too."""
    job.start(wait=False).extern.wait_for("Running", COMMAND_SECONDS)
    step = job.start_step(job.batch("true"), wait=False)
    step.wait_for("Starting", COMMAND_SECONDS)
    step.execute()
    return [step.finish(COMMAND_SECONDS), job.end()]


def _play_all(bench, program, count):
    """Returns the wall time, the CPU time, and the result of every step."""
    prolog, epilog = bench.hooks.prolog, bench.hooks.epilog
    with warm_node(program) as node, prolog.expected(count), ThreadPoolExecutor(AT_A_TIME) as pool:
        jobs = [node.job(**paths(prologs=prolog, epilogs=epilog)) for _ in range(count)]
        due, cpu, started = epilog.runs + count, cpu_seconds(), time.monotonic()
        results = [result for both in pool.map(_play, jobs) for result in both]
        until(lambda: epilog.runs >= due, "the last Epilog")  # one that craned kills runs twice
        seconds = time.monotonic() - started
        settle()
        return seconds, cpu_seconds() - cpu, results


def _job(bench, program):
    _, cpu, results = _play_all(bench, program, 1)
    expect(results, [COMPLETED] * 2, "the steps")
    return {"cpu": cpu}


def _burst(bench, program):
    seconds, cpu, results = _play_all(bench, program, bench.jobs)
    return {"burst": seconds, "cpu": cpu, "wrong": len(results) - results.count(COMPLETED)}


def _job_rows(_):
    label = "CPU time of a whole job, with a Prolog, an Epilog and one step"
    return [Row("cpu", label, (floors(13), A_THIRD), floor=CPU)]


def _burst_rows(bench):
    return [
        Row("burst", f"{bench.jobs} such jobs, {AT_A_TIME} at a time", (A_THIRD,)),
        Row("cpu", "CPU time of those jobs"),
        Row("wrong", "Their steps that did not end Completed", (Target("0", 0),), "count", summary=max),
    ]


JOB = Section("job", 15, _job_rows, _job, baseline=True)
BURST = Section("burst", 3, _burst_rows, _burst, baseline=True)
