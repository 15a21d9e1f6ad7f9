"""MPI.

mpi    tests/ranks.c, from just before the spawn until the last rank returns from MPI_Finalize: as a crun step in
       a running job, under `csupervisor run --mpi pmix`, which makes a job too, and under the library's own
       mpirun. A library that is not installed is left out. A step has at most --tasks ranks.
fence  One fence among 256 simulated nodes, each with 32 ranks of 256 bytes. The figures are the busiest node's.
"""

import asyncio
import re
import shutil
import subprocess
import time
from functools import cache
from math import log2
from pathlib import Path

from integration.standins import MIB, resources

from ..craned import COMPLETED, expect, warm_node
from ..hooks import Failure
from ..processes import COMMAND_SECONDS, ENVIRONMENT
from ..section import Row, Section, Target
from ..simulation import Simulation
from .local import PLACE, has_run

SOURCE = Path(__file__).parents[2] / "tests/ranks.c"
LIBRARIES = {"openmpi": "Open MPI", "mpich": "MPICH"}
MPIRUN_OPTIONS = {
    "openmpi": ["--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo"],
    "mpich": [],
}
RANKS = (4, 32)
NODES, NODE_BYTES = 256, 32 * 256


def _cases(bench):
    installed = [library for library in LIBRARIES if shutil.which(f"mpicc.{library}")]
    counts = sorted({min(ranks, bench.tasks) for ranks in RANKS})
    return [(library, ranks, f"{library}-{ranks}") for library in installed for ranks in counts]


@cache
def _compiled(directory: Path, library: str) -> Path:
    subprocess.run([f"mpicc.{library}", "-o", directory / library, SOURCE], check=True)
    return directory / library


def _finalized_at(output: bytes, ranks: int) -> float:
    stamps = re.findall(rb"finalized at ([0-9.]+)", output)
    expect((output.count(b" of %d," % ranks), len(stamps)), (ranks, ranks), "counting the ranks of one world")
    return max(map(float, stamps))


def _command(bench, launcher, ranks: int, task: Path) -> float:
    env = ENVIRONMENT | {"CSUPERVISOR_STATE_DIR": f"{bench.directory}/mpi-state"}
    argv, started = [*launcher, "-n", str(ranks), task, "clock"], time.monotonic()
    done = subprocess.run(
        argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=COMMAND_SECONDS
    )
    if done.returncode:
        raise Failure(f"{Path(launcher[0]).name} ended with {done.returncode}: {done.stderr[:600]!r}")
    return _finalized_at(done.stdout, ranks) - started


def _crun(program, ranks: int, task: Path) -> float:
    with warm_node(program) as node:
        job = node.job(res=resources(memory=4096 * MIB)).start()
        frame = job.crun(f"{task} clock", tasks=ranks, meta={"mpi": "pmix"})
        expect((step := job.launch(frame)).finish(), COMPLETED, "the step")
        job.end()
        return _finalized_at(b"".join(node.crun(frame).stdout.values()), ranks) - step.spawned_at


def _launches(bench, program):
    figures = {}
    for library, ranks, case in _cases(bench) if has_run(program) else ():
        task = _compiled(bench.directory, library)
        ours = {
            "crun": _crun(program, ranks, task),
            "run": _command(bench, [program, "run", *PLACE, "--mpi", "pmix"], ranks, task),
        }
        theirs = figures[case] = _command(bench, [f"mpirun.{library}", *MPIRUN_OPTIONS[library]], ranks, task)
        figures |= {f"{case}-{door}": seconds / theirs for door, seconds in ours.items()}
    return figures


def _launch_rows(bench):
    no_slower = (Target("≤ 1", 1),)
    return [
        row
        for library, ranks, case in _cases(bench)
        for row in (
            Row(case, f"{LIBRARIES[library]}, {ranks} ranks: `mpirun`, to `MPI_Finalize`"),
            Row(f"{case}-crun", "A crun step, against `mpirun`", no_slower, "count"),
            Row(f"{case}-run", "`run --mpi pmix`, against `mpirun`", no_slower, "count"),
        )
    ]


async def _simulate():
    async with Simulation(NODES) as simulation:
        results = await simulation.fence([bytes(NODE_BYTES)] * NODES)
    if {len(result) for result in results} != {NODES * NODE_BYTES}:
        raise Failure("a node did not get the data of all")
    return {name: max(counts.values()) for name, counts in vars(simulation.traffic).items()}


def _fence(_, program):
    return asyncio.run(_simulate()) if has_run(program) else {}


def _fence_rows(_):
    most = (Target(f"≤ log₂ {NODES}", log2(NODES)),)
    return [
        Row(
            "messages_sent", f"A fence of {NODES} nodes, 2 MiB in all: messages sent by a node", most, "count"
        ),
        Row("messages_received", "Messages received", most, "count"),
        Row("bytes_sent", "Bytes sent", unit="bytes"),
        Row("bytes_received", "Bytes received", unit="bytes"),
    ]


LAUNCH = Section("mpi", 5, _launch_rows, _launches)
FENCE = Section("fence", 1, _fence_rows, _fence)
