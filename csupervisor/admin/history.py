"""Jobs, put together from the records of their parts."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from ..procs.stderr import to_stderr
from ..rules.errors import Problem
from ..rules.outcome import Status
from ..rules.report import UNKNOWN
from ..rules.text import message
from ..store import records
from ..store.index import Index
from ..store.ledger import dead_ledgers
from ..store.records import FIRST_PARTS, NOT_SEEN, Name, Record
from ..store.state import State

RUNNING, COMPLETED = Status.Running.name, Status.Completed.name
KILLED = "its supervisor was killed; `csupervisor recover` runs what is owed"
NOT_STORED = "its result was not stored, as happens when the state directory is full"


class History:
    """A job is given as one Record, whose `ended` is None only if that is not known or has not come."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.jobs: list[list[Name]] = []  # the parts of each, oldest job first
        latest: dict[int, list[Name]] = {}
        for name in records.listing(state):
            if name.part in FIRST_PARTS or name.job_id not in latest:
                latest[name.job_id] = []
                self.jobs.append(latest[name.job_id])
            latest[name.job_id].append(name)

    def whole(self, names: list[Name]) -> Record | None:
        """Returns a job with its hooks and tasks, or None if no part can be read."""
        parts = {name.part: record for name in names if (record := self._read(name))}
        return self._merge(parts) if parts else None

    def summaries(self) -> Iterator[Record]:
        """Yields the newest first, from the index where it has them."""
        indexed = self._indexed()
        for names in reversed(self.jobs):
            parts = {}
            for name in names:
                record = Record(*indexed[name.file]) if name.file in indexed else None
                if record is None or record.ended is None:
                    record = self._read(name)
                if record:
                    parts[name.part] = record
            if parts:
                yield self._merge(parts)

    def _indexed(self) -> dict[str, list[Any]]:
        """Read the index, and add the finished records that it lacks."""
        indexed = {}
        with suppress(Problem):  # the records say the same
            indexed = Index(self._state).summaries()
        for name in (name for names in self.jobs for name in names if name.file not in indexed):
            with suppress(Problem):  # named if it is shown
                record = records.read(self._state, name.file)
                if record and not self._state.is_alive(record.writer):
                    indexed[name.file] = list(record.summary())
                    records.enter_in_index(self._state, name, record)
        return indexed

    def _read(self, name: Name) -> Record | None:
        try:
            record = records.read(self._state, name.file)
            if record is None or record.ended is not None or record.live(self._state):
                return record
            record = records.read(self._state, name.file) or record  # its writer may have finished since
        except Problem as problem:
            to_stderr(message(str(problem)))
            return None
        if record.exit_code is not None:
            return record.interrupted()
        if name.job_id in self._killed:
            return record.interrupted()._replace(status=Status.Failed.name, reason=KILLED)
        return record.interrupted()._replace(status=UNKNOWN, reason=NOT_STORED)

    @cached_property
    def _killed(self) -> set[int]:
        return {ledger.job_id for ledger in dead_ledgers(self._state)}

    def _merge(self, parts: dict[str, Record]) -> Record:
        first = next(iter(parts.values()))
        job = main = parts.get(records.PRIMARY_PART, first)  # the primary step's result is the job's
        if main.status == COMPLETED and (main is parts.get(records.EXTERN_PART) or main.reason == NOT_SEEN):
            job = main._replace(status=UNKNOWN, exit_code=None, crane_exit_code=None, reason=NOT_SEEN)
        shifted = [(part, _shift(part, first)) for part in parts.values()]
        ended = main.ended and max(first.started, *(p.ended + by for p, by in shifted if p.ended is not None))
        if any(part.live(self._state) for part in parts.values()):
            job, ended = main._replace(status=RUNNING, exit_code=None, crane_exit_code=None), None
        entries = (entry._replace(started=entry.started + by) for p, by in shifted for entry in p.entries)
        return job._replace(
            **{key: getattr(first, key) for key in ("name", "user", "started", "writer", "booted")},
            ended=ended,
            cpu_seconds=main.cpu_seconds if first.cpu_seconds is None else first.cpu_seconds,
            max_memory=main.max_memory if first.max_memory is None else first.max_memory,
            drained=any(part.drained for part in parts.values()),
            entries=tuple(sorted(entries, key=lambda entry: entry.started)),
            omitted=sum(part.omitted for part in parts.values()),
        )


def _shift(part: Record, first: Record) -> float:
    """Returns what brings a part's times to the clock of the job's first, if the clock was set between them."""
    if part.booted is None or first.booted is None or abs(shift := first.booted - part.booted) < 0.001:
        return 0.0
    return shift if records.boot_of(part) == records.boot_of(first) else 0.0
