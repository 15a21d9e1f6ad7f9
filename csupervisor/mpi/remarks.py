"""Writing to a rank's stderr while it runs. A child does it, since the stream may block or be a user's file."""

import os
from contextlib import suppress

from ..procs.launch import File, Launch
from ..procs.reaper import Child, Reaper

MAX_REMARKS = 32  # of a step on one node
MAX_BYTES = 16 << 10  # of each
LAST_WORDS_SECONDS = 2


class Remarks:
    def __init__(self, reaper: Reaper) -> None:
        self._reaper = reaper
        self._launches: dict[int, Launch] = {}
        self._writers: dict[int, list[Child]] = {}
        self._said: set[bytes] = set()

    def open(self, rank: int, launch: Launch) -> None:
        """Keep a way to the stderr that `launch` has."""
        stderr = launch.streams[2]
        if isinstance(stderr, File):  # add to it; a FIFO may have lost its reader
            stderr = stderr._replace(flags=stderr.flags & ~os.O_TRUNC | os.O_NONBLOCK)
        elif stderr is not None:
            stderr = os.dup(stderr)
        streams = (None, None, stderr)
        self._launches[rank] = Launch(user=launch.user, inherited=launch.inherited, streams=streams)

    def say(self, rank: int, words: bytes) -> bool:
        """Returns False if it will not be written. What one of the node's ranks has said is not repeated."""
        fits = len(self._said) < MAX_REMARKS and len(words) <= MAX_BYTES
        if fits and words not in self._said and rank in self._launches:
            with suppress(OSError):
                writer = self._reaper.spawn(self._launches[rank]._replace(preamble=[(2, words)]))
                self._writers.setdefault(rank, []).append(writer)
                self._said.add(words)
        return words in self._said

    async def close(self, rank: int) -> None:
        if (launch := self._launches.pop(rank, None)) and isinstance(launch.streams[2], int):
            os.close(launch.streams[2])
        for writer in self._writers.pop(rank, ()):
            await writer.end_within(LAST_WORDS_SECONDS)
