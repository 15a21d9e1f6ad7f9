"""A step's log. It never holds a key, a variable's value or what a hook wrote to stdout."""

import os
import stat
import time
from contextlib import suppress
from typing import NamedTuple

from ..rules.events import Activity, Observer
from ..rules.text import printable
from . import files

LEVELS = {"trace": 0, "debug": 1, "info": 2, "warn": 3, "error": 4, "critical": 5, "off": 6}
LEVELS |= {"warning": LEVELS["warn"], "err": LEVELS["error"]}


class LogSettings(NamedTuple):
    path: str = ""
    level: str = "info"
    max_bytes: int = 0
    max_files: int = 0


class Log(Observer):
    """A log that cannot be written costs the step nothing."""

    def __init__(self, settings: LogSettings) -> None:
        self._settings = settings
        self._threshold = LEVELS.get(settings.level.lower(), LEVELS["info"])
        self._fd: int | None = None
        if settings.path:
            with suppress(OSError, ValueError):
                files.make_way(os.path.dirname(settings.path))
                self._fd = _open(settings.path)

    def write(self, level: str, text: str) -> None:
        if self._fd is None or LEVELS[level] < self._threshold:
            return
        now = time.time()
        stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(now))
        line = f"{stamp}.{int(now % 1 * 1000):03} {level:5} {printable(text)}\n".encode()
        with suppress(OSError):
            size = os.fstat(self._fd).st_size
            if size and 0 < self._settings.max_bytes < size + len(line):
                self._fd = self._rotate(self._fd)
            os.write(self._fd, line)

    def _rotate(self, old: int) -> int:
        path = self._settings.path
        names = [path]
        while len(names) <= self._settings.max_files and os.path.lexists(names[-1]):
            names.append(f"{path.removesuffix('.log')}.{len(names)}.log")
        files.remove(names[-1])
        for index in reversed(range(1, len(names))):
            os.rename(names[index - 1], names[index])
        new = _open(path)
        os.close(old)
        return new

    def began(self, activity: Activity) -> None:
        self.write("debug", f"{activity.title}: started as {activity.user}")

    def ended(self, activity: Activity) -> None:
        level = "error" if activity.failed and activity.hook else "info"
        last_words = f": {activity.errors[-1]}" if activity.failed and activity.errors else ""
        self.write(level, f"{activity.summary()} ({activity.seconds:.3f} s){last_words}")

    def notice(self, text: str) -> None:
        self.write("warn", text)

    def drain(self, reason: str) -> None:
        self.write("error", f"draining the node: {reason}")


def _open(path: str) -> int:
    """Append to our own file of that name; anything else that has the name is replaced."""
    with suppress(FileNotFoundError):
        found = os.lstat(path)
        if stat.S_ISREG(found.st_mode) and found.st_uid == os.geteuid() and found.st_nlink == 1:
            fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK)
            if os.path.samestat(found, os.fstat(fd)):
                os.fchmod(fd, 0o600)
                return fd
            os.close(fd)
        files.clear(path)
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_EXCL, 0o600)
