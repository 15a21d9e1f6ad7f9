"""`csupervisor show`: a job's timeline, from its records."""

from argparse import Namespace
from itertools import islice
from typing import Any

from ..rules.errors import Problem
from ..rules.outcome import Status
from ..rules.text import printable, size
from ..store.records import NOT_SEEN, Entry, Record
from ..store.state import State
from .history import RUNNING, History
from .output import Cell, emit, emit_json, emit_json_rows, local_time, paint, table, timestamp

LISTED_JOBS = 50
BAR_WIDTH = 24
SHOWN_LINES = 5
COLOURS = {Status.Completed.name: "green", RUNNING: "yellow"}


def show(arguments: Namespace, state: State) -> int:
    history = History(state)
    if arguments.list:
        wanted = (job for job in history.summaries() if _is_wanted(job, arguments))
        found = list(islice(wanted, arguments.limit or LISTED_JOBS))[::-1]
        if arguments.json:
            emit_json_rows(map(_summary, found))
        else:
            _print_list(found)
        return 0
    jobs = [parts for parts in history.jobs if arguments.job in (None, parts[0].job_id)]
    if not jobs:
        wanted_job = f"job {arguments.job}" if arguments.job else "any job"
        raise Problem(f"{state.path} has no record of {wanted_job}")
    if (job := history.whole(jobs[-1])) is None:
        return 1
    if arguments.json:
        hooks = [_entry(job, entry) for entry in job.entries if entry.hook]
        tasks = [_entry(job, entry) for entry in job.entries if not entry.hook]
        emit_json(_summary(job) | {"hooks": hooks, "tasks": tasks, "omitted": job.omitted})
    else:
        _print_timeline(job)
    return 0


def _is_wanted(job: Record, arguments: Namespace) -> bool:
    went_well_here = job.status in (Status.Completed.name, RUNNING) or job.reason == NOT_SEEN
    return (
        (not arguments.failed or job.drained or not went_well_here)
        and arguments.user in (None, job.user)
        and (arguments.since is None or job.started >= arguments.since)
    )


def _job_seconds(job: Record) -> float:
    end = job.now() if job.status == RUNNING else job.ended or job.started
    return round(max(0.0, end - job.started), 6)


def _entry_seconds(job: Record, entry: Entry) -> float:
    return round(max(0.0, job.now() - entry.started) if entry.running else entry.seconds or 0.0, 6)


def _summary(job: Record) -> dict[str, Any]:
    keys = ["job_id", "name", "user", "status", "exit_code", "crane_exit_code", "reason"]
    fields = {key: getattr(job, key) for key in [*keys, "cpu_seconds", "max_memory", "drained"]}
    times = {"started": timestamp(job.started), "seconds": _job_seconds(job)}
    return fields | times | {"cacct_exit_code": _as_in_cacct(job.crane_exit_code)}


def _as_in_cacct(code: int | None) -> str | None:
    """cacct prints STATUS:SIGNAL, and takes every code from 256 up for a signal."""
    if code is None:
        return None
    return f"{code}:0" if code < 256 else f"0:{code - 256}"


def _entry(job: Record, entry: Entry) -> dict[str, Any]:
    fields = entry._asdict() | {"started": timestamp(entry.started), "seconds": _entry_seconds(job, entry)}
    del fields["brief"]
    if not entry.hook:
        fields["command"] = fields.pop("script")
        del fields["hook"], fields["output"]
    return fields


def _duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds * 1000:.0f} ms" if seconds < 0.9995 else f"{seconds:.1f} s"
    seconds = round(seconds)
    return f"{int(seconds // 3600)}:{int(seconds // 60 % 60):02}:{int(seconds % 60):02}"


def _print_list(jobs: list[Record]) -> None:
    rows: list[list[Cell]] = [["JOB", "NAME", "USER", "STARTED", "TIME", "STATUS", "EXIT", "CACCT", ""]]
    for job in jobs:
        status = (job.status, COLOURS.get(job.status, "red"))
        codes = ["" if job.exit_code is None else str(job.exit_code), _as_in_cacct(job.crane_exit_code) or ""]
        known = job.ended or job.status == RUNNING
        times = [local_time(job.started), _duration(_job_seconds(job)) if known else "?"]
        note = ("drained the node" if job.drained else "", "red")
        rows.append([str(job.job_id), job.name[:30], job.user, *times, status, *codes, note])
    emit(*table(rows))


def _bar(start: float, seconds: float, span: float) -> str:
    left = min(BAR_WIDTH - 1, max(0, int(start / span * BAR_WIDTH)))
    length = min(BAR_WIDTH - left, max(1, round(seconds / span * BAR_WIDTH)))
    return ("·" * left + "█" * length).ljust(BAR_WIDTH, "·")


def _print_timeline(job: Record) -> None:
    title = paint(f"Job {job.job_id}", "bold")
    emit(f"{title}  {printable(job.name)}, user {printable(job.user)}, started {local_time(job.started)}", "")
    ends = (entry.started + _entry_seconds(job, entry) - job.started for entry in job.entries)
    span = max(_job_seconds(job), 1e-6, *ends)
    rows: list[list[Cell]] = [["WHAT", "STEP", "TASK", "USER", "TIMELINE", "   TIME", "VERDICT", "SCRIPT"]]
    for entry in job.entries:
        seconds = _entry_seconds(job, entry)
        colour = "red" if entry.failed else "yellow" if entry.seconds is None else "green"
        what = entry.hook or ("command" if entry.task_id is None else "task")
        ids = ["" if number is None else str(number) for number in (entry.step_id, entry.task_id)]
        bar = _bar(entry.started - job.started, seconds, span)
        took = "?" if entry.seconds is None and entry.failed else _duration(seconds)
        verdict = "; ".join(filter(None, [entry.brief or entry.verdict, entry.effect]))
        rows.append([what, *ids, entry.user, bar, took.rjust(7), (verdict, colour), entry.script])
    heading, *lines = table(rows)
    emit(heading)
    for entry, line in zip(job.entries, lines, strict=True):
        beneath = [*([entry.verdict] if entry.brief else []), *entry.output[-SHOWN_LINES:]]
        emit(line, *(paint(f"    {printable(said)}", "dim") for said in beneath))
    if job.omitted:
        emit(f"({job.omitted} more were not recorded)")
    facts = [paint(printable(job.status), COLOURS.get(job.status, "red"))]
    cacct = f" ({_as_in_cacct(job.crane_exit_code)} in cacct)" if job.crane_exit_code else ""
    facts += [f"exit {job.exit_code}{cacct}"] if job.exit_code is not None else []
    if job.status == RUNNING:
        facts.append(f"{_duration(_job_seconds(job))} so far")
    elif job.ended:
        facts.append(f"took {_duration(_job_seconds(job))}")
    facts += [f"CPU {_duration(job.cpu_seconds)}"] if job.cpu_seconds is not None else []
    facts += [f"peak memory {size(job.max_memory)} with page cache"] if job.max_memory is not None else []
    facts += [paint("drained the node", "red")] if job.drained else []
    emit("", ", ".join(facts))
    if job.reason:
        emit(f"Reason: {printable(job.reason)}")
