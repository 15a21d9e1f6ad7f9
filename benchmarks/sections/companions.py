"""A whole job as the README sets a node up: a Prolog and an Epilog through the companions, and both task hooks.

companions  From before the job's cgroup is made. The wall time ends when that has been removed, and the CPU time
            when the node is quiet again. For a supervisor without companions, craned runs the two scripts.
disk        The same with the state directory under `build/`, so that the wall time includes syncing.

Neither is the node's first such job, which makes the state directory.
"""

import json
import shutil
import time

from integration.standins.chains import Chain
from integration.standins.node import CONFIG

from ..craned import COMPLETED, expect, paths, warm_node
from ..hooks import each_runs
from ..processes import cpu_seconds, settle
from ..section import CPU, WALL, Row, Section, floors


def _play(bench, node, keys):
    job = node.job(**paths(task_prologs=bench.hooks.task_prolog, task_epilogs=bench.hooks.task_epilog))
    with each_runs(*bench.hooks.of_a_job):
        cpu, started = cpu_seconds(), time.monotonic()
        job.start()
        expect(Chain(job, keys["Prolog"]).process.wait(), 0, "the Prolog")
        expect(job.run(job.batch("true")), COMPLETED, "the step")
        expect(Chain.epilog(job, keys["Epilog"]).process.wait(), 0, "the Epilog")
        expect(job.extern.finish(), COMPLETED, "the extern step")
        job.end()
        seconds = time.monotonic() - started
        settle()
    return {"wall": seconds, "cpu": cpu_seconds() - cpu}


def _job(bench, program, **environment):
    with warm_node(program, **environment) as node:
        keys = bench.hooks.node_keys(program)
        bench.hooks.install()
        with CONFIG.open("a") as config:
            config.write(f"JobLifecycleHook: {json.dumps(keys)}\n")
        _play(bench, node, keys)
        return _play(bench, node, keys)


def _on_disk(bench, program):
    state = bench.disk / "state"
    try:
        return _job(bench, program, CSUPERVISOR_STATE_DIR=str(state))
    finally:
        shutil.rmtree(state, ignore_errors=True)


def _rows(label, *targets):
    rows = [Row("wall", label, floor=WALL), Row("cpu", "CPU time of that job", targets, floor=CPU)]
    return lambda _: rows


IN_MEMORY = Section(
    "companions",
    15,
    _rows("A whole job with the companions and both task hooks", floors(12)),
    _job,
    baseline=True,
)
ON_DISK = Section("disk", 15, _rows("The same with its state on a disk"), _on_disk, baseline=True)
