"""Where hooks run when they are not inside their job."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from copy import copy
from itertools import count

import cgroup
from cgroup import Cgroup, CgroupError, Limits, bpf

from ..rules.verdict import SPARE_MEMORY
from .launch import Launch
from .reaper import Reaper
from .scopes import CgroupScope, Scope

MOST_SPARE_CGROUPS = 8  # at once

OthersDevices = Callable[[], Awaitable[Sequence[bpf.Device]]]


class Outside(Scope):
    """This scope is not the job's: what a hook leaves here lives on."""

    has_all_devices = True

    def __init__(
        self,
        reaper: Reaper,
        home: Cgroup | None,
        spare_parent: Cgroup | None,
        denied: Sequence[bpf.Device],
        others_devices: OthersDevices | None = None,
    ) -> None:
        """Hooks run in `home`, or else beside us. Spare cgroups go in `spare_parent`, without `denied` devices.

        `others_devices` finds more to deny, for a job whose own rules went with its cgroup.
        """
        super().__init__(reaper)
        self.home, self.spare_parent, self.denied = home, spare_parent, tuple(denied)
        self._others_devices = others_devices
        self._serials, self._room = count(), asyncio.Semaphore(MOST_SPARE_CGROUPS)

    def without(self, devices: Sequence[bpf.Device]) -> "Outside":
        """Returns it for a step whose spare cgroups lack these too."""
        narrower = copy(self)
        narrower.denied = (*self.denied, *devices)
        return narrower

    def place(self, launch: Launch) -> Launch:
        return launch._replace(join=self.home.join_files() if self.home else ())

    @asynccontextmanager
    async def spare_cgroup(
        self, task: Scope | None, left_behind: Callable[[str], None]
    ) -> AsyncIterator[Scope]:
        """Lend one of a task's epilogs a little memory outside the job, with the task's devices."""
        async with self._room:
            scope = Scope(self._reaper)
            scope.has_all_devices = True
            with suppress(CgroupError):  # an epilog is owed even where no cgroup can be made
                scope = await self._make_spare(self.spare_parent, task) if self.spare_parent else scope
            try:
                yield scope
            finally:
                left_behind(await scope.destroy())

    async def _make_spare(self, parent: Cgroup, task: Scope | None) -> Scope:
        group = parent.child(f"epilog_{self._reaper.marks.owner:x}_{next(self._serials)}")
        # On v1 it joins the task's devices cgroup, for as long as there is one.
        devices = task.group.paths.get("devices") if task and task.group and not task.lost else None
        denied: Sequence[bpf.Device] = ()
        if not devices and group.has_devices():
            denied = (*self.denied, *(await self._others_devices() if self._others_devices else ()))
        parent.create(exist_ok=True)  # in the devices hierarchy, nothing else needs it
        group.create()
        try:
            group.limit(Limits(memory=SPARE_MEMORY, memory_and_swap=SPARE_MEMORY))
            if denied:
                group.deny(denied)
        except CgroupError:
            group.remove()
            raise
        beside = cgroup.reopen({"devices": devices}) if devices else None
        scope = CgroupScope(self._reaper, group, beside=beside, swept=bool(beside))
        scope.has_all_devices = not (beside or denied)
        return scope

    def spare_cgroups_of(self, owners: Sequence[int]) -> list[Scope]:
        """Returns the spare cgroups that killed supervisors have left."""
        prefixes = tuple(f"epilog_{owner:x}_" for owner in owners)
        children = self.spare_parent.children() if self.spare_parent else {}
        return [CgroupScope(self._reaper, children[name]) for name in children if name.startswith(prefixes)]
