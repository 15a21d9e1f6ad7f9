"""What the engine reports to a front door."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .hooks import Hook
from .outcome import CANCELLED, Outcome
from .text import printable


class Activity:
    """One run of a hook's script, or of a task if `hook` is None. Filled in when it ends."""

    def __init__(
        self, hook: Hook | None, script: str, user: str, step: int | None = None, task: int | None = None
    ) -> None:
        self.hook, self.script, self.user, self.step, self.task = hook, script, user, step, task
        self.started = time.time()
        self._clock = time.monotonic()
        self.from_user = False  # the script was named on a command line
        self.over_limits = False  # the job's limits account for its failure
        self.seconds: float | None = None
        self.outcome: Outcome | None = None
        self.verdict = "running"
        self.failed = False
        self.effect = ""
        self.output: list[str] = []  # the last lines of both streams
        self.errors: list[str] = []  # the last lines of stderr
        self.quotation = ""  # the line of either that says what is wrong
        self.output_so_far: Callable[[], list[str]] = list

    @property
    def age(self) -> float:
        return time.monotonic() - self._clock

    def end(self, verdict: object, *, failed: bool) -> None:
        self.seconds, self.output_so_far = self.age, list
        self.verdict, self.failed = printable(str(verdict)), failed

    @property
    def at_fault(self) -> bool:
        """It failed, and not for a cancel."""
        return self.failed and self.outcome != CANCELLED

    @property
    def title(self) -> str:
        if self.hook is None:
            return "command" if self.task is None else f"task {self.task}"
        return f"{self.hook} {printable(self.script)}" + ("" if self.task is None else f" (task {self.task})")

    def _verdict_and_cause(self) -> str:
        return f"{self.verdict}: it did not fit in the job's limits" if self.over_limits else self.verdict

    def summary(self) -> str:
        return f"{self.title}: {self._verdict_and_cause()}" + (f"; {self.effect}" if self.effect else "")

    def reason(self, job_id: int) -> str:
        """Why a node was drained, or a job failed."""
        last_words = f": {self.quotation}" if self.quotation else ""
        return f"{self.hook} {printable(self.script)} failed for job {job_id}: {self._verdict_and_cause()}{last_words}"


class Observer:
    """Hears what the engine does. Each method here ignores its event."""

    def began(self, activity: Activity) -> None:
        pass

    def ended(self, activity: Activity) -> None:
        pass

    def notice(self, text: str) -> None:
        """Something went wrong that is no activity's verdict."""

    def drain(self, reason: str) -> None:
        """The node is not fit for further jobs."""

    def wait_began(self, what: str) -> None:
        pass

    def wait_ended(self, what: str) -> None:
        pass

    def job_ended(self, line: str) -> None:
        """`line` is JSON."""

    @contextmanager
    def waiting_for(self, what: str) -> Iterator[None]:
        """The job is held up by this, which is no hook of its own."""
        self.wait_began(what)
        try:
            yield
        finally:
            self.wait_ended(what)


class Observers(Observer):
    def __init__(self, *observers: Observer) -> None:
        self._observers = observers

    def began(self, activity: Activity) -> None:
        for observer in self._observers:
            observer.began(activity)

    def ended(self, activity: Activity) -> None:
        for observer in self._observers:
            observer.ended(activity)

    def notice(self, text: str) -> None:
        for observer in self._observers:
            observer.notice(text)

    def drain(self, reason: str) -> None:
        for observer in self._observers:
            observer.drain(reason)

    def wait_began(self, what: str) -> None:
        for observer in self._observers:
            observer.wait_began(what)

    def wait_ended(self, what: str) -> None:
        for observer in self._observers:
            observer.wait_ended(what)

    def job_ended(self, line: str) -> None:
        for observer in self._observers:
            observer.job_ended(line)
