"""What is said at a job's end: the report in its output, and its line in syslog."""

import json
from typing import NamedTuple

from cgroup import Usage

from .outcome import Result
from .spec import JobSpec
from .text import duration, message, printable, size

UNKNOWN = "Unknown"  # the state of a job whose result this node has not seen


class JobEnd(NamedTuple):
    """How a job has ended on this node. None is not known."""

    state: str = UNKNOWN
    exit_status: int | None = None
    reason: str = ""
    seconds: float | None = None
    usage: Usage = Usage()


def as_json(job: JobSpec, end: JobEnd) -> str:
    """Returns one line of ASCII, with the names that `show --json` has."""
    fields: dict[str, object] = {"event": "job_end", "job_id": job.id, "name": printable(job.name, 100)}
    fields |= {"user": printable(job.user.name, 100), "uid": job.user.uid, "status": end.state}
    fields |= {
        "exit_code": None if end.state == UNKNOWN else end.exit_status,
        "reason": printable(end.reason, 200),
    }
    times = {"seconds": end.seconds, "cpu_seconds": end.usage.cpu_seconds}
    fields |= {name: seconds and round(seconds, 3) for name, seconds in times.items()}
    return json.dumps(fields | {"max_memory": end.usage.peak_memory})


class Asked(NamedTuple):
    """What a job has on this node. Zero is no limit."""

    seconds: float = 0
    cpus: float = 0
    memory: int = 0


class Used(NamedTuple):
    """What a job's steps have used on this node."""

    usage: Usage = Usage()
    largest_process: int | None = None  # its peak resident size; None if it was too small to be measured


def report(job_id: int, result: Result, seconds: float, asked: Asked, used: Used, *, node: str = "") -> bytes:
    """`node` names this one, for a job that has others too."""
    here = f" on {node}" if node else ""
    limit = (
        f" of {duration(asked.seconds)} ({seconds / asked.seconds:.0%})"
        if asked.seconds
        else ", with no limit"
    )
    reason = (
        f" ({result.reason})" if result.reason and result.reason != f"exited {result.exit_status}" else ""
    )
    lines = [
        f"job {job_id} ended {result.status.name}, exit {result.exit_status}{reason}",
        f"  time: {duration(round(seconds))}{limit}",
        f"  CPU{here}: {_cpu(used.usage.cpu_seconds, seconds, asked.cpus)}",
        f"  memory{here}: {_memory(used, asked.memory)}",
    ]
    return b"".join(map(message, lines))


def _cpu(cpu_seconds: float | None, seconds: float, cpus: float) -> str:
    if cpu_seconds is None:
        return "not known"
    if not (cpus and seconds):
        return f"{cpu_seconds:.1f} s, with no limit"
    share = min(1.0, cpu_seconds / (seconds * cpus))  # its task hooks count, and a quota allows bursts
    return f"{cpu_seconds:.1f} s, an efficiency of {share:.0%} for {cpus:g} CPU{'' if cpus == 1 else 's'}"


def _memory(used: Used, limit: int) -> str:
    def of_limit(count: int) -> str:
        return f"{size(count)} ({count / limit:.0%})" if limit else size(count)

    figures = {"largest process": used.largest_process, "peak with page cache": used.usage.peak_memory}
    known = [f"{name} {of_limit(count)}" for name, count in figures.items() if count]
    return f"{f'asked for {size(limit)}' if limit else 'no limit'}; {', '.join(known) or 'use not known'}"
