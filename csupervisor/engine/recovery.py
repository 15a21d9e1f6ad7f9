"""The job of a supervisor that was killed: ending what it left, and running the epilogs that it owed.

Nothing here goes by pid. A cgroup is touched only if it is the very one that was written down, and a
process outside one only if it has the dead supervisor's mark.
"""

import asyncio
import os
import re
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack, suppress
from signal import SIGKILL
from typing import NamedTuple

import cgroup
from cgroup import Cgroup, CgroupError, Usage

from ..procs import marks
from ..procs.base import leave_base
from ..procs.ending import end, send
from ..procs.launch import Launch
from ..procs.outside import Outside
from ..procs.reaper import Reaper
from ..procs.scopes import CgroupScope, Scope
from ..procs.syslog import Syslog
from ..procs.waiting import first
from ..rules.directives import changed, unpack
from ..rules.environment import task_hook_env
from ..rules.errors import Problem
from ..rules.events import Observer, Observers
from ..rules.hooks import Hook, Script
from ..rules.lifecycle import Event
from ..rules.outcome import Code, Result, failure
from ..rules.spec import Inherited, Job, User
from ..rules.text import message
from ..store.ledger import (
    HEAD,
    RUNNING,
    Head,
    HookList,
    Ledger,
    OwedTask,
    Running,
    Scratch,
    leftover,
    others,
    task_key,
)
from ..store.records import Recorder
from ..store.state import State
from . import job as lifecycle
from . import scratch
from .context import Context
from .hooks import Runner, Setting
from .locks import end_running_hooks, holding_the_node
from .neighbours import MARKS
from .streams import output_file
from .task import LAST_WORDS_SECONDS

NOT_HOOKS = f"{HEAD}|{RUNNING}|{MARKS}"
LOST = failure(Code.TERMINATED, "its supervisor was killed")


def owes_epilog(ledger: Ledger) -> bool:
    return bool(ledger.keys_like(Hook.EPILOG))


class Recovery(NamedTuple):
    reaper: Reaper
    state: State
    inherited: Inherited
    log: Observer
    home: Cgroup | None = None  # for hooks outside the job

    async def run(
        self, node_of: Callable[[Head], Observer | None], job_id: int | None = None
    ) -> tuple[int, int]:
        """Returns how many supervisors were recovered, and how many could not be.

        `node_of` gives whatever hears of a job's drains, or None to leave the job alone.
        """
        recovered = stuck = 0
        dead = [ledger for ledger in others(self.state, self.log, job_id) if not ledger.is_live()]
        with ExitStack() as stack:
            # Jobs that arrive meanwhile take these for live, and must still wait for their Epilogs.
            for ledger in filter(owes_epilog, dead):
                if (head := self._head(ledger)) and head.under_craned and node_of(head):
                    stack.enter_context(holding_the_node(self.state, ledger.job_id, self.log))
                    break
            for ledger in sorted(dead, key=owes_epilog):  # a job's steps first
                # Chosen before it is locked: whoever finds it locked leaves it to us.
                node = node_of(head) if (head := self._head(ledger)) else self.log
                if not (node and ledger.take_over()):
                    continue
                try:
                    recovered += await self._recover(ledger, node)
                except (Problem, CgroupError) as problem:
                    self.log.notice(f"cannot recover job {ledger.job_id}: {problem}")
                    stuck += 1
                finally:
                    ledger.unlock()
        return recovered, stuck

    def is_live(self, job_id: int) -> bool:
        return any(ledger.is_live() for ledger in others(self.state, self.log, job_id))

    def _head(self, ledger: Ledger) -> Head | None:
        """If its file is gone and others are not, what those tell."""
        if (head := ledger.head()) or HEAD in ledger.unreadable or not ledger.all_keys():
            return head
        nobody = Job(ledger.job_id, "", User("", 0, 0, ()), "", {})  # each list knows its own user
        under_craned = bool((epilog := ledger.get(Hook.EPILOG, HookList)) and epilog.holds_node)
        return Head(nobody, self.state.owner.boot, (ledger.owner,), under_craned, cgroup={})

    async def _recover(self, ledger: Ledger, node: Observer) -> bool:
        if head := self._head(ledger):
            await _DeadJob(self, ledger, head, node).recover()
        elif not ledger.unreadable:  # its owner finished as we looked, or died before it had begun
            ledger.close()
            return False
        if ledger.unreadable:
            owed = ", ".join(key for key in ledger.all_keys() if not re.fullmatch(NOT_HOOKS, key))
            raise Problem(
                "; ".join([*map(str, ledger.unreadable.values()), f"still owed: {owed or 'nothing'}"])
            )
        return True


class _DeadJob(lifecycle.Door):
    def __init__(self, recovery: Recovery, ledger: Ledger, head: Head, node: Observer) -> None:
        self._recovery, self._ledger, self._head = recovery, ledger, head
        self._recorder = Recorder.resume(recovery.state, head.record, head.job, recovery.log)
        reaper, self._same_boot = recovery.reaper, head.boot == recovery.state.owner.boot
        annexes = cgroup.reopen(head.annexes) if head.annexes and self._same_boot else None
        outside = Outside(reaper, recovery.home, annexes, head.denied)
        observer = Observers(recovery.log, self._recorder, Syslog(head.job.id), node)
        self._context = Context(head.job.id, reaper, observer, ledger, outside, recovery.inherited)
        self._tree = Scope(reaper)
        self._lost: list[str] = []
        self._scope: CgroupScope | None = None
        if head.cgroup and self._same_boot:
            # A kill in the midst of removal leaves it in only some hierarchies.
            inodes = dict(zip(cgroup.reopen(head.cgroup).directories, head.inodes, strict=False))
            if ours := {
                k: at for k, at in head.cgroup.items() if cgroup.reopen({k: at}).inode() == inodes.get(at, 0)
            }:
                self._scope = CgroupScope(reaper, cgroup.reopen(ours), swept=head.under_craned)

    async def recover(self) -> None:
        ledger, head, owner = self._ledger, self._head, self._recovery.state.owner
        mark, running = marks.mark_of(os.getpid()), ledger.get(RUNNING, Running) or Running(())
        if (
            self._is_theirs(mark)
            or mark in running.marks
            or (self._scope and os.getpid() in self._scope.pids())
        ):
            raise Problem("this process is a survivor of it; run `csupervisor recover` from outside")
        self._context.observer.notice(f"recovering job {head.job.id}: {LOST.reason}")
        ledger.try_put(HEAD, head._replace(families=(*head.families, owner.id)), durable=True)
        hooks = {
            hook: found for hook in (Hook.EPILOG, Hook.CTLD_EPILOG) if (found := ledger.get(hook, HookList))
        }
        inside = {
            hook: self._within(found.cgroup) or self._tree for hook, found in hooks.items() if found.cgroup
        }
        job = lifecycle.Job(self._context, self, self._recorder, hooks, inside)
        async with job.life():
            job.tell(Event.RECOVER)
        self._recorder.prune()
        if self._lost:
            raise Problem(
                f"the epilogs of {', '.join(self._lost[:10])} were not run: the file that lists them is gone"
            )

    def recorded(self, result: Result) -> Result:
        return LOST

    def usage(self) -> Usage:
        extern = self._head.under_craned and not self._head.step  # its cgroup has only hooks and logins
        return self._scope.usage() if self._scope and not extern else Usage()

    def _is_theirs(self, mark: int) -> bool:
        return self._same_boot and any(marks.is_in_job(mark, owner) for owner in self._head.families)

    def _within(self, paths: dict[str, str] | None, *names: str) -> Scope | None:
        """That cgroup, if it is still there to be joined."""
        if not (self._scope and paths):
            return None
        scope = self._scope
        for name in (
            *os.path.relpath(cgroup.reopen(paths).directory, scope.group.directory).split("/"),
            *names,
        ):
            scope = scope.child(name)
        return None if scope.lost else scope

    async def end_steps(self) -> None:
        try:
            await self._end_steps()
        except Exception as error:  # the job goes on to its end, which must not close the ledger
            self._ledger.unreadable["steps"] = Problem(f"its steps were not cleared up: {error}")
            raise

    async def _end_steps(self) -> None:
        context, ledger = self._context, self._ledger
        if self._scope:
            self._scope.thaw()
            await self._scope.empty()  # survivors are named when it is destroyed
        for annex in context.outside.annexes_of(self._head.families):
            context.left_behind(await annex.destroy())
        context.left_behind(marks.describe(await end(lambda: marks.find_anywhere(self._is_theirs))))
        if self._same_boot:
            await end_running_hooks(context, ledger)
            await self._tell_user()
        runner = Runner(context)
        for step in ledger.keys_like("step-([0-9]+)"):
            if hooks := ledger.get(step[1], HookList):
                async with asyncio.TaskGroup() as tasks:
                    for task in ledger.keys_like(f"task-{step[2]}-([0-9]+)"):
                        tasks.create_task(self._run_task_epilogs(runner, hooks, int(step[2]), int(task[2])))
                ledger.drop(step[1])
        for task in ledger.keys_like("task-([0-9]+)-[0-9]+"):
            if f"step-{task[2]}" not in ledger.unreadable:
                ledger.drop(task[1])
                self._lost.append(task[1])
        for crun in ledger.keys_like("crun-[0-9]+"):
            if hooks := ledger.get(crun[1], HookList):
                await runner.run(hooks.scripts, Setting.of(hooks, None))
                ledger.drop(crun[1])
        for key in ledger.keys_like("scratch-[0-9]+"):
            if directory := ledger.get(key[1], Scratch):
                await scratch.remove(context, key[1], directory)

    async def _tell_user(self) -> None:
        """Not after a reboot, when the job may be running again elsewhere with the same file."""
        head, context = self._head, self._context
        if head.stderr and len(head.families) == 1:  # or an earlier recovery has done it
            launch = Launch(
                user=head.job.user,
                inherited=context.inherited,
                streams=(None, None, output_file(head.stderr, append=True)),
                preamble=[(2, message(f"step {head.job.id}.{head.step}: {LOST.reason}"))],
            )
            child = context.reaper.spawn(launch)
            await first(child.ended, timeout=LAST_WORDS_SECONDS)
            send(child.live, SIGKILL)

    async def _run_task_epilogs(self, runner: Runner, hooks: HookList, step_id: int, task_id: int) -> None:
        context, ledger, key = self._context, self._ledger, task_key(step_id, task_id)
        task = ledger.get(key, OwedTask) or OwedTask(task_id, {"CRANE_PROCID": str(task_id)})
        ledger.exports(key)  # only to find out; they are read again for each script, so as not to be held
        if problem := ledger.unreadable.get(key):
            context.observer.notice(f"{problem}; its epilogs run with what else is known, and it is removed")
        job = self._head.job._replace(user=hooks.user)

        def env(script: Script) -> dict[str, str]:
            return task_hook_env(
                job, script.hook, changed(hooks.env, task.changes | unpack(ledger.exports(key)))
            )

        async with AsyncExitStack() as stack:
            scope = self._within(hooks.cgroup, f"task_{task_id}") or await stack.enter_async_context(
                context.outside.annex(None, context.left_behind)
            )
            await runner.run(
                hooks.scripts, Setting(hooks.user, env, hooks.cwd, hooks.umask, scope, step_id, task_id)
            )
        ledger.drop(key)

    async def clean_up(self) -> None:
        context, head = self._context, self._head
        for scope in filter(None, (self._tree, self._scope)):
            context.left_behind(await scope.destroy())
        if head.cgroup and self._same_boot and not head.inodes:
            with suppress(CgroupError):  # killed as it made it; a live job's would have children
                cgroup.reopen(head.cgroup).remove(recursive=False)
        if self._same_boot and (base := head.base):
            leave_base(base, vacated=head.vacated)
        for file in head.files:
            reused = file.touchable and self._scope is None and self._recovery.is_live(head.job.id)
            if leftover(file.path, touchable=file.touchable) == (file,) or (file.touchable and not reused):
                with suppress(OSError):
                    os.unlink(file.path)
