"""`csupervisor stat`: the jobs that are running now, from their supervisors, their cgroups and /proc."""

import asyncio
import json
import os
import re
import socket
from argparse import Namespace
from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import psutil

import cgroup

from ..engine.watch import NAME, Sight
from ..procs.linux import command_of, peer
from ..procs.stderr import to_stderr
from ..rules.text import duration, message, printable, size
from ..store import schema
from .output import Cell, emit, emit_json, paint, table

ANSWER_SECONDS = 5
MOST_QUESTIONS = 64  # at once
SHOWN_PROCESSES = 10  # of each job, unless one job is asked for


async def stat(arguments: Namespace, env: Mapping[str, str]) -> int:
    chosen = arguments.state_dir or env.get("CSUPERVISOR_STATE_DIR")
    sights, silent = await _ask_supervisors(arguments.job)
    jobs = [
        _job(job_id, parts)
        for (job_id, state_dir), parts in sorted(sights.items())
        if not chosen or os.path.realpath(state_dir) == os.path.realpath(chosen)
    ]
    for job_id in sorted(silent):
        to_stderr(message(f"a supervisor of job {job_id} has not answered"))
    if arguments.json:
        emit_json(jobs)
    elif jobs:
        _print(jobs, None if arguments.job else SHOWN_PROCESSES)
    elif not (arguments.job or silent):
        emit(f"No job{' of yours' if os.geteuid() else ''} is running on this node.")
    if is_absent := arguments.job and not (jobs or silent):
        or_else = ", or is not yours" if os.geteuid() else ""
        to_stderr(message(f"job {arguments.job} is not running on this node{or_else}"))
    return int(bool(silent or is_absent))


async def _ask_supervisors(only_job: int | None) -> tuple[dict[tuple[int, str], list[Sight]], set[int]]:
    """Returns the parts of each job, by its id and state directory, and the jobs of those that did not answer."""
    sights, silent = defaultdict[tuple[int, str], list[Sight]](list), set[int]()
    turns = asyncio.Semaphore(MOST_QUESTIONS)

    async def ask(name: bytes, job_id: int) -> None:
        async with turns:
            try:
                if sight := await asyncio.wait_for(_ask(name), ANSWER_SECONDS):
                    sights[job_id, sight.state_dir].append(sight)
            except (TimeoutError, BlockingIOError, ValueError):  # the second is a full queue of questions
                silent.add(job_id)

    names = set(NAME.findall(Path("/proc/net/unix").read_bytes()))
    ours = ((name, int(job_id)) for name, job_id, uid in names if os.geteuid() in (0, int(uid)))
    await asyncio.gather(*(ask(name, job_id) for name, job_id in ours if only_job in (None, job_id)))
    return sights, silent


async def _ask(name: bytes) -> Sight | None:
    """Anyone can make such a name, so only root's and our own are believed. None also means that it has just ended."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    with connection, suppress(ConnectionError):
        connection.connect(b"\0" + name)
        if peer(connection)[1] in (0, os.geteuid()):
            reader, writer = await asyncio.open_unix_connection(sock=connection.dup())
            with closing(writer):
                answer = await reader.read()
            return schema.load(Sight, json.loads(answer)) if answer else None
    return None


def _job(job_id: int, parts: list[Sight]) -> dict[str, Any]:
    owner = next((part for part in parts if part.state), parts[0])
    group = cgroup.reopen(owner.cgroup) if owner.cgroup else None
    pids = (group.pids() if group else set(owner.pids)) - {part.front for part in parts}
    processes = list(filter(None, map(_process, sorted(pids))))
    cpu_seconds, memory = (group.usage().cpu_seconds, group.memory_in_use()) if group else (None, None)
    if cpu_seconds is None:
        cpu_seconds = sum(map(_cpu_with_ended_children, pids)) + sum(part.ended_cpu_seconds for part in parts)
    steps = sorted(step for part in parts for step in part.steps)
    waits = sorted((wait for part in parts for wait in part.waits), key=lambda wait: -wait.seconds)
    return {
        "job_id": job_id,
        "name": owner.name,
        "user": owner.user,
        "state": "suspended" if group and group.is_frozen() else owner.state or "ending",
        "seconds": round(owner.seconds, 3),
        "cpu_seconds": round(cpu_seconds, 3),
        "memory": sum(one["memory"] for one in processes) if memory is None else memory,
        "memory_limit": group.memory_limit() if group else None,
        "gpus": _numbers(owner.gpus),
        "steps": [step._asdict() | {"gpus": _numbers(step.gpus)} for step in steps],
        "processes": processes,
        "waiting_for": [wait._asdict() | {"seconds": round(wait.seconds, 3)} for wait in waits],
    }


def _cpu_with_ended_children(pid: int) -> float:
    with suppress(psutil.Error):
        return float(sum(psutil.Process(pid).cpu_times()[:4]))
    return 0.0


def _numbers(gpus: str) -> list[int]:
    return [int(number) for number in gpus.split(",") if number]


def _process(pid: int) -> dict[str, Any] | None:
    """Its command line is not read: that would hang with a process that is stuck."""
    try:
        process, directory = psutil.Process(pid), Path(f"/proc/{pid}")
        step = re.search(rb"/step_([0-9]+)/", (directory / "cgroup").read_bytes())
        sizes = re.findall(rb"Rss(?:Anon|Shmem):\s*([0-9]+)", (directory / "status").read_bytes())
        return {
            "pid": pid,
            "step_id": int(step[1]) if step else None,
            "command": printable(command_of(pid)),
            "state": process.status(),
            "cpu_seconds": round(sum(process.cpu_times()[:2]), 3),
            "memory": sum(map(int, sizes)) << 10,
        }
    except (OSError, psutil.Error):  # it has exited, or /proc hides it from us
        return None


def _print(jobs: list[dict[str, Any]], most_processes: int | None) -> None:
    for job in jobs:
        limit = f" of {size(job['memory_limit'])}" if job["memory_limit"] else ""
        facts = [f"{job['state']}, {duration(job['seconds'])} so far", f"CPU {job['cpu_seconds']:.1f} s"]
        facts += [f"memory {size(job['memory'])}{limit} (without page cache)", *_gpus(job)]
        title = paint(f"Job {job['job_id']}", "bold")
        emit(f"{title}  {printable(job['name'])}, user {printable(job['user'])}", f"  {', '.join(facts)}")
        for step in job["steps"]:
            tasks = f"{step['tasks']} task{'' if step['tasks'] == 1 else 's'}"
            emit(
                f"  step {step['step_id']}: {', '.join([printable(step['name']), step['state'], tasks, *_gpus(step)])}"
            )
        for wait in job["waiting_for"]:
            who = "" if wait["step_id"] is None else f"step {wait['step_id']} is "
            emit(paint(f"  {who}waiting for {wait['what']} ({duration(wait['seconds'])})", "yellow"))
            emit(*(paint(f"      {line}", "dim") for line in wait["output"]))
        _print_processes(job["processes"], most_processes)
        emit(*([] if job is jobs[-1] else [""]))


def _gpus(holder: dict[str, Any]) -> list[str]:
    return [f"GPUs {','.join(map(str, holder['gpus']))}"] if holder["gpus"] else []


def _print_processes(processes: list[dict[str, Any]], most: int | None) -> None:
    rows: list[list[Cell]] = [["PID", "STEP", "STATE", "CPU", "MEMORY", "COMMAND"]]
    for one in sorted(processes, key=lambda one: -one["cpu_seconds"])[:most]:
        step = "" if one["step_id"] is None else str(one["step_id"])
        figures = f"{one['cpu_seconds']:.1f} s", size(one["memory"])
        rows.append([str(one["pid"]), step, one["state"], *figures, one["command"]])
    if processes:
        emit(*(f"    {line}" for line in table(rows)))
    if len(processes) >= len(rows):
        emit(f"    and {len(processes) - len(rows) + 1} more; name the job to see them all")
