"""What a worker is about to ask of the runtime, written down first, so that anyone can remove it later.

All that belongs to a claim bears its random token, so removing an old one never touches a requeued job.
A claim that cannot be removed must not keep its job from ending. It leaves the ledger for `containers/`,
where release 0.2.0 kept them all.
"""

import asyncio
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import product
from typing import Any

from cgroup import CgroupError

from ..engine.context import Context
from ..engine.owed import Entry, Order
from ..procs.reaper import Reaper
from ..procs.scopes import CgroupScope
from ..procs.waiting import Backoff
from ..rules.errors import Problem
from ..rules.events import Observer
from ..rules.spec import EXTERN, StepSpec
from ..store.ledger import Ledger
from ..store.state import State
from . import bindfs, cgroups, mounts
from .children import in_child
from .configs import CLAIM_LABEL
from .cri import CriError, Runtime

SET_ASIDE = "containers"
BINDS = "/run/csupervisor/containers"
SETTLE_SECONDS = 2  # for the runtime to finish or undo a call whose caller has gone
REMOVAL_SECONDS = 10  # for each call, since an epilog or a report may be waiting


@dataclass
class Claim(Entry):
    """A step's container or, for the extern step, the job's pod."""

    KIND, ORDER, durable = "container", Order.CONTAINERS, True  # a runtime keeps them over a reboot
    token: str
    job_id: int
    step_id: int
    owner: str  # its process, or empty once a removal has failed
    runtime: Runtime
    parent: cgroups.Parent | None = None  # None until the runtime is asked to make something
    calling: bool = False  # the runtime may be at work on it
    bindfs_stage: str = ""
    # Of a pod, for the job's steps:
    pod_id: str = ""
    pod_config: str = ""  # in hexadecimal
    failure: str = ""

    @classmethod
    def new(cls, context: Context, step: StepSpec, runtime: Runtime) -> "Claim":
        return cls(os.urandom(8).hex(), step.job.id, step.id, state_of(context).owner.process, runtime)

    @property
    def name(self) -> str:
        return f"{self.job_id}.{self.step_id}-{self.token}"

    @property
    def binds(self) -> str:
        return f"{BINDS}/{self.name}"

    def note(self, ledger: Ledger, **fields: Any) -> None:
        vars(self).update(fields)
        ledger.put(self)

    @contextmanager
    def making(self, ledger: Ledger) -> Iterator[None]:
        """Calls in this block make something. That stays noted if they are cancelled or get no answer."""
        self.note(ledger, calling=True)
        try:
            yield
        except Problem as problem:
            self.calling = isinstance(problem, CriError) and not problem.status
            raise
        with suppress(Problem):  # which costs a recovery only a short wait
            self.note(ledger, calling=False)

    async def undo(self, context: Context) -> None:
        if not await self.release(context.reaper, context.observer) and not self.set_aside(state_of(context)):
            context.ledger.keep(self)

    async def release(self, reaper: Reaper, log: Observer) -> bool:
        """Returns whether it has gone. Processes, mounts and cgroups go even if the runtime is out of reach."""
        try:
            if self.parent:
                await self._remove(reaper, self.parent)
        except (Problem, CgroupError) as problem:
            what = "pod" if self.step_id == EXTERN else f"container of step {self.step_id}"
            log.notice(f"job {self.job_id}: cannot remove the {what} yet: {problem}")
            self.owner, self.calling = "", False
            return False
        return True

    def set_aside(self, state: State) -> bool:
        with suppress(Problem):  # it then stays where it is, for a later recovery
            state.child(SET_ASIDE).write(self.name, self, durable=True)
            return True
        return False

    async def _remove(self, reaper: Reaper, parent: cgroups.Parent) -> None:
        await CgroupScope(reaper, parent.group).empty()
        if self.calling:
            await asyncio.sleep(SETTLE_SECONDS)
        try:
            await self._remove_from_runtime()
        finally:
            if os.path.exists(self.binds):
                await in_child(reaper, f"unmount what is in {self.binds}", self._unmount)
            await cgroups.remove(reaper, parent)

    async def _remove_from_runtime(self) -> None:
        runtime = self.runtime._replace(timeout=REMOVAL_SECONDS)
        if self.step_id == EXTERN:
            listing, methods = "ListPodSandbox", ["StopPodSandbox", "RemovePodSandbox"]
        else:
            listing, methods = "ListContainers", ["RemoveContainer"]
        # It refuses while it is still busy with a start, or with the death of what we have just killed.
        async for _ in Backoff(REMOVAL_SECONDS, shortest=0.05, longest=1):
            found = await runtime.call(listing, filter={"label_selector": {CLAIM_LABEL: self.token}})
            try:
                for item, method in product(found.items, methods):
                    await runtime.call(method, id=item.id)
                return
            except CriError as error:
                if not error.status:
                    raise
                refusal = error
        raise refusal

    def _unmount(self) -> None:
        if self.bindfs_stage:
            bindfs.remove_stage(self.bindfs_stage)
        mounts.unbind_all(self.binds)


def state_of(context: Context) -> State:
    assert context.ledger.state, "no container runs without a ledger"
    return context.ledger.state


def set_aside(state: State, log: Observer) -> list[Claim]:
    """Returns the claims in `containers/`, with containers before pods."""
    found, directory = list[Claim](), state.child(SET_ASIDE)
    for name in (name for name in directory.names() if not name.endswith(".tmp")):
        try:
            found += filter(None, [directory.read(name, Claim)])
        except Problem as problem:
            log.notice(str(problem))
    return sorted(found, key=lambda claim: claim.step_id == EXTERN)


async def retry(state: State, reaper: Reaper, log: Observer, is_due: Callable[[Claim], bool]) -> list[bool]:
    """Release the claims in `containers/` that are due and have no live owner. Returns whether each has gone."""
    results = []
    for claim in filter(is_due, set_aside(state, log)):
        if not state.is_alive(claim.owner):
            results.append(gone := await claim.release(reaper, log))
            if not gone:
                claim.set_aside(state)
            for name in (claim.name, f"{claim.name}.tmp") if gone else ():
                state.child(SET_ASIDE).remove(name)
    return results
