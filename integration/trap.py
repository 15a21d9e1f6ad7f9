"""Holds the supervisor's processes at each fork and each change to a file, and lets a test fail the call.

`trap.c` is preloaded through the private node's own /etc, since neither the companions nor recovery get a
test's environment. It acts only in Python, so hooks and tasks are left alone.
"""

import os
import re
import socket
import struct
import subprocess
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from .standins import processes

ADDRESS = "csupervisor-test-trap"  # abstract, and so private to the node's network
LIBRARY = Path("/run/trap.so")
PRELOAD = Path("/etc/ld.so.preload")
ONLY = os.environ.get("CSUPERVISOR_TEST_POINT", "")  # Plays only the points whose names contain this.
VARYING = {
    r"^/var/tmp/site-\w+": "SITE",
    r"/test-[0-9a-f]{8}": "",
    r"(worker_|epilog_|template-|counters/|epilogs/|#)[-0-9a-f_]*[0-9][0-9a-f]*": r"\1N",
    r"[0-9a-f]{8,}": "N",
}


class Call(NamedTuple):
    who: str  # run, front, template, companion, or a step such as 42.0; a child counts as its parent
    name: str  # fork, create, open, write, truncate, sync, mkdir, rename, link, unlink or bind
    path: str
    number: int  # among those that are alike

    def __str__(self):
        """The same each time that a job is played."""
        return " ".join(filter(None, [self.who, self.name, steady(self.path), f"({self.number})"]))


def steady(path):
    for pattern, replacement in VARYING.items():
        path = re.sub(pattern, replacement, path)
    return path


@contextmanager
def preloaded():
    """Processes that start meanwhile can be trapped. A template from before, or from then, is ended."""
    assert os.path.exists("/run/private-node")
    if not LIBRARY.exists():
        source = Path(__file__).with_suffix(".c")
        flags = ["-shared", "-fPIC", "-U_FORTIFY_SOURCE", f'-DADDRESS="{ADDRESS}"']
        subprocess.run(["gcc", *flags, "-o", LIBRARY, source, "-ldl"], check=True)
        LIBRARY.chmod(0o755)
    before = PRELOAD.read_text() if PRELOAD.exists() else ""
    _end_template()
    PRELOAD.write_text(f"{before}\n{LIBRARY}\n")
    try:
        yield
    finally:
        PRELOAD.write_text(before)
        _end_template()


def _end_template():
    if pid := processes.template():
        processes.end(pid)


@contextmanager
def trapped(decide):
    """`decide` gets each `Call`, in a thread, while no other is under way. It returns an errno, or None."""
    counts, errors = Counter(), []

    def answer(line):
        name, _, path = os.fsdecode(line.recv(16384)).partition(" ")
        pid = struct.unpack("3i", line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        error = None
        if _is_on_a_disk(name, path):
            counts[key := (who := _who(pid), name, steady(path))] += 1
            try:
                error = decide(Call(who, name, path, counts[key]))
            except Exception as raised:
                errors.append(raised)
        line.send(bytes([error or 0]))
        line.recv(1)

    def serve():
        with suppress(OSError):
            while True:
                with listener.accept()[0] as line, suppress(ConnectionError, TimeoutError):
                    line.settimeout(2)  # the caller may have been frozen with its cgroup
                    answer(line)

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"\0{ADDRESS}")
        listener.listen()
        (thread := threading.Thread(target=serve, daemon=True)).start()
        try:
            yield
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()
    if errors:
        raise errors[0]


def _is_on_a_disk(name, path):
    """Or is a fork. The kernel refuses to make what exists before it looks for room."""
    if not name or path.startswith(("/dev/", "/proc/", "/memfd:")) or "__pycache__" in path:
        return False
    return not (name in ("mkdir", "bind", "link") and os.path.lexists(path))


def _who(pid):
    title = processes.title(pid)
    if step := re.match(r"csupervisor: \[(\d+\.\d+)\]", title):
        return step[1]
    words = {"--input-fd": "front", ": template": "template", "--companion": "companion"}
    return "run" if " run " in title else next((who for word, who in words.items() if word in title), "other")
