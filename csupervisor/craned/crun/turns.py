"""When a node of a wide step may send to cfored, whose queue towards crun all the step's nodes share.

The turns go by the wall clock, which is all that the nodes have in common. If their clocks disagree, the turns
fall at random, and the step as a whole still keeps to the rate.
"""

from typing import NamedTuple

from .outbox import MAX_MESSAGE_BYTES

GAP_SECONDS = 0.025  # for a message of the largest size
MOST_SHARERS = 32  # that need no turns: cfored takes a message from each of so many at once
SHORTEST_TURN_SECONDS = GAP_SECONDS / 8  # at 1 ms the real cfored drops messages


class Turns(NamedTuple):
    nodes: int
    here: int

    @property
    def _length(self) -> float:
        return max(GAP_SECONDS * MOST_SHARERS / self.nodes, SHORTEST_TURN_SECONDS)

    @property
    def round_seconds(self) -> float:
        return self._length * self.nodes

    @property
    def message_bytes(self) -> int:
        return int(MAX_MESSAGE_BYTES * self._length / GAP_SECONDS)

    def seconds_to_next(self, now: float) -> float:
        """It is at least half a turn away, so a timer that fires early does not give the same turn twice."""
        least = self._length / 2
        return (self.here * self._length - now - least) % self.round_seconds + least


def turns_for(nodes: int, here: int) -> Turns | None:
    return Turns(nodes, here) if nodes > MOST_SHARERS else None
