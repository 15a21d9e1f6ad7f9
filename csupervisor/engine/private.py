"""A job's private directories: holding their namespaces, and removing them.

The directories are made before the Prolog, which is told where. The namespaces are made after it, so that they
have what it has mounted. A shell outside the job holds those, since they must outlast a killed supervisor, and
since whoever lets go last waits while the kernel empties /dev/shm.
"""

import asyncio
import fcntl
import os
import signal
import socket
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from ..procs import linux, namespaces, private_base
from ..procs.ending import send
from ..procs.launch import Launch, write_all
from ..procs.outside import Outside
from ..procs.reaper import Child, Reaper
from ..procs.waiting import first
from ..rules.errors import Problem
from ..rules.settings import PrivateDirs
from ..store.directory import try_lock
from ..store.state import State
from .context import Context
from .owed import Entry, Order

SECONDS = 60  # for a child that makes or mounts them
PROMPT_SECONDS = 1  # a removal that takes longer goes on behind the job's back
REMOVALS = "removals"
# Only an ordinary user needs the chmod, and only they have mounts in sight; see `namespaces.hide_mounts_in`.
AS_ROOT = 'rm -rf -- "$0"'
AS_USER = 'r() { rm -rf --one-file-system -- "$0"; }; r || { find "$0" -xdev -type d -exec chmod u+rwx {} \\; && r; }'


def draw_root(base: str, job_id: int) -> str:
    """A requeued job has the same id, and the base may be a directory in which anyone can take a name."""
    return f"{base}/csupervisor-job-{job_id}.{os.urandom(8).hex()}"


@dataclass
class Holder(Entry):
    """The process that holds the job's namespaces."""

    KIND, ORDER = "namespaces", Order.NAMESPACES
    identity: str

    async def undo(self, context: Context) -> None:
        if linux.is_alive(self.identity):
            send({int(self.identity.partition("/")[0])}, signal.SIGKILL)


async def hold(context: Context, private: PrivateDirs) -> Holder:
    """Make the namespaces. Raises Problem or OSError if that fails, and then leaves nothing."""
    ours, theirs = socket.socketpair()
    title = f"csupervisor: [{context.job_id}] private directories"
    with ours, ExitStack() as on_failure:
        with theirs:
            stdio = theirs.fileno(), theirs.fileno(), None
            launch = Launch(streams=stdio, action=lambda: _become_holder(private, title))
            child = context.reaper.spawn(context.outside.place(launch))
        on_failure.callback(lambda: send(child.live, signal.SIGKILL))
        holder, is_written_down = Holder(linux.process_identity(child.pid)), False
        on_failure.callback(context.ledger.drop, holder)
        with context.ledger.if_possible():
            context.ledger.put(holder)
            is_written_down = bool(context.ledger.state)
        ours.setblocking(False)
        loop, answer = asyncio.get_running_loop(), b""
        with suppress(ConnectionError, TimeoutError):
            ours.send(b"%d" % is_written_down)
            answer = await asyncio.wait_for(loop.sock_recv(ours, 4096), SECONDS)
        if answer != b"\n":
            why = child.ended.result() if child.ended.done() else f"no answer in {SECONDS} s"
            raise Problem(f"PrivateDirs: cannot make the job's namespaces: {os.fsdecode(answer) or why}")
        on_failure.pop_all()
    return holder


def _become_holder(private: PrivateDirs, title: str) -> NoReturn:
    try:
        may_outlive_us = os.read(0, 1) == b"1"
        namespaces.hold(private)
        linux.set_parent_death_signal(0 if may_outlive_us else signal.SIGKILL)
        reading, writing = os.pipe()  # it has both ends, so its `read` never returns
        os.dup2(reading, 0)
        os.set_inheritable(writing, True)
        os.execve("/bin/sh", [title, "-c", "echo; read _"], {})
    except (OSError, Problem) as error:
        write_all(1, os.fsencode(str(error)))
        raise


@dataclass
class PrivateRoot(Entry):
    """The directory beneath which a job's private ones are kept."""

    KIND, ORDER, durable = "private", Order.PRIVATE_ROOT, True
    path: str

    async def undo(self, context: Context) -> None:
        """A note in the state directory takes the debt over, so that neither the job nor the next one waits."""
        state, name = context.ledger.state, f"{os.path.basename(self.path)}.json"
        try:
            if not state:
                raise Problem("there is no state directory")
            state.child(REMOVALS).write(name, Removal(self.path), durable=True)
            remover = _resume(context.reaper, context.outside, state, name)
        except Problem as problem:
            context.observer.notice(f"{problem}; if the removal of {self.path} is cut short, the rest stays")
            remover = context.reaper.spawn(context.outside.place(_removal(self.path)))
        if remover:
            await first(remover.ended, timeout=PROMPT_SECONDS)


class Removal(NamedTuple):
    """A tree that is being removed. Its remover holds a lock on this file, and deletes it at the end."""

    path: str


def resume_removals(reaper: Reaper, outside: Outside, state: State) -> None:
    """Start again those that a reboot or a kill has cut short."""
    for name in state.child(REMOVALS).names():
        if name.endswith(".json"):
            _resume(reaper, outside, state, name)


def _resume(reaper: Reaper, outside: Outside, state: State, name: str) -> Child | None:
    notes = state.child(REMOVALS)
    with open(notes.open_lock(name), "rb") as note:
        if not try_lock(note.fileno(), fcntl.LOCK_EX):
            return None
        if not os.fstat(note.fileno()).st_size:  # its remover had finished, and opening it has made it anew
            notes.remove(name)
        if not (removal := notes.read(name, Removal)):
            return None
        launch = _removal(removal.path, name)._replace(cwd=notes.path, pass_fds={4: note.fileno()})
        return reaper.spawn(outside.place(launch))


def _removal(root: str, note: str = "") -> Launch:
    def become_remover() -> None:
        command = AS_USER if os.geteuid() else AS_ROOT
        if not private_base.is_ours(root):  # with no base at all, its file system may be yet to be mounted
            command = 'test -d "${0%/*}"'
        elif not os.geteuid():
            os.chmod(root, 0o700)  # a login may have been let in
            namespaces.hide_mounts_in(os.path.dirname(root))
        os.execve("/bin/sh", ["sh", "-c", f'{command} && rm -f -- "$1"', root, note], {"PATH": os.defpath})

    return Launch(action=become_remover, detached=True)
