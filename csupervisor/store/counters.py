"""Totals since the state directory was made, for `csupervisor metrics`. Pruning does not touch them.

A process adds to the first file `counters/<n>.json` that no other is adding to, so none ever waits.
The totals are the sum of those files.
"""

import re
from bisect import bisect_left
from collections import Counter
from itertools import zip_longest
from typing import NamedTuple

from ..rules.errors import Problem
from .directory import Directory
from .locks import if_free

BUCKET_SECONDS = (0.01, 0.05, 0.1, 0.5, 1, 5, 10, 30, 60, 300)
USER_SCRIPT, OTHER_SCRIPT = "user", "other"
MAX_FILES = 256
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
            with if_free(directory, f"{number}.lock") as held:
                if held and (stored := _unless_damaged(directory, f"{number}.json")):
                    directory.write(f"{number}.json", self._added_to(stored))
                    self.runs, self.jobs, self.drains = {}, Counter(), 0
                    return

    def _added_to(self, stored: Stored) -> Stored:
        total = Counters()
        total.add(stored)
        for key, runs in self.runs.items():
            fits = key in total.runs or len(total.runs) < MAX_SCRIPTS
            total._add_runs(runs if fits else runs._replace(script=OTHER_SCRIPT))
        return Stored(tuple(total.runs.values()), dict(total.jobs + self.jobs), total.drains + self.drains)


def _unless_damaged(directory: Directory, file: str) -> Stored | None:
    try:
        return directory.read(file, Stored) or Stored()
    except Problem:  # it is kept, and `totals` names it
        return None


def totals(state: Directory) -> tuple[Counters, list[Problem]]:
    """The sum of the files that can be read, and what is wrong with the others."""
    total, problems, directory = Counters(), [], state.child("counters")
    for file in directory.names():
        try:
            if re.fullmatch(r"[0-9]+\.json", file):
                total.add(directory.read(file, Stored) or Stored())
        except Problem as problem:
            problems.append(problem)
    return total, problems
