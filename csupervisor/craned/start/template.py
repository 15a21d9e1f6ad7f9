"""The process that has paid for the imports, and forks a worker for each step of one craned.

It never reads from a front, so nothing of one job can reach the next through it.
"""

import codecs
import fcntl
import gc
import os
import resource
import select
import signal
import socket
import sys
import time
from contextlib import ExitStack, suppress
from typing import NoReturn

from ...engine.owed import File
from ...procs import inheritance, linux
from ...rules.spec import Inherited
from .. import files, home
from ..wire import rpc
from . import handshake, protocol
from .immortal import make_all_immortal

OPEN_FILES = 640000  # what CraneSched gives its tasks
CRANED_SECONDS = 10  # between looks at craned, where the kernel cannot tell us of its exit
CODECS = ("ascii", "idna", "unicode_escape", "utf-8-sig", "utf-16")  # each is a file, read at first use


def start_cold(front: int, fingerprint: bytes, path: str, craned: int) -> NoReturn:
    """Serve one front and, if there is a `path` to listen on, those that follow."""
    os.setsid()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.chdir("/")
    null = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(null, fd)
    os.close(null)
    for name in CODECS:
        codecs.lookup(name)
    inherited, notes = _inherit()
    home.leave_craneds_unit(os.getpid())
    listener = _listen(path)
    gc.freeze()
    first = socket.socket(fileno=front)
    held = ExitStack()  # what is the template's alone

    def work(connection: socket.socket) -> NoReturn:
        try:
            held.close()
            time.tzset()  # the node's zone may have changed since libc read it
            handshake.serve(connection, fingerprint, inherited, notes)
        finally:
            os._exit(0)

    def fork(connection: socket.socket) -> None:
        if os.fork() == 0:
            work(connection)

    if listener is None:
        work(first)
    held.enter_context(listener)
    own = File.just_made(path)
    identity, exit_of_craned = linux.process_identity(craned), linux.open_pidfd(craned)
    awaited = [listener.fileno()]
    if exit_of_craned:
        held.callback(os.close, exit_of_craned)
        awaited.append(exit_of_craned)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps
    try:
        fork(first)
    except OSError:  # this front has no other way to start, so its step comes before the template
        own.remove()
        work(first)
    first.close()
    try:
        held.callback(os.close, directory := os.open(protocol.RUN_DIRECTORY, os.O_RDONLY))
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        # Once our socket is gone no front can reach us, and the next one starts another template.
        signal.signal(signal.SIGIO, lambda *_: own.is_there() or sys.exit())
        with suppress(OSError):
            fcntl.fcntl(directory, fcntl.F_NOTIFY, fcntl.DN_DELETE | fcntl.DN_MULTISHOT)
        linux.set_title("csupervisor: template")
        home.enter("template")
        rpc.warm_up(scratch := f"{protocol.RUN_DIRECTORY}/template-{os.getpid()}")  # where no user can call
        files.remove(scratch)
        gc.collect()
        make_all_immortal()
        gc.freeze()
        while linux.is_alive(identity) and own.is_there():
            ready, _, _ = select.select(awaited, [], [], None if exit_of_craned else CRANED_SECONDS)
            if listener.fileno() in ready:
                with listener.accept()[0] as connection, suppress(OSError):  # its front then starts cold
                    if linux.peer(connection)[1] == os.geteuid():
                        fork(connection)
    finally:
        own.remove()
        os._exit(0)


def _inherit() -> tuple[Inherited, list[str]]:
    """Returns what craned's tasks and hooks have from it, and lines for the log."""
    notes, (soft, hard) = [], resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, OPEN_FILES), max(hard, OPEN_FILES)))
    except (ValueError, OSError):
        notes.append(f"cannot raise the limit of open files to {OPEN_FILES}; it stays {soft}")
    return inheritance.take()._replace(cpus=tuple(range(os.sysconf("SC_NPROCESSORS_CONF"))), nice=None), notes


def _listen(path: str) -> socket.socket | None:
    """Returns None if there is to be no template, or another has just become it."""
    if not path:
        return None
    with suppress(OSError):
        files.own_directory(protocol.RUN_DIRECTORY, 0o700)
        for name in os.listdir(protocol.RUN_DIRECTORY):  # of those that were killed with their craned
            kind, _, craned = name.removesuffix(".sock").partition("-")
            if kind == "template" and not linux.is_alive(f"{craned.replace('-', '/')}/{linux.boot_id()}"):
                files.remove(f"{protocol.RUN_DIRECTORY}/{name}")
        return files.listen(path)
    return None
