"""Job records: what ran, for how long and how it ended.

Each process writes a record of its own, `jobs/<order>-<job>-<part>.json`. A `run` or `alloc` is one part;
under craned each step is one. The order is the time in nanoseconds, or one more than the last order if the
clock has been set back.
"""

import asyncio
import re
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

from cgroup import Usage

from ..rules.errors import Problem
from ..rules.events import Activity, Observer
from ..rules.hooks import DRAINED
from ..rules.outcome import NotStarted, Result, Status
from ..rules.spec import EXTERN, PRIMARY, JobSpec
from ..rules.text import printable
from .counters import USER_SCRIPT, Counters
from .directory import Blank, Damaged, Directory
from .index import OPEN_BYTES, Index
from .state import State

MAX_ENTRIES = 2000  # past this, only failures and hooks outside tasks, up to a quarter more
MAX_OUTPUT_CHARS = 1 << 17
SAVE_DELAY_SECONDS = 0.1
KEPT_JOBS, KEPT_BYTES = 10_000, 1 << 30
BLOCK = 4096  # a record takes whole ones, and less than a quarter more for its name and its line in the index
WHOLE_JOB, EXTERN_PART, PRIMARY_PART = "job", str(EXTERN), str(PRIMARY)
FIRST_PARTS = (WHOLE_JOB, EXTERN_PART)  # each begins a job, so a requeued job is a new one
FILE = re.compile(r"([0-9]{20})-([0-9]{1,10})-([0-9]{1,10}|job|epilog)\.json")
# Far above a cluster's own, so that a rehearsed epilog never cleans up after a real job.
FIRST_JOB_ID = 4000000001
LAST_ORDER, LAST_JOB_ID = "last-order.json", "last-job-id.json"

# Stored as the reason of a primary step that completed on this node, but had tasks on others too.
NOT_SEEN = "its main step did not run on this node, or not only here; cacct has the job's result"


class Entry(NamedTuple):
    hook: str | None  # None for a task
    script: str
    user: str
    step_id: int | None
    task_id: int | None
    started: float
    seconds: float | None  # None if it has not ended, or was lost
    verdict: str
    failed: bool
    effect: str
    output: tuple[str, ...]
    brief: str = ""  # for a column, where the verdict is a sentence

    @property
    def running(self) -> bool:
        return self.seconds is None and not self.failed


class Record(NamedTuple):
    """Index lines hold these fields by position, up to `entries`."""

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
    drained: bool | None = None  # None in the file of release 0.1
    booted: float | None = None  # its times are this plus the uptime, so setting the clock moves none
    entries: tuple[Entry, ...] = ()
    omitted: int = 0

    def live(self, state: State) -> bool:
        return self.ended is None and state.is_alive(self.writer)

    def now(self) -> float:
        """Returns the time by the clock of a record that is live."""
        return time.time() if self.booted is None else self.booted + _uptime()

    def interrupted(self) -> "Record":
        """Returns the record as it stands once its writer is known to be dead."""
        entries = [e._replace(verdict="lost", failed=True) if e.running else e for e in self.entries]
        return self._replace(entries=tuple(entries))

    def summary(self) -> tuple[object, ...]:
        return self[: self._fields.index("entries")]


class Name(NamedTuple):
    file: str
    job_id: int
    part: str

    @property
    def order(self) -> int:
        return int(self.file.partition("-")[0])


class Last(NamedTuple):
    number: int


def _uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def boot_of(record: Record) -> str:
    return record.writer.rpartition("/")[2]


def listing(state: State) -> list[Name]:
    """Returns the oldest first. It is too slow for a step's start or end."""
    matches = filter(None, map(FILE.fullmatch, state.child("jobs").names()))
    return [Name(match[0], int(match[2]), match[3]) for match in matches]


def read(state: State, file: str) -> Record | None:
    """Returns None if there is no such record, or a power cut has emptied it."""
    record = None
    with suppress(Blank):
        record = state.child("jobs").read(file, Record)
    if record and record.drained is None:
        return record._replace(drained=any(e.effect.endswith(DRAINED) for e in record.entries))
    return record


def main_record(state: State, first_file: str) -> Record | None:
    """Returns the record that has the result of the job which that one began. It is as slow as `listing`."""
    if not (first := FILE.fullmatch(first_file)):
        return None
    later = (name for name in listing(state) if name.job_id == int(first[2]) and name.file > first_file)
    parts = takewhile(lambda name: name.part not in FIRST_PARTS, later)
    return read(state, next((name.file for name in parts if name.part == PRIMARY_PART), first_file))


def enter_in_index(state: State, name: Name, record: Record) -> None:
    if found := state.child("jobs").status(name.file):
        Index(state).add(name.file, name.part in FIRST_PARTS, found.st_size, record.summary())


def prune(state: State) -> None:
    """Remove the records of all but the last jobs. What `jobs/` itself holds decides, and never the index."""
    jobs, kept, older = state.child("jobs"), dict[str, int](), dict[str, int]()
    count, size = 0, 2 * OPEN_BYTES  # room for what comes before the next pruning
    for name in reversed(listing(state)):
        if found := jobs.status(name.file):
            size += -(-found.st_size // BLOCK) * BLOCK + BLOCK // 4
            (kept if count < KEPT_JOBS and size <= KEPT_BYTES else older)[name.file] = found.st_mtime_ns
            count += name.part in FIRST_PARTS
    first_end = min(kept.values(), default=0)
    for file, ended in list(older.items()):
        # A long job is among the last, however early it began.
        if ended <= first_end and _may_go(state, file):
            jobs.remove(file)
            jobs.remove(f"{file}.tmp")
            del older[file]
    Index(state).close(kept | older)


def _may_go(state: State, file: str) -> bool:
    """A record that is still being written stays, as does one of a newer format and a file that is not ours."""
    try:
        return not ((record := read(state, file)) and record.live(state))
    except Problem as problem:
        content = state.child("jobs").read_bytes(file) if isinstance(problem, Damaged) else None
        return b'{"format": ' in (content or b"")


def _last(state: Directory, file: str, otherwise: Callable[[], int]) -> int:
    with suppress(Problem):
        if (last := state.read(file, Last)) and 0 <= last.number < 1 << 63:
            return last.number
    with suppress(Problem):
        return otherwise()
    return 0


def _set_last(state: Directory, file: str, number: int) -> None:
    """Store it unless another has the lock, who is then writing much the same."""
    with suppress(Problem), state.locked(f"{file}.lock") as held:
        if held:
            state.write(file, Last(number))


def last_job_id(state: State) -> int | None:
    """Returns the id of the last `run` or `alloc` to have had one in their own range."""

    def from_records() -> int:
        return next((name.job_id for name in reversed(listing(state)) if name.job_id >= FIRST_JOB_ID), 0)

    return _last(state, LAST_JOB_ID, from_records) or None


def next_order(state: State) -> int:
    """Returns a number that is higher than any before it."""

    def from_records() -> int:
        return max((name.order for name in listing(state)), default=0)

    order = max(time.time_ns(), _last(state, LAST_ORDER, from_records) + 1)
    _set_last(state, LAST_ORDER, order)
    return order


def _new_record(job: JobSpec) -> Record:
    now = time.time()
    name, user = printable(job.name, 200), printable(job.user.name)
    return Record(job.id, name, user, now, "", drained=False, booted=now - _uptime())


class Recorder(Observer):
    """Keeps one record, and the counters, up to date. What cannot be written costs the job nothing."""

    def __init__(self, state: State | None, name: Name, record: Record, log: Observer) -> None:
        self._state, self._name, self.file, self._log = state, name, name.file, log
        self._record = record._replace(writer=state.owner.process if state else "", ended=None)
        if record.booted is None or boot_of(record) not in ("", boot_of(self._record)):
            self._record = self._record._replace(booted=max(time.time(), record.started) - _uptime())
        self._entries: dict[Activity, Entry] = {}
        self._omitted, self._output_left = record.omitted, MAX_OUTPUT_CHARS
        self._counters = Counters()
        self._timer: asyncio.TimerHandle | None = None
        self._saved = self._complained = False

    @classmethod
    def begin(cls, state: State | None, job: JobSpec, part: str, log: Observer) -> "Recorder":
        if state and part == WHOLE_JOB and job.id >= FIRST_JOB_ID:
            _set_last(state, LAST_JOB_ID, job.id)
        file = f"{next_order(state) if state else 0:020}-{job.id}-{part}.json"
        return cls(state, Name(file, job.id, part), _new_record(job), log)

    @classmethod
    def resume(cls, state: State, file: str, job: JobSpec, log: Observer) -> "Recorder":
        """Take over the record of a supervisor that was killed."""
        if not (match := FILE.fullmatch(file)):
            return cls.begin(state, job, WHOLE_JOB, log)
        try:
            record = read(state, file) or _new_record(job)
        except Problem as problem:
            log.notice(str(problem))
            return cls.begin(state, job, match[3], log)
        return cls(state, Name(file, job.id, match[3]), record.interrupted(), log)

    def began(self, activity: Activity) -> None:
        if len(self._entries) < MAX_ENTRIES:
            self._note(activity)

    def ended(self, activity: Activity) -> None:
        if activity.hook:
            script = USER_SCRIPT if activity.from_user else printable(activity.script, 200)
            self._counters.count_run(activity.hook, script, activity.seconds or 0, failed=activity.at_fault)
        notable = (activity.failed or activity.task is None) and len(self._entries) < MAX_ENTRIES * 1.25
        if notable or activity in self._entries:
            self._note(activity)
        else:
            self._omitted += 1

    def drain(self, reason: str) -> None:
        self._record = self._record._replace(drained=True)
        self._counters.drains += 1
        self._save_soon()

    def _note(self, a: Activity) -> None:
        self._output_left -= sum(map(len, a.output))
        output = tuple(a.output if self._output_left > 0 or a.step is None else ())
        script, user = printable(a.script, 200), printable(a.user)
        started = self._entries[a].started if a in self._entries else self._record.now() - (a.seconds or 0)
        brief = "not started" if isinstance(a.outcome, NotStarted) else ""
        ending = a.seconds, a.verdict, a.failed, a.effect, output, brief
        self._entries[a] = Entry(a.hook, script, user, a.step, a.task, started, *ending)
        self._save_soon()

    def _save_soon(self) -> None:
        """Changes are gathered, the longer the more there is to write."""
        self._saved = False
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
        record = self._record._replace(entries=entries, omitted=self._omitted)
        self._saved = False
        try:
            self._state.child("jobs").write(self.file, record)
            self._counters.flush(self._state)
            self._saved = True
        except Problem as problem:
            self._complain(problem)

    def _complain(self, problem: Exception) -> None:
        if not self._complained:
            self._log.notice(str(problem))
        self._complained = True

    def finish(self, result: Result, usage: Usage, *, is_the_jobs: bool = False) -> None:
        """A record that was resumed with a result keeps it. A primary step's result is always the job's."""
        if self._record.exit_code is None:
            self._record = self._record._replace(
                status=result.status.name,
                exit_code=result.exit_status,
                crane_exit_code=int(result.code),
                reason=printable(result.reason),
                cpu_seconds=usage.cpu_seconds,
                max_memory=usage.peak_memory,
            )
            if is_the_jobs or self._name.part in (WHOLE_JOB, PRIMARY_PART):
                self._counters.jobs[result.status.name] += 1
        self._record = self._record._replace(ended=self._record.now())
        self.save()

    def file_away(self) -> None:
        """Enter the finished record in the history, and drop what that pushes out."""
        if self._state is None:
            return
        if not self._saved:  # a full disk may have room now that the ledger is gone
            self.save()
        try:
            enter_in_index(self._state, self._name, self._record)
            with self._state.child("index").locked("lock") as held:
                if held and Index(self._state).is_full():
                    prune(self._state)
        except (Problem, OSError) as problem:
            self._complain(problem)
