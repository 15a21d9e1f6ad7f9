"""The process that craned spawns: it finds a worker, gives it craned's pipes, and becomes `front.sh`.

Every step pays for this module's imports, and craned holds a node-wide lock meanwhile. In the packages,
`package/native/front.c` does the same for a warm start, and leaves all else to this.
"""

import _signal
import _socket
import os
import sys
import zlib

from . import protocol

TEMPLATE_SECONDS = 2
OPTIONS = {
    "--input-fd": "input",
    "-i": "input",
    "--output-fd": "output",
    "-o": "output",
    "--worker-fd": "worker",
}
USAGE = "usage: csupervisor --input-fd N --output-fd M"


def main(words: list[str]) -> int:
    protocol.ignore_signals()
    try:
        given = _descriptors(words)
        source, answer = _take_pipes((given["input"], given["output"]))
    except ValueError as error:
        _write(2, f"csupervisor: {error}\n{USAGE}\n".encode(errors="backslashreplace"))
        return 2
    try:
        if "worker" in given:  # front.c has found it, and has sent it the pipes
            worker = _socket.socket(fileno=given["worker"])
            os.set_inheritable(given["worker"], False)
        else:
            worker = _find_worker(source, answer)
            worker.sendmsg([b"\0"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, _pack(source) + _pack(answer))])
        while True:
            data, passed, *_ = worker.recvmsg(protocol.ORDER_BYTES, _socket.CMSG_LEN(4), _socket.MSG_WAITALL)
            order, *details = (data or protocol.REFUSE + b"\0the worker died as it started").split(b"\0")
            if order == protocol.HAND_OVER:
                frame = int.from_bytes(passed[0][2], sys.byteorder)
                _hand_over(worker, details[0], details[1], frame, answer)
            elif order == protocol.WAIT:
                protocol.wait(worker.fileno(), details[0], details[1:4])
            else:
                raise OSError(os.fsdecode(details[0]))
    except OSError as error:
        _write(2, f"csupervisor: {error}\n".encode(errors="backslashreplace"))
        _write(answer, protocol.NOT_READY)
        return 1


def _descriptors(words: list[str]) -> dict[str, int]:
    found: dict[str, int] = {}
    words = [part for word in words for part in word.split("=", 1)]
    for option, value in zip(words[::2], [*words[1::2], ""], strict=False):
        if option not in OPTIONS:
            raise ValueError(f"unknown option {option!r}")
        try:
            os.fstat(int(value))
        except (ValueError, OverflowError, OSError):
            raise ValueError(f"{option}: {value!r} is not an open descriptor") from None
        found[OPTIONS[option]] = int(value)
    for name in ("input", "output"):
        if name not in found:
            raise ValueError(f"--{name}-fd is missing")
    return found


def _take_pipes(given: tuple[int, int]) -> tuple[int, int]:
    """Descriptors 0 to 2 may be closed, reused by craned, or our two pipes."""
    while (null := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(null, True)
    source, answer = map(os.dup, given)
    for fd in set(given):
        os.dup2(null, fd, inheritable=fd <= 2)
    for fd in {null, *given} - {0, 1, 2}:
        os.close(fd)
    return source, answer


def _find_worker(source: int, answer: int) -> _socket.socket:
    """Returns a fork of this craned's template, or else a cold start, which leaves a template for the next step."""
    craned, fingerprint, path = os.getppid(), _fingerprint(), ""
    if os.environ.get("CSUPERVISOR_WARM") != "0":
        started = _read(f"/proc/{craned}/stat").rpartition(b")")[2].split()[19:20]
        path = f"{protocol.RUN_DIRECTORY}/template-{craned}-{b''.join(started).decode()}.sock"
        if worker := _ask_template(path, fingerprint):
            return worker
    ours, theirs = _socket.socketpair()
    if (child := os.fork()) == 0:
        try:
            # Twice, since craned thaws a suspended job in which a SIGCHLD is pending.
            if os.fork() == 0:
                for fd in (source, answer, ours.detach()):
                    os.close(fd)
                from .template import start_cold

                start_cold(theirs.detach(), fingerprint, path, craned)
        except Exception as error:  # a broken installation, most likely
            _write(2, f"csupervisor: {error!r}\n".encode(errors="backslashreplace"))
        finally:
            os._exit(0)
    theirs.close()
    os.waitpid(child, 0)
    ours.recv(protocol.FINGERPRINT_BYTES)
    return ours


def _fingerprint() -> bytes:
    """Returns a sum of all that a worker has from its template, and would have from us if it started cold."""
    os.umask(umask := os.umask(0))
    file = os.stat(__file__)
    facts = f"{sys.executable} {file.st_dev} {file.st_ino} {file.st_ctime_ns} {umask} {os.nice(0)}"
    return b"%08x" % zlib.crc32(os.fsencode(facts) + _read("/proc/self/limits") + _read("/proc/self/environ"))


def _ask_template(path: str, fingerprint: bytes) -> _socket.socket | None:
    """The pipes are given only to a worker that has answered, so that no two can read the frame."""
    worker, template = _socket.socket(_socket.AF_UNIX), 0
    worker.settimeout(TEMPLATE_SECONDS)
    try:
        worker.connect(path)
        peer = worker.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
        if peer[4:8] == _pack(os.geteuid()):
            template = int.from_bytes(peer[:4], sys.byteorder)
            if worker.recv(protocol.FINGERPRINT_BYTES) == fingerprint:
                worker.settimeout(None)
                return worker
    except OSError:
        pass
    worker.close()
    try:
        os.unlink(path)
        if template:  # it is stale or stuck
            os.kill(template, _signal.SIGKILL)
    except OSError:
        pass
    return None


def _hand_over(worker: _socket.socket, title: bytes, program: bytes, frame: int, answer: int) -> None:
    """Become upstream's supervisor. If that fails, the worker goes on with the step."""
    from ...procs.environ import environment_of

    env = environment_of("self")
    del env["CSUPERVISOR_FALLBACK"]  # in case it names us
    for number in {*protocol.IGNORED_SIGNALS, _signal.SIGXFSZ} - {_signal.SIGPIPE}:
        _signal.signal(number, _signal.SIG_DFL)
    os.set_inheritable(answer, True)
    try:
        os.execve(program, [title, b"--input-fd", b"%d" % frame, b"--output-fd", b"%d" % answer], env)
    except OSError as error:
        protocol.ignore_signals()
        os.set_inheritable(answer, False)
        os.close(frame)
        worker.sendall(os.fsencode(str(error)))


def _pack(number: int) -> bytes:
    return number.to_bytes(4, sys.byteorder)


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def _write(fd: int, data: bytes) -> None:
    try:
        os.write(fd, data)
    except OSError:
        return
