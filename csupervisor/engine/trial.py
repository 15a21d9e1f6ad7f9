"""`--trial`: a job that is played in full, and that leaves no drain, record, count or line in syslog."""

from ..rules.events import Activity, Observer
from ..rules.hooks import DRAINED, RUNS_AGAIN

WOULD_DRAIN = "the node would be drained"


class Trial:
    def __init__(self) -> None:
        self.failed = False  # a hook has failed for good, or the node would be drained

    def beside(self, console: Observer) -> Observer:
        """Returns what hears of the job's events, in place of the console and of all that keeps them."""
        return _Hearer(self, console)


class _Hearer(Observer):
    def __init__(self, trial: Trial, console: Observer) -> None:
        self._trial, self._console = trial, console

    def began(self, activity: Activity) -> None:
        self._console.began(activity)

    def ended(self, activity: Activity) -> None:
        if activity.hook and activity.at_fault and activity.effect != RUNS_AGAIN:
            self._trial.failed = True
        activity.effect = activity.effect.replace(DRAINED, WOULD_DRAIN)
        self._console.ended(activity)

    def notice(self, text: str) -> None:
        self._console.notice(text)

    def drain(self, reason: str) -> None:
        self._trial.failed = True
        self._console.notice(f"trial: {WOULD_DRAIN}: {reason}")
