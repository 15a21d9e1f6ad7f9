"""`csupervisor show`: a job's timeline, from its records."""

import sys
import time
from argparse import Namespace
from datetime import datetime
from typing import Any

from ..procs.stderr import to_stderr
from ..rules.errors import Problem
from ..rules.outcome import Status
from ..rules.text import message, printable, size
from ..store import records
from ..store.records import Entry, Name, Record
from ..store.state import State
from .output import Cell, emit, emit_json, paint, table

LISTED_JOBS = 50
BAR_WIDTH = 24
SHOWN_LINES = 5
COLOURS = {Status.Completed.name: "green", Status.Running.name: "yellow"}


def show(arguments: Namespace, state: State) -> int:
    directory = state.child("jobs")
    jobs = _group(records.listing(directory))
    if arguments.list:
        found = [job for parts in jobs[-LISTED_JOBS:] if (job := _merge(state, parts))]
        if arguments.json:
            emit_json([_summary(job) for job in found])
        else:
            _print_list(found)
        return 0
    jobs = [parts for parts in jobs if arguments.job in (None, parts[0].job_id)]
    if not jobs:
        raise Problem(
            f"{state.path} has no record of {f'job {arguments.job}' if arguments.job else 'any job'}"
        )
    if (job := _merge(state, jobs[-1])) is None:
        return 1
    if arguments.json:
        hooks = [_entry(entry) for entry in job.entries if entry.hook]
        tasks = [_entry(entry) for entry in job.entries if not entry.hook]
        emit_json(_summary(job) | {"hooks": hooks, "tasks": tasks, "omitted": job.omitted})
    else:
        _print_timeline(job)
    return 0


def _group(names: list[Name]) -> list[list[Name]]:
    """The parts of each job, oldest job first. A requeued job begins anew with its extern step."""
    jobs: list[list[Name]] = []
    latest: dict[int, list[Name]] = {}
    for name in names:
        if name.job_id not in latest or name.part in (records.WHOLE_JOB, records.EXTERN):
            jobs.append([])
            latest[name.job_id] = jobs[-1]
        latest[name.job_id].append(name)
    return jobs


def _merge(state: State, names: list[Name]) -> Record | None:
    parts: dict[str, Record] = {}
    for name in names:
        try:
            if record := state.child("jobs").read(name.file, Record):
                parts[name.part] = record if record.ended or record.live(state) else _lost(record)
        except Problem as problem:
            to_stderr(message(str(problem)))
    if not parts:
        return None
    oldest = next(iter(parts.values()))
    main = parts.get(records.PRIMARY, oldest)  # the primary step's result is the job's
    if any(record.ended is None and record.live(state) for record in parts.values()):
        main = main._replace(status=Status.Running.name, exit_code=None, crane_exit_code=None, ended=None)
    elif main.ended:
        main = main._replace(ended=max(record.ended or 0 for record in parts.values()))
    return main._replace(
        name=oldest.name,
        started=oldest.started,
        cpu_seconds=main.cpu_seconds if oldest.cpu_seconds is None else oldest.cpu_seconds,
        max_memory=main.max_memory if oldest.max_memory is None else oldest.max_memory,
        entries=tuple(
            sorted((e for record in parts.values() for e in record.entries), key=lambda e: e.started)
        ),
        omitted=sum(record.omitted for record in parts.values()),
    )


def _lost(record: Record) -> Record:
    reason = "its supervisor was killed; `csupervisor recover` runs what is owed"
    return record.interrupted()._replace(status=Status.Failed.name, reason=reason)


def _seconds(started: float, seconds: float | None, running: bool) -> float:
    return round(max(0.0, time.time() - started) if running else seconds or 0.0, 6)


def _job_seconds(job: Record) -> float:
    return _seconds(job.started, (job.ended or job.started) - job.started, job.status == Status.Running.name)


def _entry_seconds(entry: Entry) -> float:
    return _seconds(entry.started, entry.seconds, entry.verdict == "running")


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="milliseconds")


def _summary(job: Record) -> dict[str, Any]:
    fields = [
        "job_id",
        "name",
        "user",
        "status",
        "exit_code",
        "crane_exit_code",
        "reason",
        "cpu_seconds",
        "max_memory",
    ]
    return {key: getattr(job, key) for key in fields} | {
        "started": _timestamp(job.started),
        "seconds": _job_seconds(job),
    }


def _entry(entry: Entry) -> dict[str, Any]:
    fields = entry._asdict() | {"started": _timestamp(entry.started), "seconds": _entry_seconds(entry)}
    if not entry.hook:
        fields["command"] = fields.pop("script")
        del fields["hook"], fields["output"]
    return fields


def _duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds * 1000:.0f} ms" if seconds < 0.9995 else f"{seconds:.1f} s"
    seconds = round(seconds)
    return f"{int(seconds // 3600)}:{int(seconds // 60 % 60):02}:{int(seconds % 60):02}"


def _local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def _print_list(jobs: list[Record]) -> None:
    rows: list[list[Cell]] = [["JOB", "NAME", "USER", "STARTED", "TIME", "STATUS", "EXIT"]]
    for job in jobs:
        status = (job.status, COLOURS.get(job.status, "red"))
        exit_code = "" if job.exit_code is None else str(job.exit_code)
        known = job.ended or job.status == Status.Running.name
        times = [_local_time(job.started), _duration(_job_seconds(job)) if known else "?"]
        rows.append([str(job.job_id), job.name[:30], job.user, *times, status, exit_code])
    emit(*table(rows))


def _bar(start: float, seconds: float, span: float) -> str:
    filled, empty = "█·" if sys.stdout and sys.stdout.encoding.lower().startswith("utf") else "#."
    left = min(BAR_WIDTH - 1, max(0, int(start / span * BAR_WIDTH)))
    length = min(BAR_WIDTH - left, max(1, round(seconds / span * BAR_WIDTH)))
    return (empty * left + filled * length).ljust(BAR_WIDTH, empty)


def _print_timeline(job: Record) -> None:
    title = paint(f"Job {job.job_id}", "bold")
    emit(
        f"{title}  {printable(job.name)}, user {printable(job.user)}, started {_local_time(job.started)}", ""
    )
    span = max([_job_seconds(job), 1e-6, *(e.started + _entry_seconds(e) - job.started for e in job.entries)])
    rows: list[list[Cell]] = [["WHAT", "STEP", "TASK", "USER", "TIMELINE", "   TIME", "VERDICT", "SCRIPT"]]
    for entry in job.entries:
        seconds = _entry_seconds(entry)
        colour = "red" if entry.failed else "yellow" if entry.seconds is None else "green"
        rows.append(
            [
                entry.hook or ("command" if entry.task_id is None else "task"),
                *("" if number is None else str(number) for number in (entry.step_id, entry.task_id)),
                entry.user,
                _bar(entry.started - job.started, seconds, span),
                ("?" if entry.seconds is None and entry.failed else _duration(seconds)).rjust(7),
                (entry.verdict.partition(": ")[0] + (f"; {entry.effect}" if entry.effect else ""), colour),
                entry.script,
            ]
        )
    heading, *lines = table(rows)
    emit(heading)
    for entry, line in zip(job.entries, lines, strict=True):
        # Why it did not start goes beneath, where it does not widen every row.
        beneath = [*filter(None, [entry.verdict.partition(": ")[2]]), *entry.output[-SHOWN_LINES:]]
        emit(line, *(paint(f"    {printable(said)}", "dim") for said in beneath))
    if job.omitted:
        emit(f"({job.omitted} more were not recorded)")
    facts = [paint(printable(job.status), COLOURS.get(job.status, "red"))]
    facts += [f"exit {job.exit_code}"] if job.exit_code is not None else []
    if job.status == Status.Running.name:
        facts.append(f"{_duration(_job_seconds(job))} so far")
    elif job.ended:
        facts.append(f"took {_duration(_job_seconds(job))}")
    facts += [f"CPU {_duration(job.cpu_seconds)}"] if job.cpu_seconds is not None else []
    facts += [f"peak memory {size(job.max_memory)}"] if job.max_memory is not None else []
    emit("", ", ".join(facts))
    if job.reason not in ("", f"exited {job.exit_code}"):
        emit(f"Reason: {printable(job.reason)}")
