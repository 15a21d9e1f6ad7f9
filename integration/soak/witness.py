"""What hooks, tasks and the soak itself say that they did, in one order, through a FIFO."""

import os
import threading
from typing import NamedTuple


class Line(NamedTuple):
    event: str
    name: str
    step: int | None
    task: int | None
    detail: str

    def __str__(self):
        return " ".join("-" if part is None else str(part) for part in self).rstrip()


class Witness:
    def __init__(self, path):
        self.lines = []
        self._changed = threading.Condition()
        os.mkfifo(path)
        os.chmod(path, 0o622)
        self._fd = os.open(path, os.O_RDWR)
        self._reader = threading.Thread(target=self._listen, daemon=True)
        self._reader.start()

    def _listen(self):
        with open(self._fd, closefd=False) as fifo:
            for text in fifo:
                event, name, step, task, *detail = text.split()
                if event == "close":
                    return
                numbers = (None if word == "-" else int(word) for word in (step, task))
                with self._changed:
                    self.lines.append(Line(event, name, *numbers, " ".join(detail)))
                    self._changed.notify_all()

    def note(self, event, name, step=None):
        os.write(self._fd, f"{event} {name} {step or '-'} -\n".encode())

    def find(self, event, name, step=None, task=None):
        """The positions of the lines that match. None matches any."""
        return [
            position
            for position, line in enumerate(self.lines)
            if (line.event, line.name) == (event, name)
            and step in (None, line.step)
            and task in (None, line.task)
        ]

    def wait(self, condition, within=None):
        with self._changed:
            return self._changed.wait_for(condition, within)

    def close(self):
        """Afterwards `lines` has all that was written."""
        self.note("close", "witness")
        self._reader.join()
        os.close(self._fd)
