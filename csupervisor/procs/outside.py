"""Where hooks run when they are not inside their job."""

import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import count

import cgroup
from cgroup import Cgroup, CgroupError, Limits, bpf

from ..rules.verdict import ANNEX_MEMORY
from .launch import Launch
from .reaper import Reaper
from .scopes import CgroupScope, Scope


class Outside(Scope):
    """Not the job's: what a hook leaves here lives on."""

    has_all_devices = True

    def __init__(
        self,
        reaper: Reaper,
        home: Cgroup | None = None,
        annexes: Cgroup | None = None,
        denied: Sequence[bpf.Device] = (),
    ) -> None:
        """Hooks run in `home`, or else beside us. Annexes are made in `annexes`, and lack the `denied` devices."""
        super().__init__(reaper)
        self.home, self.annexes, self.denied = home, annexes, tuple(denied)
        self._serials = count()

    def place(self, launch: Launch) -> Launch:
        return launch._replace(join=self.home.join_files() if self.home else ())

    @asynccontextmanager
    async def annex(self, task: Scope | None, left_behind: Callable[[str], None]) -> AsyncIterator[Scope]:
        """A little memory outside the job, with the task's devices, for one of its epilogs."""
        scope = Scope(self._reaper)
        scope.has_all_devices = True
        with suppress(CgroupError):  # an epilog is owed even where no cgroup can be made
            scope = self._make_annex(task) or scope
        try:
            yield scope
        finally:
            left_behind(await scope.destroy())

    def _make_annex(self, task: Scope | None) -> Scope | None:
        if not self.annexes:
            return None
        group = self.annexes.child(f"epilog_{self._reaper.marks.owner:x}_{next(self._serials)}")
        devices = task.group.paths.get("devices") if task and task.group and not task.lost else None
        group.create()
        try:
            group.limit(Limits(memory=ANNEX_MEMORY, memory_and_swap=ANNEX_MEMORY))
            if self.denied:
                bpf.deny(group.directory, self.denied)
        except CgroupError:
            group.remove()
            raise
        beside = cgroup.reopen({"devices": devices}) if devices else None
        scope = CgroupScope(self._reaper, group, beside=beside, swept=bool(beside))
        scope.has_all_devices = not (beside or self.denied)
        return scope

    def annexes_of(self, owners: Sequence[int]) -> list[Scope]:
        """Those that killed supervisors have left."""
        prefixes = tuple(f"epilog_{owner:x}_" for owner in owners)
        with suppress(OSError):
            if parent := self.annexes:
                names = [name for name in os.listdir(parent.directory) if name.startswith(prefixes)]
                return [CgroupScope(self._reaper, parent.child(name)) for name in names]
        return []
