"""What can happen to a whole node: a disk that fills or turns read-only, and a reboot. For a private node only."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from .standins import alive, cgroups, until
from .standins.node import RUN

STATE = Path("/var/lib/csupervisor")
BOOT = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
EARLIER_BOOT = "00000000-0000-0000-0000-000000000000"


@contextmanager
def mounted(path, *arguments):
    subprocess.run(["mount", *arguments, path], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


def tmpfs(path, options):
    path.mkdir(parents=True, exist_ok=True)
    return mounted(path, "-t", "tmpfs", "-o", options, "none")


def read_only(path):
    return mounted(path, "--bind", "-o", "ro", path)


@contextmanager
def full(directory):
    """Takes all the room that is left on a small disk."""
    filler = directory / "filler"
    with filler.open("wb", buffering=0) as file, suppress(OSError):
        while True:
            file.write(bytes(4096))
    try:
        yield
    finally:
        filler.unlink()


def stored_files(state):
    return [path for path in state.rglob("*") if path.is_file()]


def halt(door):
    """Every process of the jobs and of their supervisors dies at one moment, and their cgroups go."""
    if door.local:
        door.process.kill()
        empty(lambda: cgroups.subtree("crane", door.site.tree.path[1:]))
    else:
        halt_node(door.node)


def halt_node(node):
    empty(lambda: cgroups.subtree("") + cgroups.subtree("", "csupervisor"))
    for job in node.jobs:
        job.ended = True
        for step in job.steps:
            step.forget()
    for path in RUN.glob("*"):
        if not path.is_dir():
            path.unlink()


def empty(directories):
    """Kills all that is in the cgroups which that function lists, and removes them."""

    def members():
        found = set()
        for path in directories():
            with suppress(OSError):
                found |= set(map(int, (path / "cgroup.procs").read_text().split()))
        return found

    def gone():
        pids = members()
        for number in (signal.SIGSTOP, signal.SIGKILL):  # so that none acts on another's death
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
        until(lambda: not any(map(alive, pids)), "the processes to die")
        for path in directories():
            with suppress(OSError):
                path.rmdir()
        return not directories()

    until(gone, "the cgroups to go")


def boot_again(state):
    """After `halt`: all that is stored becomes an earlier boot's."""
    for path in stored_files(state):
        if BOOT.encode() in (content := path.read_bytes()):
            path.write_bytes(content.replace(BOOT.encode(), EARLIER_BOOT.encode()))
