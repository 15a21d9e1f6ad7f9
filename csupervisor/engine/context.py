"""What every part of the engine works with."""

from typing import NamedTuple

from ..procs.reaper import Reaper
from ..rules.events import Observer
from ..store.ledger import Ledger


class Context(NamedTuple):
    reaper: Reaper
    observer: Observer
    ledger: Ledger

    def left_behind(self, survivors: str) -> None:
        """Drain the node if a clean-up named anything."""
        if survivors:
            self.observer.drain(f"job {self.ledger.job_id} left behind: {survivors}")
