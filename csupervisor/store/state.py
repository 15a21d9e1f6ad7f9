"""The state directory, as one process has opened it."""

import os
from collections.abc import Callable, Mapping

from ..rules.spec import Owner
from .directory import Directory
from .overflow import Overflowing

OVERFLOWING = ("owed", "epilogs")  # without these, epilogs would be lost or not be waited for


def state_path(option: str | None, env: Mapping[str, str]) -> str:
    if chosen := option or env.get("CSUPERVISOR_STATE_DIR"):
        return os.path.abspath(chosen)
    if os.geteuid() == 0:
        return "/var/lib/csupervisor"
    base = env.get("XDG_STATE_HOME", "")
    return os.path.join(base if os.path.isabs(base) else os.path.expanduser("~/.local/state"), "csupervisor")


class State(Directory):
    def __init__(
        self, path: str, owner: Owner, is_alive: Callable[[str], bool], *, overflows: bool = True
    ) -> None:
        """`owner` owns the files that we write. `is_alive` judges the `Owner.process` of any other."""
        super().__init__(path)
        self.owner, self.is_alive = owner, is_alive
        os.fstat(self.fd)  # one that cannot be used is refused now
        self._children |= {name: Overflowing(name, self, may_add=overflows) for name in OVERFLOWING}
