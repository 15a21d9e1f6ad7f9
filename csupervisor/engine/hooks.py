"""Running a list of hook scripts.

A prolog list stops at its first failure, and a cancel stops it. An epilog list runs to its end. A script is
over when it exits; what it started lives on unless it timed out or was cancelled.
"""

import asyncio
import errno
import os
import signal
import stat
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from ..procs import marks
from ..procs.capture import Capture
from ..procs.containment import Attempts, Container, kill_all
from ..procs.launch import Launch
from ..procs.offload import call, first
from ..procs.reaper import Child, send
from ..rules import text
from ..rules.events import Activity
from ..rules.header import MAX_HEADER_BYTES, parse_header
from ..rules.hooks import GRACE_SECONDS, TRAITS, Header, Policy, Script, policy
from ..rules.outcome import CANCELLED, OK, Code, NotStarted, Outcome, Result, Stage, Stopped, failure
from ..rules.spec import User
from .context import Context

KEPT_LINES = 10
HEADER_SECONDS = 10
SAFE_ENV_BYTES = 120_000  # exec takes this much whatever the stack limit


class Setting:
    """As whom and where scripts run. `container` may change between one script and the next."""

    def __init__(
        self,
        user: User,
        cwd: str = "/",
        umask: int = 0o022,
        container: Container | None = None,
        step: int | None = None,
        task: int | None = None,
    ) -> None:
        self.user, self.cwd, self.umask, self.container = user, cwd, umask, container
        self.step, self.task = step, task

    def launch(self, mark: int = 0) -> Launch:
        launch = Launch(user=self.user, cwd=self.cwd, umask=self.umask, mark=mark)
        return self.container.place(launch) if self.container else launch


class Failure(NamedTuple):
    """The first script of a list whose failure fails the task or job."""

    activity: Activity
    outcome: Outcome

    def result(self, job_id: int) -> Result:
        return failure(Code.PROLOG, self.activity.reason(job_id))


def read_head(path: str) -> bytes:
    """A script's first bytes. One that cannot be read has no rules; running it tells what is wrong."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return b""
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return file.read(MAX_HEADER_BYTES)
    except (OSError, ValueError):
        return b""


class Runner:
    """Runs scripts for one step or job, reading each one's header once."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._headers: dict[Script, asyncio.Task[Header]] = {}

    async def run(
        self,
        scripts: Sequence[Script],
        setting: Setting,
        env: Callable[[Script], Mapping[str, str]],
        *,
        cancel: asyncio.Future[Any] | None = None,
        keep: int = 0,
        on_success: Callable[[Script, Capture], None] | None = None,
    ) -> Failure | None:
        """After a cancel the caller must not go on, whatever this returns."""
        failed = None
        for script in scripts:
            if script not in self._headers:
                self._headers[script] = asyncio.create_task(self._read_header(script, setting))
            header = self._headers[script]
            if not header.done():
                await first(header, cancel)
            async with self._context.reaper.hook_slots:
                if cancel and cancel.done():
                    break
                rules = policy(script, header.result())
                activity, outcome, capture = await self._run(
                    script, rules, setting, env(script), cancel, keep
                )
            if outcome == OK and on_success:
                on_success(script, capture)
            elif outcome not in (OK, CANCELLED) and rules.fails:
                failed = failed or Failure(activity, outcome)
                if TRAITS[script.hook].is_prolog:
                    break
        return failed

    async def _read_header(self, script: Script, setting: Setting) -> Header:
        if script.from_user:  # so it is not ours to open
            as_user = Launch(user=setting.user)
            try:
                head = await call(
                    self._context.reaper, lambda: read_head(script.path), as_user, HEADER_SECONDS
                )
            except OSError:
                head = b""
        else:
            head = read_head(script.path)
        header = parse_header(head)
        for number, fault in header.faults[:KEPT_LINES]:
            self._context.observer.notice(f"{script.path}:{number}: #CHOOK {fault}; it is ignored")
        return header

    async def _run(
        self,
        script: Script,
        rules: Policy,
        setting: Setting,
        env: Mapping[str, str],
        cancel: asyncio.Future[Any] | None,
        keep: int,
    ) -> tuple[Activity, Outcome, Capture]:
        context = self._context
        activity = Activity(script.hook, script.path, setting.user.name, setting.step, setting.task)
        activity.mark = marks.new_mark(in_job=setting.container is not None)
        context.observer.began(activity)
        ooms = setting.container.oom_kills() if setting.container else 0
        launch = setting.launch(activity.mark)._replace(argv=[script.path], env=env)
        outcome, capture = await self._attempt(activity, launch, rules.timeout, cancel, keep)
        # An epilog is owed even if its directory or cgroup is gone, or its prologs have overfilled its environment.
        placed = launch.join
        while not TRAITS[script.hook].is_prolog and (plainer := _plainer(launch, outcome)) != launch:
            launch = plainer
            outcome, capture = await self._attempt(activity, launch, rules.timeout, cancel, keep)

        if placed and not launch.join:  # so no cgroup will take what it has left
            await self._stop(capture.child, launch.mark)

        verdict = str(outcome)
        if outcome != OK and setting.container and setting.container.oom_kills() > ooms:
            verdict = f"out of memory ({verdict})"
        activity.end(text.printable(verdict), failed=outcome != OK)
        activity.output = text.lines(capture.tail, 300)[-KEPT_LINES:]
        activity.errors = text.lines(capture.error_tail, 300)[-KEPT_LINES:]
        if outcome not in (OK, CANCELLED):
            if _lacks_directory(outcome):  # the user's mistake, not the node's
                rules = rules._replace(drains=False)
            activity.effect = rules.effect(script.hook)
        context.observer.ended(activity)
        if activity.effect and rules.drains:
            context.observer.drain(activity.reason(context.ledger.job_id))
        return activity, outcome, capture

    async def _attempt(
        self,
        activity: Activity,
        launch: Launch,
        timeout: float,
        cancel: asyncio.Future[Any] | None,
        keep: int,
    ) -> tuple[Outcome, Capture]:
        capture = Capture(self._context.reaper, launch, keep)
        child = capture.child
        activity.pids = tuple(child.live)
        try:
            await first(child.ended, cancel, timeout=timeout or None)
            if child.ended.done():
                return child.ended.result(), capture
            outcome = CANCELLED if cancel and cancel.done() else Stopped(timeout)
            await self._stop(child, launch.mark)
            return outcome, capture
        finally:
            capture.finish()

    async def _stop(self, child: Child, mark: int) -> None:
        def family() -> set[int]:
            return marks.find(mark.__eq__, child.live)

        send(family(), signal.SIGTERM, signal.SIGCONT)
        async for _ in Attempts(GRACE_SECONDS):
            if not family():
                return
        if survivors := await kill_all(family):
            self._context.left_behind(marks.describe(survivors))


def _plainer(launch: Launch, outcome: Outcome) -> Launch:
    """The launch without what kept it from starting, where that can be done without."""
    if _lacks_directory(outcome):
        return launch._replace(cwd="/")
    if (
        isinstance(outcome, NotStarted)
        and outcome.stage is Stage.CGROUP
        and outcome.errno in (errno.ENOENT, errno.ENODEV)
    ):
        return launch._replace(join=())
    if isinstance(outcome, NotStarted) and outcome.errno == errno.E2BIG:
        smallest_first = sorted(launch.env.items(), key=lambda item: len(item[0]) + len(item[1]))
        totals = accumulate(len(os.fsencode(name + value)) + 10 for name, value in smallest_first)
        return launch._replace(env=dict(smallest_first[: sum(total < SAFE_ENV_BYTES for total in totals)]))
    return launch


def _lacks_directory(outcome: Outcome) -> bool:
    return isinstance(outcome, NotStarted) and outcome.stage is Stage.CHDIR
