"""Job records: what ran, for how long and how it ended.

Each process writes a record of its own, named `<start>-<job>-<part>.json`. A `run` or `alloc` is one part;
under craned each step is one, and so is the watcher that runs the Epilog.
"""

import asyncio
import time
from contextlib import suppress
from typing import NamedTuple

from cgroup import Usage

from ..rules.errors import Problem
from ..rules.events import Activity, Observer
from ..rules.outcome import Result, Status
from ..rules.spec import Job
from ..rules.text import printable
from .directory import Directory
from .state import State

MAX_RECORDS = 1000
MAX_ENTRIES = 2000  # past this, only failures and hooks outside tasks, up to a quarter more
MAX_OUTPUT_CHARS = 1 << 17
SAVE_DELAY_SECONDS = 0.1
WHOLE_JOB, EXTERN, PRIMARY, WATCHER = "job", "0", "1", "epilog"


class Entry(NamedTuple):
    hook: str | None  # None for a task
    script: str
    user: str
    step_id: int | None
    task_id: int | None
    started: float
    seconds: float | None
    verdict: str
    failed: bool
    effect: str
    output: tuple[str, ...]


class Record(NamedTuple):
    job_id: int
    name: str
    user: str
    started: float
    writer: str  # see Owner.process
    status: str = Status.Running.name
    exit_code: int | None = None
    crane_exit_code: int | None = None
    reason: str = ""
    ended: float | None = None
    cpu_seconds: float | None = None
    max_memory: int | None = None
    entries: tuple[Entry, ...] = ()
    omitted: int = 0

    def live(self, state: State) -> bool:
        return self.ended is None and state.is_alive(self.writer)

    def interrupted(self) -> "Record":
        """As it stands once its writer is known to be dead."""
        entries = [e._replace(verdict="lost", failed=True) if e.seconds is None else e for e in self.entries]
        return self._replace(entries=tuple(entries))


class Name(NamedTuple):
    file: str
    job_id: int
    part: str


def listing(jobs: Directory) -> list[Name]:
    """Oldest first."""
    found = []
    for file in jobs.names():
        fields = file.removesuffix(".json").split("-")
        if file.endswith(".json") and len(fields) == 3 and fields[1].isdecimal():
            found.append(Name(file, int(fields[1]), fields[2]))
    return found


def steps_of(jobs: Directory, job_id: int) -> dict[str, Record]:
    """The ordinary steps, by id, of the last job under craned to have had this id."""
    found: dict[str, Record] = {}
    for name in reversed(listing(jobs)):
        if name.job_id == job_id and name.part in (EXTERN, WHOLE_JOB):
            break
        if name.job_id == job_id and name.part != WATCHER and (record := jobs.read(name.file, Record)):
            found[name.part] = record
    return found


def writer_of(state: State, file: str) -> str:
    """The process that last wrote a record, or nothing if that cannot be read."""
    with suppress(Problem):
        if file and (record := state.child("jobs").read(file, Record)):
            return record.writer
    return ""


def last_job_id(state: State, at_least: int) -> int | None:
    used = (name.job_id for name in reversed(listing(state.child("jobs"))))
    return next((job_id for job_id in used if job_id >= at_least), None)


def prune(state: State) -> None:
    """By last change and not by start, so that a long job does not drop out as it ends."""
    jobs = state.child("jobs")
    files = jobs.names()
    if len(files) <= MAX_RECORDS:
        return
    for file in sorted(files, key=jobs.modified)[:-MAX_RECORDS]:
        with suppress(Problem):  # a damaged one is kept
            record = jobs.read(file, Record) if file.endswith(".json") else None
            if not (record and record.live(state)):
                jobs.remove(file)


class Recorder(Observer):
    """Keeps one record up to date. A record that cannot be written costs the job nothing."""

    def __init__(self, state: State | None, file: str, record: Record, log: Observer) -> None:
        self._state, self.file, self._log = state, file, log
        self._record = record._replace(writer=state.owner.process if state else "", ended=None)
        self._entries: dict[Activity, Entry] = {}
        self._omitted, self._output_left = record.omitted, MAX_OUTPUT_CHARS
        self._timer: asyncio.TimerHandle | None = None
        self._complained = False

    @classmethod
    def begin(cls, state: State | None, job: Job, part: str, log: Observer) -> "Recorder":
        record = Record(job.id, printable(job.name), printable(job.user.name), time.time(), "")
        return cls(state, f"{time.time_ns():020}-{job.id}-{part}.json", record, log)

    @classmethod
    def resume(cls, state: State, file: str, job: Job, log: Observer) -> "Recorder":
        """Take over the record of a supervisor that was killed."""
        record = None
        try:
            record = state.child("jobs").read(file, Record) if file else None
        except Problem as problem:
            log.notice(str(problem))
        if record is None:
            return cls.begin(state, job, file.removesuffix(".json").rpartition("-")[2] or WHOLE_JOB, log)
        return cls(state, file, record.interrupted(), log)

    def began(self, activity: Activity) -> None:
        if len(self._entries) < MAX_ENTRIES:
            self._note(activity)

    def ended(self, activity: Activity) -> None:
        notable = (activity.failed or activity.task is None) and len(self._entries) < MAX_ENTRIES * 1.25
        if notable or activity in self._entries:
            self._note(activity)
        else:
            self._omitted += 1

    def _note(self, a: Activity) -> None:
        self._output_left -= sum(map(len, a.output))
        output = tuple(a.output if self._output_left > 0 or a.step is None else ())
        script, user = printable(a.script, 200), printable(a.user)
        self._entries[a] = Entry(
            a.hook, script, user, a.step, a.task, a.started, a.seconds, a.verdict, a.failed, a.effect, output
        )
        self.save_soon()

    def save_soon(self) -> None:
        """Changes are gathered, the longer the more there is to write."""
        if self._timer is None:
            delay = SAVE_DELAY_SECONDS + len(self._entries) / 1000
            self._timer = asyncio.get_running_loop().call_later(delay, self.save)

    def save(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._state is None:
            return
        entries = (*self._record.entries, *self._entries.values())
        try:
            self._state.child("jobs").write(
                self.file, self._record._replace(entries=entries, omitted=self._omitted)
            )
        except Problem as problem:
            if not self._complained:
                self._log.notice(str(problem))
            self._complained = True

    def finish(self, result: Result, usage: Usage) -> None:
        self._record = self._record._replace(
            status=result.status.name,
            exit_code=result.exit_status,
            crane_exit_code=int(result.code),
            reason=printable(result.reason),
            ended=time.time(),
            cpu_seconds=usage.cpu_seconds,
            max_memory=usage.peak_memory,
        )
        self.save()

    def prune(self) -> None:
        if self._state:
            prune(self._state)
