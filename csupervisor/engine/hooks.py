"""Running a list of hook scripts.

A prolog list stops at its first failure, and a cancel stops it. An epilog list runs to its end.
"""

from ..procs.ending import EndRequest
from ..rules.hooks import Script
from ..store.ledger import StartedProlog
from .context import Context
from .scripts import HookList, PassedOver, Reader
from .turn import Failure, Obey, Turn


class Runner:
    """Runs scripts for one step or job."""

    def __init__(self, context: Context) -> None:
        self.context, self.reader = context, Reader(context)
        self.latest: Turn | None = None
        self.drains: list[str] = []  # the reason of each script that has drained the node

    async def run(self, hooks: HookList, request: EndRequest | None, obey: Obey | None) -> Failure | None:
        """Once `request` has an ending the caller must not go on, whatever this returns."""
        failed = None
        for script in hooks.scripts:
            this = await self._run_script(script, hooks, request, obey)
            failed = failed or this
            if (failed and script.is_prolog) or (request and request.ending.done()):
                break
        return failed

    async def _run_script(
        self, script: Script, hooks: HookList, request: EndRequest | None, obey: Obey | None
    ) -> Failure | None:
        """A script that is changed as it is about to start has a new turn, under its new rules."""
        reaper, cancel = self.context.reaper, request.ending if request else None
        while not isinstance(reading := await self.reader.read(script, hooks, cancel), PassedOver):
            turn = Turn(self.reader, script, reading, hooks, request)
            async with reaper.hook_slots:
                await reaper.turn_to_fork()
                if (cancel and cancel.done()) or self._has_nothing_to_undo(script, turn.rules.undoes, hooks):
                    break
                self.latest = turn
                failed = await turn.take(obey)
            self.drains += turn.drains
            if not turn.was_changed:
                return failed
        return None

    def _has_nothing_to_undo(self, script: Script, names: tuple[str, ...], hooks: HookList) -> bool:
        notes = map(StartedProlog, names)
        if not (names and hooks.prologs_noted) or any(map(self.context.ledger.has, notes)):
            return False
        why = f"the Prolog {' or '.join(names)} was not started for this job"
        self.context.observer.notice(f"{script.hook} {script.path} is passed over: {why}")
        return True
