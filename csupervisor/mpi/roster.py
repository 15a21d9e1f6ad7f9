"""Where each of this node's ranks stands with MPI, and when that means that the step cannot finish.

The others would wait for ever for a rank that has aborted, that has died between MPI_Init and MPI_Finalize, or
that has gone without an MPI_Init which they are in. A step none of whose tasks use MPI ends like any other.
"""

from collections import Counter

from ..rules.outcome import Code, Result, Status, failure
from ..rules.text import printable
from .layout import Layout

MAX_WORDS = 200  # of a rank's own, in a reason


def _cut_short(code: int, reason: str) -> Result:
    """A step that was cut short never counts as a success."""
    status = code & 0xFF or 1
    return Result(Status.Failed, status, status, reason)


class Roster:
    """Each method returns the step's result, if the step must end."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.inits: Counter[int] = Counter()  # a script may run several programs, one after another
        self._inside: set[int] = set()
        self._absent: tuple[int, int] | None = None

    def initialized(self, rank: int) -> Result | None:
        self.inits[rank] += 1
        self._inside.add(rank)
        return self._waits_in_vain(rank)

    def finalized(self, rank: int) -> None:
        self._inside.discard(rank)

    def aborted(self, rank: int, code: int, words: bytes) -> Result:
        said = f": {printable(words, MAX_WORDS)}" if words else ""
        return _cut_short(code, f"{self._layout.describe(rank)} called MPI_Abort with code {code}{said}")

    def misbehaved(self, rank: int, what: str) -> Result:
        return failure(Code.MPI, f"{self._layout.describe(rank)} {what}")

    def exited(self, rank: int, own: Result) -> Result | None:
        who, succeeded = self._layout.describe(rank), own.status is Status.Completed
        if rank in self._inside:
            if succeeded:
                return _cut_short(0, f"{who} ended before MPI_Finalize: exited 0")
            return own._replace(reason=f"{who} ended before MPI_Finalize: {own.reason}")
        if not succeeded and not self.inits[rank]:
            return own._replace(reason=f"{who} ended before MPI_Init: {own.reason}")
        return None

    def left(self, rank: int, inits: int) -> Result | None:
        """A rank of any node has gone, with fewer initializations than any before it."""
        self._absent = rank, inits
        return next(filter(None, map(self._waits_in_vain, self._inside)), None)

    def _waits_in_vain(self, rank: int) -> Result | None:
        if not self._absent or self.inits[rank] <= self._absent[1]:
            return None
        absent = self._layout.describe(self._absent[0])
        return _cut_short(0, f"{absent} ended without the MPI_Init that other ranks have called")
