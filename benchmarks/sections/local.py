"""`csupervisor run` beside `srun`, from spawn to exit. Each makes a job, from a soft limit of 1,024 open files.

run    Of `true`, with no hooks.
wide   The same with --tasks tasks, each with a TaskEpilog that sleeps for 0.1 s.
scale  `wide`, and then with ten times the tasks.
"""

import json
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from integration.standins import PATIENCE, V2

from ..processes import cpu_seconds, timed
from ..section import CPU, SLURM, WALL, Row, Section, Target, floors
from .width import SCALE

# On v2 our own cgroup holds processes, so its children would get no controllers.
PLACE = ["--cgroup-root", "/"] if V2 else []


@cache
def has_run(program: str) -> bool:
    """CraneSched's own supervisor has no such command."""
    answer = subprocess.run(
        [program, "run", "--help"], stdin=subprocess.DEVNULL, capture_output=True, timeout=PATIENCE
    )
    return b"--ntasks" in answer.stdout


@cache
def _state(directory: Path, program: str) -> str:
    return f"{tempfile.mkdtemp(dir=directory)}/state"


def _timed_run(bench, program, *options) -> float:
    environment = {"CSUPERVISOR_STATE_DIR": _state(bench.directory, program)}
    return timed([program, "run", *PLACE, *options, "--", "true"], environment)


def _with_epilogs(bench, program, tasks: int) -> float:
    epilog, config = bench.hooks.slow_task_epilog, bench.directory / "config.yaml"
    config.write_text(json.dumps({"JobLifecycleHook": {"TaskEpilog": epilog.path}}))
    with epilog.expected(tasks):
        return _timed_run(bench, program, "-C", config, "-n", str(tasks))


def _run(bench, program):
    if not has_run(program):
        return {}
    cpu = cpu_seconds()
    return {"run": _timed_run(bench, program), "cpu": cpu_seconds() - cpu}


def _wide(bench, program):
    return {"wide": _with_epilogs(bench, program, bench.tasks)} if has_run(program) else {}


def _scale(bench, program):
    if not has_run(program):
        return {}
    few, many = (_with_epilogs(bench, program, tasks) for tasks in (bench.tasks, SCALE * bench.tasks))
    return {"many": many, "scale": many / few}


def _slurm_run(bench, slurm):
    with slurm.configured():
        return {"run": timed(["srun", "true"], slurm.env)}


def _slurm_wide(bench, slurm):
    with slurm.configured(bench.tasks, TaskEpilog=bench.hooks.slow_task_epilog):
        return {"wide": timed(["srun", "--overcommit", "-n", str(bench.tasks), "true"], slurm.env)}


def _run_rows(_):
    return [
        Row("run", "`run -- true`", (floors(9),), floor=WALL),
        Row("cpu", "CPU time of that run", floor=CPU),
    ]


def _wide_rows(bench):
    label = f"`run -n {bench.tasks}`, each with a TaskEpilog of 0.1 s"
    return [Row("wide", label, (Target("≤ ⅕ of Slurm", 1 / 5, SLURM),))]


def _scale_rows(bench):
    many = SCALE * bench.tasks
    return [
        Row("many", f"`run -n {many}`, each with a TaskEpilog of 0.1 s"),
        Row("scale", f"{many:,} tasks against {bench.tasks:,}", (Target("≤ 12 ×", 12),), "ratio"),
    ]


RUN = Section("run", 15, _run_rows, _run, _slurm_run, baseline=True)
WIDE = Section("wide", 2, _wide_rows, _wide, _slurm_wide)
SCALING = Section("scale", 1, _scale_rows, _scale)
