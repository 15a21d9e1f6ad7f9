"""What every part of the engine works with."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from ..procs import linux, marks
from ..procs.reaper import Reaper
from ..rules.events import Observer
from ..rules.spec import Owner
from ..store.ledger import Ledger
from ..store.state import State, state_path


def open_state(option: str | None, env: Mapping[str, str]) -> State:
    owner = Owner(marks.FAMILY, linux.process_identity(os.getpid()), linux.boot_id())
    return State(state_path(option, env), owner, linux.is_alive)


class Context(NamedTuple):
    reaper: Reaper
    observer: Observer
    ledger: Ledger

    def left_behind(self, survivors: str) -> None:
        """Drain the node if a clean-up named anything."""
        if survivors:
            self.observer.drain(f"job {self.ledger.job_id} left behind: {survivors}")
