"""Totals since the state directory was made, for `csupervisor metrics`. Pruning does not touch them.

A process adds to the first file `counters/<n>.lines` that no other is adding to, so none ever waits. It
appends that file's new totals as a line, so that with no sync a power cut loses only the newest. The totals are
the sum of each file's last whole line, and of the files `<n>.json` of release 0.2.0.
"""

import re
from bisect import bisect_left
from collections import Counter
from contextlib import suppress
from itertools import zip_longest
from typing import NamedTuple

from ..rules.errors import Problem
from .directory import Blank, Damaged, Directory, decode, encode

BUCKET_SECONDS = (0.01, 0.05, 0.1, 0.5, 1, 5, 10, 30, 60, 300)
USER_SCRIPT, OTHER_SCRIPT = "user", "other"
MAX_FILES, MAX_FILE_BYTES = 256, 256 << 10
TAIL_BYTES = 8 << 10  # in which the last line nearly always lies
MAX_SCRIPTS = 200  # in one file; any more count as OTHER_SCRIPT


class Runs(NamedTuple):
    """Of one script as one hook."""

    hook: str
    script: str
    failures: int
    microseconds: int
    buckets: tuple[int, ...]  # runs up to each of BUCKET_SECONDS and above the one before; then the rest


class Stored(NamedTuple):
    runs: tuple[Runs, ...] = ()
    jobs: dict[str, int] = {}  # noqa: RUF012 (never changed)
    drains: int = 0


class Counters:
    def __init__(self) -> None:
        self.runs: dict[tuple[str, str], Runs] = {}
        self.jobs: Counter[str] = Counter()  # by status
        self.drains = 0

    def count_run(self, hook: str, script: str, seconds: float, *, failed: bool) -> None:
        buckets = (0,) * bisect_left(BUCKET_SECONDS, seconds) + (1,)
        self._add_runs(Runs(hook, script, int(failed), round(seconds * 1e6), buckets))

    def add(self, stored: Stored) -> None:
        for runs in stored.runs:
            self._add_runs(runs)
        self.jobs.update(stored.jobs)
        self.drains += stored.drains

    def _add_runs(self, new: Runs) -> None:
        old = self.runs.get((new.hook, new.script)) or Runs(new.hook, new.script, 0, 0, ())
        self.runs[new.hook, new.script] = old._replace(
            failures=old.failures + new.failures,
            microseconds=old.microseconds + new.microseconds,
            buckets=tuple(map(sum, zip_longest(old.buckets, new.buckets, fillvalue=0))),
        )

    def flush(self, state: Directory) -> None:
        """Move these counts to the stored totals. After a Problem they are still here."""
        if not (self.runs or self.jobs or self.drains):
            return
        directory = state.child("counters")
        for number in range(MAX_FILES):
            with directory.locked(f"{number}.lock") as held:
                if not held:
                    continue
                try:
                    stored, size = _read(directory, file := f"{number}.lines")
                except Problem:  # it is kept, and `totals` names it
                    continue
                line = encode(self._added_to(stored))
                if size < MAX_FILE_BYTES:
                    directory.append(file, b"\n" + line)
                else:
                    directory.write_bytes(file, line, durable=True)
                self.runs, self.jobs, self.drains = {}, Counter(), 0
                return

    def _added_to(self, stored: Stored) -> Stored:
        total = Counters()
        total.add(stored)
        for key, runs in self.runs.items():
            fits = key in total.runs or len(total.runs) < MAX_SCRIPTS
            total._add_runs(runs if fits else runs._replace(script=OTHER_SCRIPT))
        return Stored(tuple(total.runs.values()), dict(total.jobs + self.jobs), total.drains + self.drains)


def _read(directory: Directory, file: str) -> tuple[Stored, int]:
    """Returns the file's totals and its size."""
    found = directory.status(file)
    if found and (start := found.st_size - TAIL_BYTES) > 0:
        _, newline, last = (directory.read_bytes(file, start) or b"").rpartition(b"\n")
        with suppress(Damaged):
            if newline:
                return decode(f"{directory.path}/{file}", last, Stored), found.st_size
    content = directory.read_bytes(file) or b""
    # A power cut can leave NULs in place of a line and of the newline before it.
    first, *appended = re.split(b"[\n\0]+", content) if file.endswith(".lines") else [content]
    for line in reversed(appended):
        with suppress(Damaged):  # torn by a full disk or a power cut
            return decode(f"{directory.path}/{file}", line, Stored), len(content)
    with suppress(Blank):
        return decode(f"{directory.path}/{file}", first, Stored), len(content)
    return Stored(), len(content)


def totals(state: Directory) -> tuple[Counters, list[Problem]]:
    """Returns the sum of the files that can be read, and what is wrong with the others."""
    total, problems, directory = Counters(), [], state.child("counters")
    for file in directory.names():
        try:
            if re.fullmatch(r"[0-9]+\.(lines|json)", file):
                total.add(_read(directory, file)[0])
        except Problem as problem:
            problems.append(problem)
    return total, problems
