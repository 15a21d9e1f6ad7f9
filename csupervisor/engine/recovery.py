"""The ledger of a supervisor that was killed: taking it over, and undoing its entries in order.

Nothing here goes by pid. A cgroup is touched only if it is the very one that was written down, and a
process outside one only if it has the dead supervisor's mark.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import NamedTuple

import cgroup
from cgroup import Cgroup, CgroupError

from ..procs import base, helper
from ..procs.outside import Outside
from ..procs.reaper import Reaper
from ..procs.scopes import CgroupScope, Scope
from ..procs.syslog import Syslog
from ..rules.errors import Problem
from ..rules.events import Observer, Observers
from ..rules.outcome import Code, failure
from ..rules.report import JobEnd, as_json
from ..rules.spec import EXTERN, Inherited, JobSpec, User
from ..rules.text import message
from ..store.ledger import Head, Ledger, dead_ledgers
from ..store.records import NOT_SEEN, WHOLE_JOB, Recorder, main_record
from ..store.state import State
from .context import Context
from .devices import of_others
from .epilogs import CrunEpilog, CtldEpilog, Epilog, StepEpilogs, TaskEpilogs
from .locks import holding_the_node, wait_for_steps
from .owed import DeadOwner, Entry, File, JobCgroup, JobProcesses, Order, RunningHook, Scratch, settle
from .private import Holder, PrivateRoot, resume_removals
from .streams import append_as
from .trial import Trial

EPILOGS = (TaskEpilogs, StepEpilogs, CrunEpilog, Epilog, CtldEpilog)
ENGINE_KINDS = (RunningHook, *EPILOGS, Scratch, Holder, PrivateRoot, File)
LOST = failure(Code.TERMINATED, "its supervisor was killed")

NodeOf = Callable[[Head], Observer | None]  # gives what hears of a job's drains, or None to leave it alone


class Recovery(NamedTuple):
    reaper: Reaper
    state: State
    inherited: Inherited
    log: Observer
    home: Cgroup | None = None  # for hooks outside the job
    kinds: Sequence[type[Entry]] = ENGINE_KINDS

    async def run(self, node_of: NodeOf, only_job: int | None = None) -> list[bool]:
        """Returns, for each dead supervisor that it took on, whether all that it owed has been done."""
        results, tried = [], set[int]()
        try:
            resume_removals(self.reaper, Outside(self.reaper, self.home, None, ()), self.state)
        except Problem as problem:
            self.log.notice(f"cannot go on removing earlier jobs' private directories: {problem}")

        def wanted(job_id: int | None) -> list[tuple[Ledger, Head | None]]:
            dead = (ledger for ledger in dead_ledgers(self.state, job_id) if ledger.owner not in tried)
            return [(ledger, head) for ledger in dead if not (head := self._head(ledger)) or node_of(head)]

        # Jobs that arrive meanwhile take these for live, and must still wait for their Epilogs.
        at_first = [ledger for ledger, _ in wanted(only_job)]
        holders = [one.job_id for one in at_first if (epilog := one.get(Epilog)) and epilog.holds_node]
        with holding_the_node(self.state, holders[0], self.log) if holders else nullcontext():
            for job_id in sorted({ledger.job_id for ledger in at_first}):
                while dead := wanted(job_id):
                    ledger, head = min(dead, key=lambda pair: _turn_of(*pair))
                    owns_job = head and head.step == EXTERN
                    if head and owns_job and await wait_for_steps(self.reaper, self.state, job_id, head.node):
                        continue  # some may have died meanwhile
                    tried.add(ledger.owner)
                    try:
                        results += await self._take(ledger, (head and node_of(head)) or self.log)
                    except (Problem, CgroupError, OSError) as problem:
                        self.log.notice(f"cannot recover job {job_id}: {problem}")
                        results.append(False)
        return results

    def _head(self, ledger: Ledger) -> Head | None:
        """Returns the ledger's head or, if that is lost and entries are not, what they tell."""
        if (head := ledger.get(Head)) or not (ledger.is_lost(Head) and ledger.keys()):
            return head
        nobody = JobSpec(ledger.job_id, "", User("", 0, 0, ()), "", {})  # each list knows its own user
        epilog = ledger.get(Epilog)
        return Head(nobody, "", (ledger.owner,), epilog.holds_node if epilog else None, {})

    async def _take(self, ledger: Ledger, node: Observer) -> list[bool]:
        """Returns nothing if another process has it, or if it owed nothing."""
        if not ledger.take_over():
            return []
        try:
            ledger.refresh().drop_blank_files(self.kinds)
            head = self._head(ledger)
            problems = await self._undo(ledger, head, node) if head else []
            if ledger.keys() or not (head or ledger.is_lost(Head)):
                problems += [*map(str, ledger.unreadable.values()), f"still owed: {ledger.still_owed()}"]
            else:
                for problem in ledger.unreadable.values():
                    self.log.notice(f"{problem}; it is removed")
                ledger.close()
        finally:
            ledger.unlock()
        if problems:
            raise Problem("; ".join(problems))
        return [True] if head else []

    async def _undo(self, ledger: Ledger, head: Head, node: Observer) -> list[str]:
        """Returns what went wrong. One entry's trouble costs no other."""
        observer: Observer
        if head.trial:
            recorder, observer = Recorder.begin(None, head.job, WHOLE_JOB, self.log), Trial().beside(self.log)
        else:
            recorder = Recorder.resume(self.state, head.record, head.job, self.log)
            observer = Observers(self.log, recorder, Syslog(head.job.id), node)
        same_boot = head.boot == self.state.owner.boot
        scope = self._scope(head) if same_boot else Scope(self.reaper)
        await helper.dismiss()  # making the spare parent may take a cgroup in which we are alone
        with base.spare_parent(head.spare_parent, self.home) as spare_parent:
            others = of_others(self.reaper, head.job.devices, head.node, self.log) if head.node else None
            outside = Outside(self.reaper, self.home, spare_parent, head.denied, others)
            context = Context(self.reaper, observer, ledger, outside, self.inherited)
            entries = [JobProcesses(), _LastWords(), JobCgroup(scope, head if same_boot else None)]
            entries += [*ledger.entries(self.kinds), *(File(*file) for file in head.files)]
            dead = DeadOwner(context, head, scope, same_boot, {}, self._end_of(head))
            for entry in entries:
                entry.reopen(dead)
            observer.notice(f"recovering job {head.job.id}: {LOST.reason}")
            with ledger.if_possible():
                ledger.put(replace(head, owners=(*head.owners, self.state.owner.id)), durable=True)
            usage, errors = dead.usage(), list[BaseException | None]()
            for order in Order:
                undoing = (settle(context, entry) for entry in entries if order is entry.ORDER)
                errors += await asyncio.gather(*undoing, return_exceptions=True)
        if head.step == EXTERN:
            observer.job_ended(as_json(head.job, dead.end._replace(usage=usage)))
        recorder.finish(LOST, usage)
        recorder.file_away()
        return list(dict.fromkeys(str(error) for error in errors if error))

    def _end_of(self, head: Head) -> JobEnd:
        """Returns the job's end as `show` will have it. Its main step may have finished before the death."""
        lost = JobEnd(LOST.status.name, reason=LOST.reason)
        with suppress(Problem):
            if head.step == EXTERN and (main := main_record(self.state, head.record)) and main.ended:
                if main.reason == NOT_SEEN:
                    return JobEnd(reason=NOT_SEEN)
                if main.reason != LOST.reason:  # or its end is only the time of its recovery
                    return JobEnd(main.status, main.exit_code, main.reason, main.ended - main.started)
        return lost

    def _scope(self, head: Head) -> Scope:
        """Returns as much of its cgroup as is the one written down. A kill in mid-removal leaves some hierarchies."""
        inodes = dict(zip(dict.fromkeys(head.cgroup.values()), head.inodes, strict=False))
        same = {at for at, inode in inodes.items() if cgroup.reopen({"": at}).inode() == inode}
        ours = {controller: at for controller, at in head.cgroup.items() if at in same}
        return CgroupScope(self.reaper, cgroup.reopen(ours), swept=True) if ours else Scope(self.reaper)


def _turn_of(ledger: Ledger, head: Head | None) -> tuple[bool, bool]:
    """A job's steps come before the job. Release 0.1.0 stored no step id, and its Epilog apart."""
    return bool(head and head.step == EXTERN), bool(ledger.keys(Epilog))


class _LastWords(Entry):
    """The line that tells the user of a batch script why it has ended."""

    KIND, ORDER = "words", Order.LAST_WORDS

    def reopen(self, dead: DeadOwner) -> None:
        # After a reboot the job may be running elsewhere with the same file. An earlier recovery has told them.
        self._head = dead.head if dead.head.stderr and dead.same_boot and len(dead.head.owners) == 1 else None

    async def undo(self, context: Context) -> None:
        if head := self._head:
            words = message(f"step {head.job.id}.{head.step}: {LOST.reason}")
            await append_as(context, head.job.user, head.stderr, words)
