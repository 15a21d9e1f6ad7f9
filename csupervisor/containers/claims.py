"""What a worker is about to ask of the runtime, written down first, so that anyone can remove it later.

All that belongs to a claim bears its random token, so removing an old one never touches a requeued job.
"""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from cgroup import CgroupError

from ..procs.reaper import Reaper
from ..procs.scopes import CgroupScope
from ..procs.waiting import Backoff
from ..rules.errors import Problem
from ..rules.events import Observer
from ..store.state import State
from . import bindfs, cgroups, mounts
from .children import in_child
from .configs import CLAIM_LABEL
from .cri import CriError, Runtime

DIRECTORY = "containers"
BINDS = "/run/csupervisor/containers"
POD_STEP = 0
SETTLE_SECONDS = 2  # for the runtime to finish or undo a call whose caller has gone
REMOVAL_SECONDS = 10  # for each call, since an epilog or a report may be waiting


class Claim(NamedTuple):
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

    @property
    def name(self) -> str:
        return f"{self.job_id}.{self.step_id}-{self.token}"

    @property
    def binds(self) -> str:
        return f"{BINDS}/{self.name}"


class Claims(NamedTuple):
    """Those of this node."""

    state: State
    reaper: Reaper
    log: Observer

    def save(self, claim: Claim) -> None:
        self.state.child(DIRECTORY).write(claim.name, claim, durable=True)  # pods outlast a reboot

    def all(self, job_id: int | None = None) -> list[Claim]:
        """Containers come before pods."""
        if not self.state.modified(DIRECTORY):  # this node has never had a pod
            return []
        found, prefix = list[Claim](), "" if job_id is None else f"{job_id}."
        with self._noting_problems():
            directory = self.state.child(DIRECTORY)
            for name in directory.names():
                if name.startswith(prefix) and not name.endswith(".tmp"):
                    with self._noting_problems():
                        found += filter(None, [directory.read(name, Claim)])
        return sorted(found, key=lambda claim: claim.step_id == POD_STEP)

    @contextmanager
    def _noting_problems(self) -> Iterator[None]:
        try:
            yield
        except Problem as problem:
            self.log.notice(str(problem))

    def is_live(self, claim: Claim) -> bool:
        return self.state.is_alive(claim.owner)

    async def sweep(self, job_id: int | None = None, *, retry: bool = True) -> list[bool]:
        """Remove those whose owners have died and, with `retry`, those given up.

        Returns whether each has gone. A pod stays while a container runs in it.
        """
        claims = [claim for claim in self.all(job_id) if claim.owner or retry]
        busy = {claim.job_id for claim in claims if claim.step_id != POD_STEP and self.is_live(claim)}
        dead = [c for c in claims if not self.is_live(c) and (c.step_id != POD_STEP or c.job_id not in busy)]
        return [await self.release(claim) for claim in dead]

    async def release(self, claim: Claim) -> bool:
        """Remove it, or else give it up. Processes, mounts and cgroups go even if the runtime is out of reach."""
        try:
            if claim.parent:
                await self._remove(claim, claim.parent)
            for name in (claim.name, f"{claim.name}.tmp"):
                self.state.child(DIRECTORY).remove(name)
        except (Problem, CgroupError) as problem:
            what = "pod" if claim.step_id == POD_STEP else f"container of step {claim.step_id}"
            self.log.notice(f"job {claim.job_id}: cannot remove the {what} yet: {problem}")
            with self._noting_problems():
                self.save(claim._replace(owner="", calling=False))
            return False
        return True

    async def _remove(self, claim: Claim, parent: cgroups.Parent) -> None:
        await CgroupScope(self.reaper, parent.group).empty()
        if claim.calling:
            await asyncio.sleep(SETTLE_SECONDS)
        try:
            await _remove_from_runtime(claim)
        finally:
            if os.path.exists(claim.binds):
                await in_child(self.reaper, f"unmount what is in {claim.binds}", partial(_unmount, claim))
            await cgroups.remove(self.reaper, parent)


class Held:
    """A claim of our own, which is on disk from its first note."""

    def __init__(self, claims: Claims, job_id: int, step_id: int, runtime: Runtime) -> None:
        self._claims = claims
        self.claim = Claim(os.urandom(8).hex(), job_id, step_id, claims.state.owner.process, runtime)

    def note(self, **fields: Any) -> None:
        self.claim = self.claim._replace(**fields)
        self._claims.save(self.claim)

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Around calls that make something. It stays noted if they are cancelled or get no answer."""
        self.note(calling=True)
        try:
            yield
        except Problem as problem:
            self.claim = self.claim._replace(calling=isinstance(problem, CriError) and not problem.status)
            raise
        with suppress(Problem):  # which costs a recovery only a short wait
            self.note(calling=False)

    async def release(self) -> None:
        await self._claims.release(self.claim)


async def _remove_from_runtime(claim: Claim) -> None:
    runtime = claim.runtime._replace(timeout=REMOVAL_SECONDS)
    if claim.step_id == POD_STEP:
        listing, methods = "ListPodSandbox", ["StopPodSandbox", "RemovePodSandbox"]
    else:
        listing, methods = "ListContainers", ["RemoveContainer"]
    # It refuses while it is still busy with a start, or with the death of what we have just killed.
    async for _ in Backoff(REMOVAL_SECONDS, shortest=0.05, longest=1):
        found = await runtime.call(listing, filter={"label_selector": {CLAIM_LABEL: claim.token}})
        try:
            for item, method in product(found.items, methods):
                await runtime.call(method, id=item.id)
            return
        except CriError as error:
            if not error.status:
                raise
            refusal = error
    raise refusal


def _unmount(claim: Claim) -> None:
    if claim.bindfs_stage:
        bindfs.remove_stage(claim.bindfs_stage)
    mounts.unbind_all(claim.binds)
