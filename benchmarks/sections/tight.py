"""A job of 64 MiB and 0.1 CPU, whose step has both task hooks.

Each supervisor is sent `CheckStatus` as soon as it has been moved into the job, which is the earliest that
craned could call it. A call is timed from sending to its answer. The whole job runs from the extern step's
spawn to its exit, and counts only if both steps ended Completed within craned's limit of 2 s for exiting.
"""

from integration.standins import MIB, resources

from ..craned import COMPLETED, expect, paths, warm_node
from ..hooks import each_runs
from ..processes import duration
from ..section import Row, Section, Target


def _tight(bench, program):
    hooks = {"task_prologs": bench.hooks.task_prolog, "task_epilogs": bench.hooks.task_epilog}
    with warm_node(program) as node, each_runs(*hooks.values()):
        job = node.job(res=resources(0.1, 64 * MIB), **paths(**hooks))
        extern = job.start(wait=False).extern
        calls = [duration(extern.check)]
        extern.wait_for("Running")
        step = job.start_step(job.batch("true"), wait=False)
        calls.append(duration(step.check))
        step.wait_for("Starting")
        calls.append(duration(step.execute))
        expect(step.finish(), COMPLETED, "the step")
        calls.append(duration(extern.shut_down))
        expect(extern.finish(), COMPLETED, "the extern step")
        job.end()
    return {"job": extern.exited_at - extern.spawned_at, "call": max(calls)}


def _rows(_):
    return [
        Row("job", "A whole job of 64 MiB and 0.1 CPU, with both task hooks"),
        Row("call", "Its slowest answer to a call (worst)", (Target("≤ 5 s", 5),), summary=max),
    ]


TIGHT = Section("tight", 3, _rows, _tight, baseline=True)
