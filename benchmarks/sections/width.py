"""A crun step of --tasks tasks, and one of ten times as many, which are cancelled once all of them run.

Each has a TaskEpilog, and is played twice: with a TaskProlog that prints 1 MiB, for the peak memory, and with
one that exports 100 kB, for the state. Peak memory is VmHWM, summed over the step's supervising processes,
just before the cancel. State is what the state directory has grown by, then or at the end, whichever is
more. The slowest answer is to the cancel or to `CheckStatus`, which is sent every 50 ms until the report.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from integration.standins import MIB, resources, until

from ..craned import expect, paths, warm_node
from ..hooks import Hook, each_runs
from ..processes import COMMAND_SECONDS, duration, of_root, others, peak_memory, settle
from ..section import Row, Section, Target

SCALE = 10
STATE = Path("/var/lib/csupervisor")
EXPORTED = 100_000
PRINT, EXPORT = ("x" * 1023 + "\n") * 1024, f"export WIDE={'x' * EXPORTED}\n"


def _width(bench, program):
    figures = {}
    for size, tasks in _sizes(bench).items():
        printing, exporting = (_cancelled_step(bench, program, tasks, text) for text in (PRINT, EXPORT))
        figures[f"call_{size}"] = max(printing["call"], exporting["call"])
        figures[f"exit_{size}"] = max(printing["exit"], exporting["exit"])
        figures[f"memory_{size}"], figures[f"state_{size}"] = printing["memory"], exporting["state"]
    return figures


def _sizes(bench):
    return {"few": bench.tasks, "many": SCALE * bench.tasks}


def _cancelled_step(bench, program, tasks, prolog_output):
    (output := bench.directory / "wide-output").write_text(prolog_output)
    prolog = Hook(bench.directory / "wide-prolog", f"exec /bin/cat {output}")
    task, epilog = Hook(bench.directory / "wide-task", "exec sleep 3000"), bench.hooks.task_epilog
    # The node goes first, so that a failure ends the calls too.
    with ThreadPoolExecutor(1) as pool, warm_node(program) as node, each_runs(prolog, epilog, times=tasks):
        res = resources(memory=(256 + 4 * tasks) * MIB)
        job = node.job(res=res, **paths(task_prologs=prolog, task_epilogs=epilog)).start()
        settle()
        earlier, stored = others(), _state_size()
        step = job.launch(job.crun(f"exec {task.path}", tasks=tasks))
        checks = pool.submit(_slowest_check, step)
        until(lambda: task.runs == tasks or step.exited_at, "the tasks to start", COMMAND_SECONDS)
        expect(task.runs, tasks, "the count of started tasks")
        memory, state = peak_memory(of_root(others() - earlier)), _state_size()
        cancel = duration(step.terminate)
        expect(step.finish(COMMAND_SECONDS)[0], "Cancelled", "the step")
        settle()
        figures = {
            "call": max(cancel, checks.result()),
            "exit": step.exited_at - step.wait_for("Completing").at,
            "memory": memory,
            "state": max(state, _state_size()) - stored,
        }
        job.end()
    return figures


def _slowest_check(step) -> float:
    slowest = 0.0
    while len(step.reports) < 2 and not step.exited_at:
        try:
            slowest = max(slowest, duration(step.check))
        except (grpc.RpcError, ValueError):  # the latter is a closed channel's
            if len(step.reports) < 2:
                raise
        time.sleep(0.05)
    return slowest


def _state_size() -> int:
    return sum(path.stat().st_size for path in STATE.rglob("*") if path.is_file())


def _rows(bench):
    def each(figure, label, unit, target):
        return [
            Row(f"{figure}_{size}", f"{tasks:,} tasks: {label}", (target(tasks),), unit)
            for size, tasks in _sizes(bench).items()
        ]

    return [
        *each("call", "slowest answer to a call, through a cancel", "s", lambda _: Target("≤ 1 s", 1)),
        *each("exit", "last report to exit", "s", lambda _: Target("≤ 2 s", 2)),
        *each(
            "memory",
            "peak memory, when each TaskProlog prints 1 MiB",
            "bytes",
            lambda _: Target("≤ 64 MiB", 64 * MIB),
        ),
        *each(
            "state",
            "state written, when each exports 100 kB",
            "bytes",
            # A task's own entries need some room, whatever its prolog prints.
            lambda tasks: Target("≤ that + 4 KiB a task", tasks * (EXPORTED + 4096)),
        ),
    ]


WIDTH = Section("width", 1, _rows, _width)
