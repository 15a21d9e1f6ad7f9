"""The last drains that cranectld took from us, for `csupervisor node`. Only their one sender writes here."""

import time
from typing import NamedTuple

from .directory import Directory
from .records import next_order
from .state import State

FILE = "sent-drains.json"
MAX_DRAINS = 10


class Sent(NamedTuple):
    node: str
    reason: str
    time: float
    order: int  # as of records


class Stored(NamedTuple):
    drains: tuple[Sent, ...] = ()


def sent_drains(state: Directory) -> tuple[Sent, ...]:
    """Oldest first."""
    return (state.read(FILE, Stored) or Stored()).drains


def note_sent(state: State, node: str, reason: str) -> None:
    drains = (*sent_drains(state), Sent(node, reason, time.time(), next_order(state)))
    state.write(FILE, Stored(drains[-MAX_DRAINS:]))
