"""`run` inside `alloc`: hand the step to the allocation's process, and stand for it until it ends.

We send one byte with our three streams, then the request as a line of JSON, then one byte per signal that
we get. The replies are lines of JSON: {"stderr": text}, and last {"exit": status}.
"""

import json
import os
import signal
import socket
from contextlib import suppress

from ..procs.linux import peer
from ..procs.signals import job_signals
from ..procs.stderr import to_stderr
from ..rules.errors import Problem
from ..store import schema
from .request import ALLOCATION_VARIABLE, Request
from .terminal import foreground_kept


def run_step(name: str, request: Request) -> int:
    with socket.socket(socket.AF_UNIX) as connection, foreground_kept():

        def forward(number: int, _: object) -> None:
            with suppress(OSError):
                connection.send(bytes([number]))

        try:
            connection.connect(f"\0{name}")
            if peer(connection)[1] not in (0, os.geteuid()):
                raise Problem(f"{ALLOCATION_VARIABLE} names another user's allocation")
            socket.send_fds(connection, [b"\0"], [0, 1, 2])
            connection.sendall(json.dumps(schema.dump(request)).encode() + b"\n")
            for number in job_signals():
                signal.signal(number, forward)
            for line in connection.makefile("rb"):
                reply = json.loads(line)
                if "exit" in reply:
                    return int(reply["exit"])
                to_stderr(os.fsencode(reply["stderr"]))
        except (OSError, ValueError):
            pass
    raise Problem(f"the allocation has ended or is not yours; unset {ALLOCATION_VARIABLE} to run a new job")
