"""What every part of the engine works with."""

import socket
from collections.abc import Mapping
from typing import NamedTuple

from ..procs import linux, marks
from ..procs.outside import Outside
from ..procs.reaper import Reaper
from ..rules.events import Observer
from ..rules.spec import Inherited, Owner
from ..store.ledger import Ledger
from ..store.state import State, state_path


def open_state(
    option: str | None, env: Mapping[str, str], owner: Owner | None = None, *, overflows: bool = True
) -> State:
    return State(state_path(option, env), owner or marks.new_owner(), linux.is_alive, overflows=overflows)


class Context(NamedTuple):
    reaper: Reaper
    observer: Observer
    ledger: Ledger
    outside: Outside
    inherited: Inherited
    presence: socket.socket | None = None  # see `neighbours`

    @property
    def job_id(self) -> int:
        return self.ledger.job_id

    def left_behind(self, survivors: str) -> None:
        """Drain the node if a clean-up named anything."""
        if survivors:
            self.observer.drain(f"job {self.job_id} left behind: {survivors}")
