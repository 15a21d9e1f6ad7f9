"""Telling syslog of drains, of root's hooks that failed and of each job's end. Unlike syslog(3), this never blocks."""

import os
import socket
from contextlib import suppress

from ..rules.events import Activity, Observer
from ..rules.hooks import ROOT_HOOKS
from ..rules.text import printable

LOG_DAEMON, LOG_ERR, LOG_WARNING, LOG_INFO = 3 << 3, 3, 4, 6
MAX_LINE = 8000


class Syslog(Observer):
    def __init__(self, job_id: int) -> None:
        self._job_id = job_id

    def ended(self, activity: Activity) -> None:
        if activity.hook in ROOT_HOOKS and activity.at_fault:
            _send(LOG_WARNING, activity.reason(self._job_id))

    def drain(self, reason: str) -> None:
        _send(LOG_ERR, f"draining the node: {reason}")

    def job_ended(self, line: str) -> None:
        _send(LOG_INFO, line)


def _send(level: int, text: str) -> None:
    line = f"<{LOG_DAEMON | level}>csupervisor[{os.getpid()}]: {printable(text, MAX_LINE)}".encode()
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as out:
        out.sendto(line, os.environ.get("CSUPERVISOR_SYSLOG", "/dev/log"))
