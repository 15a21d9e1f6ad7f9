"""What the PMI and PMIx servers report to."""

from typing import Protocol


class Ranks(Protocol):
    def initialized(self, rank: int) -> None: ...

    def finalized(self, rank: int) -> None: ...

    def aborted(self, rank: int, code: int, words: bytes) -> None: ...

    def tried_to_spawn(self, rank: int, command: bytes) -> bool:
        """Returns whether to answer with an error. If not, the step is ending."""

    def logged(self, rank: int, words: bytes) -> bool:
        """Its library has words for the user. Returns False if they cannot be passed on."""

    def misbehaved(self, rank: int, what: str) -> None:
        """`what` continues a sentence about the rank."""

    def broken(self, reason: str) -> None:
        """The server cannot go on."""
