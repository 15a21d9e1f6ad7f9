"""What hooks, tasks and the soak itself say that they did, in one order, through a FIFO."""

import os
import threading
from pathlib import Path
from typing import NamedTuple

FIFO = Path("/var/crane/witness")


class Line(NamedTuple):
    job: int  # 0, or a neighbour's number
    event: str
    name: str
    step: int | None
    task: int | None
    detail: str

    def __str__(self):
        return " ".join("-" if part is None else str(part) for part in self).rstrip()

    @property
    def hook(self):
        return self.name.partition(".")[0]

    @property
    def facts(self):
        """Those of a script's first line, by name."""
        return dict(word.split("=") for word in self.detail.split())


class Minutes:
    """The lines of all the node's jobs."""

    def __init__(self):
        self.lines = []
        self.changed = threading.Condition()
        os.mkfifo(FIFO)
        os.chmod(FIFO, 0o622)
        self._fd = os.open(FIFO, os.O_RDWR)
        self._reader = threading.Thread(target=self._listen, daemon=True)
        self._reader.start()

    def _listen(self):
        adjourned = False
        with open(self._fd, closefd=False) as fifo:
            for text in fifo:
                job, event, name, step, task, *detail = text.split()
                if event == "close":
                    return
                if adjourned := adjourned or event == "adjourn":
                    continue
                numbers = (None if word == "-" else int(word) for word in (step, task))
                with self.changed:
                    self.lines.append(Line(int(job), event, name, *numbers, " ".join(detail)))
                    self.changed.notify_all()

    def write(self, text):
        os.write(self._fd, f"{text}\n".encode())

    def adjourn(self):
        """Later lines are read and dropped."""
        self.write("0 adjourn witness - -")

    def close(self):
        """Afterwards `lines` has all that was written."""
        self.write("0 close witness - -")
        self._reader.join()
        os.close(self._fd)


class Witness:
    """One job's lines. Their positions are those in the minutes, so they compare across jobs."""

    def __init__(self, minutes, job):
        self._minutes, self._job = minutes, job

    def __getitem__(self, position):
        return self._minutes.lines[position]

    def note(self, event, name, step=None):
        self._minutes.write(f"{self._job} {event} {name} {step or '-'} -")

    def catch_up(self):
        """Returns a position that comes after every line that has been written so far."""
        name = f"thread-{threading.get_ident()}-{len(self._minutes.lines)}"
        self.note("catch-up", name)
        return self.wait(lambda: self.find("catch-up", name))[0]

    def find(self, event, name=None, step=None, task=None):
        """The positions of the lines that match. None matches any, and a hook's name any of its scripts."""
        return [
            position
            for position, line in enumerate(self._minutes.lines)
            if (line.job, line.event) == (self._job, event)
            and name in (None, line.name, line.hook)
            and step in (None, line.step)
            and task in (None, line.task)
        ]

    def lines(self, *pattern):
        return [self[position] for position in self.find(*pattern)]

    def wait(self, condition, within=None):
        with self._minutes.changed:
            return self._minutes.changed.wait_for(condition, within)
