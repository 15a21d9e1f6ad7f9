"""A hook's scripts, and reading them. They may be on a file system that does not answer, so a child does that."""

import asyncio
import errno
import math
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

from ..config import companions
from ..config.scripts import read_head, version_of, why_passed_over
from ..procs import helper, shortcuts
from ..procs.launch import Launch
from ..procs.offload import Cancel, NoAnswer, Seconds, call
from ..procs.scopes import Scope
from ..procs.spool import Spool
from ..procs.waiting import Backoff, race
from ..rules.environment import node_hook_env
from ..rules.header import MAX_HEADER_BYTES, parse_header
from ..rules.hooks import (
    DEFAULT_MAX_OUTPUT,
    NODE_HOOKS,
    ROOT_HOOKS,
    Header,
    Hook,
    HookConfig,
    Script,
    misplaced,
)
from ..rules.outcome import NotStarted, Outcome, Signalled, Stage, TimedOut
from ..rules.spec import JobSpec, User
from ..rules.verdict import NO_ROOM
from .context import Context

MOST_FAULTS = 10  # of one header, in the log

T = TypeVar("T")


@dataclass
class HookList:
    """A hook's scripts, and as whom and where they run."""

    scripts: tuple[Script, ...]
    env: Mapping[str, str]
    user: User
    cwd: str = "/"
    umask: int = 0o022
    cgroup: dict[str, str] | None = None  # that of `scope`; for a step, the parent of its tasks'
    serial: bool = False
    step_id: int | None = None
    holds_node: bool = False  # the next job's Prolog waits for it
    config_path: str = ""  # which has the globs that craned expanded, and a companion's directory beside it
    job_uid: int | None = None  # for node hooks, which are told of the user's other jobs
    max_output: int = DEFAULT_MAX_OUTPUT
    prologs_noted: bool = False  # the ledger has a note of each Prolog script that was started
    _: KW_ONLY
    scope: Scope | None = None  # None is outside the job; it may become that while the list runs
    task_id: int | None = None
    recovered: bool = False  # they are a task's, whose supervisor is dead
    spool: Spool = field(default_factory=Spool)  # for the stdout of scripts that give directives
    variables: Callable[[Script], Mapping[str, str]] | None = None  # in place of `env`

    def __post_init__(self) -> None:
        if self.step_id is not None:
            self.ids: tuple[int, ...] = (self.step_id,)  # as an entry of a ledger

    @classmethod
    def of_root(cls, hook: Hook, config: HookConfig, job: JobSpec, account: User, umask: int) -> "HookList":
        env, uid = node_hook_env(job, hook, account), job.user.uid if hook in NODE_HOOKS else None
        return cls(config.scripts(hook), env, account, "/", umask, job_uid=uid, max_output=config.max_output)

    async def wait_for_room(self, pauses: Backoff) -> None:
        if self.scope and self.task_id is not None:  # what the task left running may be what takes it
            await self.scope.empty()
        await pauses.pause()


class PassedOver(NamedTuple):
    why: str


# A script's rules; why it is not to be run; or why it could not be read.
Reading = Header | PassedOver | Outcome


def _rules_in(script: Script, config_path: str) -> Reading:
    if why := why_passed_over(script, config_path):
        return PassedOver(why)
    version = version_of(script.path)  # first, so that a change in between shows
    return parse_header(read_head(script.path))._replace(version=version)


def _rules_of_program(file: shortcuts.RegularFile) -> Reading | None:
    is_program = file.mode & 0o111
    return parse_header(file.head)._replace(version=(file.size, file.modified_ns)) if is_program else None


class PendingRead(NamedTuple):
    due: float  # its timeout, by the loop's clock
    cut_short: asyncio.Future[None]  # has that come now


class Reader:
    """Reads each script once, for one step or job."""

    def __init__(self, context: Context) -> None:
        self._reaper, self._observer, self._reading = context.reaper, context.observer, asyncio.Lock()
        self.context = context
        self.pending: PendingRead | None = None  # it stays after a timeout
        self._headers: dict[Script, Reading] = {}

    async def listed(self, hooks: HookList, cancel: Cancel) -> tuple[Script, ...]:
        """Returns the scripts with what its directory holds now in place of a companion."""
        if not (companion := next(filter(companions.is_companion, hooks.scripts), None)):
            return hooks.scripts
        listing = partial(companions.expanded, hooks.scripts, hooks.config_path)
        path = companions.directory(companion.hook, hooks.config_path)
        among = shortcuts.directory(path, partial(companions.scripts_among, companion, path))
        shortcut = among if hooks.scripts == (companion,) else None
        found = await self._ask(
            companion, hooks, lambda limit: helper.ask(self._reaper, listing, limit, cancel, shortcut)
        )
        if isinstance(found, tuple):
            return found
        directory = companion._replace(path=path)
        self._headers[directory] = found  # it then fails by name
        return tuple(directory if script is companion else script for script in hooks.scripts)

    async def read(self, script: Script, hooks: HookList, cancel: Cancel, *, again: bool = False) -> Reading:
        async with self._reading:
            if (known := self._headers.get(script)) and not again:
                return known
            reading: Reading = await self._ask(script, hooks, partial(self._look, script, hooks, cancel))
            if not isinstance(reading, NotStarted):  # the next task may find room for a child
                self._headers[script] = reading
        if reading != known:
            self._tell_of(script, reading)
        return reading

    async def _look(self, script: Script, hooks: HookList, cancel: Cancel, seconds: float | None) -> Reading:
        if script.from_user:  # theirs is not ours to open
            read = partial(read_head, script.path)
            return parse_header(await call(self._reaper, read, Launch(user=hooks.user), seconds, cancel))
        question = partial(_rules_in, script, hooks.config_path)
        shortcut = shortcuts.file(script.path, MAX_HEADER_BYTES, _rules_of_program)
        return await helper.ask(self._reaper, question, seconds, cancel, shortcut)

    def _tell_of(self, script: Script, reading: Reading) -> None:
        if isinstance(reading, PassedOver):
            self._observer.notice(f"{script.hook} {script.path} is passed over: {reading.why}")
        elif isinstance(reading, Header):
            for line, fault in reading.faults[:MOST_FAULTS]:
                self._observer.notice(f"{script.path}:{line}: #CHOOK {fault}; it is ignored")
            # One of root's may be both a Prolog and an Epilog, with rules for each.
            for fault in () if script.hook in ROOT_HOOKS else misplaced(script, reading).values():
                self._observer.notice(f"{script.path}: #CHOOK {fault}; it is ignored")

    async def _ask(
        self, script: Script, hooks: HookList, child: Callable[[Seconds], Coroutine[Any, Any, T]]
    ) -> T | Outcome:
        """Returns the answer of a child that has the script's timeout, or why there is none. Epilogs wait for room."""
        loop, pauses = asyncio.get_running_loop(), Backoff(shortest=0.05, longest=1)
        while True:
            self.pending = PendingRead(loop.time() + (script.timeout or math.inf), loop.create_future())
            found: T | Outcome | None
            try:
                with self._observer.waiting_for(f"{script.path} to be read"):
                    found = await race(child(script.timeout or None), self.pending.cut_short)
            except NoAnswer as error:
                # The likely cause is want of memory.
                was_killed = isinstance(error.outcome, Signalled) and not script.from_user
                found = NotStarted(Stage.FORK, "", errno.ENOMEM) if was_killed else error.outcome
            if found is None or isinstance(found, TimedOut):
                return TimedOut(script.timeout)
            self.pending = None
            if script.is_prolog or not (isinstance(found, NotStarted) and found.errno in NO_ROOM):
                return found
            await hooks.wait_for_room(pauses)
