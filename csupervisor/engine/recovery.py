"""Settling for a supervisor that was killed: end what it left, run the epilogs that it owed.

Nothing here goes by pid. A cgroup is touched only if it is the very one that was written down, and a
process outside one only if it wears the dead supervisor's mark.
"""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress

import cgroup
from cgroup import CgroupError, Usage

from ..procs import linux, marks
from ..procs.base import leave_base
from ..procs.containment import CgroupContainer, Container, kill_all
from ..procs.reaper import Reaper
from ..rules.directives import changed
from ..rules.environment import epilog_facts, task_hook_env
from ..rules.errors import Problem
from ..rules.events import Observer, Observers
from ..rules.hooks import Hook
from ..rules.outcome import Code, failure
from ..store import ledger as books
from ..store.ledger import HEAD, RUNNING, Debt, Head, Ledger, Running, TaskDebt
from ..store.records import Recorder
from ..store.state import State
from .context import Context
from .debts import pay
from .hooks import Runner, Setting

LOST = failure(Code.TERMINATED, "its supervisor was killed")


async def recover(
    reaper: Reaper, state: State, observer: Observer, wanted: Callable[[Head], bool] | None = None
) -> tuple[int, int]:
    """Returns how many supervisors were settled for, and how many could not be.

    Unless `wanted` chooses, a job under craned is left alone while any of its supervisors lives.
    """
    settled = stuck = 0
    for ledger in books.abandoned(state, observer):
        try:
            head = ledger.get(HEAD, Head)
            if head is None:  # its owner finished as we looked, or died before it had begun
                ledger.close()
            elif wanted(head) if wanted else not (head.under_craned and is_live(state, head)):
                await _Estate(reaper, state, observer, ledger, head).settle()
                settled += 1
        except (Problem, CgroupError) as problem:
            observer.notice(f"cannot recover job {ledger.job_id}: {problem}")
            stuck += 1
    return settled, stuck


def is_live(state: State, head: Head) -> bool:
    return head.job.id in books.census(state)[0]


class _Estate:
    def __init__(self, reaper: Reaper, state: State, observer: Observer, ledger: Ledger, head: Head) -> None:
        self._state, self._ledger, self._head = state, ledger, head
        self._recorder = Recorder.resume(state, head.record, head.job, observer)
        self._context = Context(reaper, Observers(observer, self._recorder, ledger), ledger)
        self._same_boot = head.boot == linux.boot_id()
        self._tree = Container(reaper)
        self._whole = True
        self._hooks = self._running_hooks()
        self._group = None
        if head.cgroup and self._same_boot:
            # A kill in the midst of removal leaves it in only some hierarchies.
            inodes = dict(zip(cgroup.reopen(head.cgroup).directories, head.inodes, strict=False))
            ours = {key: path for key, path in head.cgroup.items() if _inode(path) == inodes.get(path, 0)}
            self._group = cgroup.reopen(ours) if ours else None

    async def settle(self) -> None:
        context, ledger, head = self._context, self._ledger, self._head
        if self._holds_us():
            raise Problem("this process is a survivor of it; run `csupervisor recover` from outside")
        context.observer.notice(f"recovering job {head.job.id}: {LOST.reason}")
        await self._end_processes()
        ledger.try_put(HEAD, head._replace(families=(*head.families, marks.FAMILY)), durable=True)
        usage = self._group.usage() if self._group else Usage()
        if self._group and head.under_craned:  # craned is about to empty it, so epilogs run outside
            context.left_behind(await CgroupContainer(self._group).destroy())
            self._group = None
        for key in [*ledger.entries("step-"), *ledger.entries("crun-"), Hook.EPILOG, Hook.CTLD_EPILOG]:
            try:
                if debt := ledger.get(key, Debt):
                    await self._pay(key, debt, usage)
            except Problem as problem:  # the other lists are still owed
                context.observer.notice(str(problem))
                self._whole = False
        context.left_behind(await self._tree.destroy())
        if self._group:
            context.left_behind(await CgroupContainer(self._group).destroy())
        elif head.cgroup and self._same_boot and not head.inodes:
            with suppress(CgroupError):  # killed as it made it; a live job's would have children
                cgroup.reopen(head.cgroup).remove(recursive=False)
        if head.cgroup and self._same_boot and not head.under_craned:
            leave_base(cgroup.reopen(head.cgroup).parent.parent, vacated=head.vacated)
        for file in head.files:
            # Its user can touch a script, so that is known by name once no job has the id.
            if books.leftover(file.path) == (file,) or (
                file.path.endswith(".sh") and not is_live(self._state, head)
            ):
                with suppress(OSError):
                    os.unlink(file.path)
        self._recorder.finish(LOST, usage)
        self._recorder.prune()
        if not self._whole:
            raise Problem("some of its files could not be read")
        ledger.close()

    def _running_hooks(self) -> tuple[int, ...]:
        try:
            return (self._ledger.get(RUNNING, Running) or Running(())).marks
        except Problem as problem:
            self._context.observer.notice(str(problem))
            self._whole = False
            return ()

    def _is_theirs(self, mark: int) -> bool:
        in_job = any(marks.is_in_job(mark, family) for family in self._head.families)
        return self._same_boot and (in_job or mark in self._hooks)

    def _holds_us(self) -> bool:
        return self._is_theirs(marks.worn_by(os.getpid())) or bool(
            self._group and os.getpid() in self._group.pids()
        )

    async def _end_processes(self) -> None:
        if self._group:
            await kill_all(self._group.pids, self._group.kill)  # survivors are named when it is destroyed
        if survivors := await kill_all(lambda: marks.find(self._is_theirs, anywhere=True)):
            self._context.left_behind(marks.describe(survivors))

    def _container(self, paths: dict[str, str] | None, child: str = "") -> Container:
        """That cgroup, if it is still there to be joined."""
        if self._group and paths:
            group = cgroup.reopen(paths).child(child) if child else cgroup.reopen(paths)
            if len(group.inodes()) == len(group.directories):
                return CgroupContainer(group)
        return self._tree

    async def _pay(self, key: str, debt: Debt, usage: Usage) -> None:
        if key.startswith("step-"):
            keys = self._ledger.entries(f"task-{debt.step_id}-")
            tasks = {key: self._ledger.get(key, TaskDebt) for key in keys}
            runner = Runner(self._context)
            await asyncio.gather(*(self._pay_task(runner, debt, key, t) for key, t in tasks.items() if t))
            self._ledger.drop(key)
            return
        if key == Hook.EPILOG:
            debt = debt._replace(env={**epilog_facts(False, None, usage), **debt.env})
        await pay(
            self._context, self._state, key, debt, self._container(debt.cgroup) if debt.cgroup else None
        )

    async def _pay_task(self, runner: Runner, debt: Debt, key: str, task: TaskDebt) -> None:
        container = self._container(debt.cgroup, f"task_{task.task_id}")
        setting = Setting(debt.user, debt.cwd, debt.umask, container, debt.step_id, task.task_id)
        env = changed(debt.env, task.changes)
        await runner.run(
            debt.scripts, setting, lambda script: task_hook_env(self._head.job, script.hook, env)
        )
        self._ledger.drop(key)


def _inode(path: str) -> int | None:
    with suppress(OSError):
        return os.stat(path).st_ino
    return None
