"""Where each task's standard streams lead."""

import os
from collections import Counter
from collections.abc import Mapping

from ..procs.launch import File, Launch, Session, Stream
from ..rules.outcome import Result
from ..rules.spec import User
from .context import Context

APPEND_SECONDS = 5
Stdio = tuple[Stream, Stream, Stream]


def input_file(path: str) -> File:
    return File(path, os.O_RDONLY)


def output_file(path: str, *, append: bool) -> File:
    # Always O_APPEND, so that writers who share a file do not overwrite each other.
    return File(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if append else os.O_TRUNC))


async def append_as(context: Context, user: User, path: str, words: bytes) -> None:
    """Add to a file of a step that is over. It may be a FIFO that has lost its reader, or on a hung mount."""
    file = File(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK)
    launch = Launch(user=user, inherited=context.inherited, streams=(None, None, file), preamble=[(2, words)])
    await context.reaper.spawn(launch).end_within(APPEND_SECONDS)


class Streams:
    """Streams that are known beforehand. A door that makes them task by task overrides the methods."""

    def __init__(
        self, plan: Mapping[int, Stdio], session: Session | int = Session.NEW, watched: Stream = None
    ) -> None:
        """`watched` is a descriptor on which the door shows failures itself, so tasks need not repeat them."""
        self._plan, self.session, self.watched = plan, session, watched
        users = Counter(stream for stdio in plan.values() for stream in set(stdio))
        # A task that truncated a shared file would wipe what an earlier one wrote, so the step does it once.
        self.to_truncate = {
            s for s, n in users.items() if isinstance(s, File) and s.flags & os.O_TRUNC and n > 1
        }

    def planned(self, task_id: int) -> Stdio:
        stdin, stdout, stderr = (
            s._replace(flags=s.flags & ~os.O_TRUNC) if isinstance(s, File) and s in self.to_truncate else s
            for s in self._plan.get(task_id, (None, None, None))
        )
        return stdin, stdout, stderr

    def stderr(self, task_id: int) -> object:
        """Returns where it leads: the same for tasks that share it, and None if nowhere."""
        return self.planned(task_id)[2]

    def open(self, task_id: int) -> Stdio:
        """Returns the task's streams. It is called at most once, just before the task's process is forked."""
        return self.planned(task_id)

    def say(self, task_id: int, words: bytes, *, at_once: bool = False) -> bool:
        """Add to the task's stderr, after its own output or `at_once`, if that needs no file of the user's."""
        return False

    def spawned(self, task_id: int) -> None:
        """The process has its copies of what `open` returned."""

    def finished(self, task_id: int, result: Result) -> None:
        """It is called once for every task, when the task, its epilogs and all its processes are over."""
