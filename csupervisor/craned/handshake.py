"""From craned's fork to `SupervisorReady`.

craned holds a node-wide lock until we answer, so this module imports next to nothing: it reads the frame,
binds the socket, answers, and only then loads the rest.
"""

import _signal
import _socket
import os

from ..store import sockets
from . import files
from .scanner import MAX_VARINT_BYTES, bytes_in, fields, number_in, varint

MAX_FRAME_BYTES = 64 << 20
FRAME_SECONDS = 30
READY, NOT_READY = b"\x02\x08\x01", b"\x00"
IGNORED_SIGNALS = ("INT", "TERM", "HUP", "QUIT", "TSTP", "PIPE", "USR1", "USR2", "ALRM")
OPTIONS = {"--input-fd": 0, "-i": 0, "--output-fd": 1, "-o": 1}
DAEMON = 1


class Start:
    """What the handshake hands on."""

    def __init__(self, frame: bytes) -> None:
        top = fields(frame)
        if not isinstance(top.get(21), bytes):
            raise ValueError("it has no step_spec")
        self.frame, self.step = frame, bytes_in(top, 21)
        self.job_id, self.step_id = number_in(top, 1), number_in(top, 2)
        self.craned_socket = os.fsdecode(bytes_in(top, 5))
        job_cgroup = os.fsdecode(bytes_in(top, 9)) or f"job_{self.job_id}"
        self.step_cgroup = f"crane/{job_cgroup}/step_{self.step_id}"  # within the hierarchy
        self.uses_tls = bool(number_in(fields(bytes_in(top, 25)), 1))
        log_dir = os.fsdecode(bytes_in(top, 23))
        self.log_path = log_dir and os.path.join(log_dir, f"{self.job_id}.{self.step_id}.log")
        self.socket_path = sockets.path_of(self.job_id, self.step_id)
        self.listener: _socket.socket | None = None
        self.home = ""  # /proc/self/cgroup before craned moves us
        self.notes: list[str] = []  # for the log, once there is one


def ignore_signals() -> None:
    """We share craned's process group, and must outlive what is sent to it."""
    for name in IGNORED_SIGNALS:
        _signal.signal(getattr(_signal, f"SIG{name}"), _signal.SIG_IGN)


def main(words: list[str]) -> int:
    ignore_signals()
    try:
        source, answer = _descriptors(words)
    except ValueError as error:
        _complain(f"{error}\nusage: csupervisor --input-fd N --output-fd M")
        return 2
    try:
        header, frame = _read_frame(source)
        start = Start(frame)
    except (ValueError, OSError) as error:
        if answer != 2:
            _complain(f"bad init frame on --input-fd {source}: {error}")
        _write(answer, NOT_READY)
        return 1
    if fallback := os.environ.get("CSUPERVISOR_FALLBACK"):
        _hand_over(fallback, start, header, source, answer)

    # Descriptors 0 to 2 may be closed, reused by craned, or our two pipes.
    spare = [os.dup(answer) for _ in range(4)]
    null = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(null, fd)
    for fd in {source, answer, null, *spare[:-1]} - {0, 1, 2}:
        os.close(fd)
    os.umask(0o022)
    os.chdir("/")
    _listen(start)
    with open("/proc/self/cgroup", "rb", buffering=0) as file:
        start.home = os.fsdecode(file.read())
    if not _write(spare[-1], READY):
        files.remove(start.socket_path)
        return 1
    os.close(spare[-1])

    from .boot import boot

    return boot(start)


def _descriptors(words: list[str]) -> tuple[int, int]:
    found: dict[int, int] = {}
    words = [part for word in words for part in word.split("=", 1)]
    for option, value in zip(words[::2], [*words[1::2], ""], strict=False):
        if option not in OPTIONS:
            raise ValueError(f"unknown option {option!r}")
        try:
            os.fstat(int(value))
        except (ValueError, OverflowError, OSError):
            raise ValueError(f"{option}: {value!r} is not an open descriptor") from None
        found[OPTIONS[option]] = int(value)
    if len(found) < 2:
        raise ValueError(f"{'--output-fd' if 0 in found else '--input-fd'} is missing")
    return found[0], found[1]


def _read_frame(fd: int) -> tuple[bytes, bytes]:
    """The length and the message. craned keeps the pipe open, so its end is never waited for."""

    def give_up(*_: object) -> None:
        raise ValueError(f"truncated: the rest did not come in {FRAME_SECONDS} s")

    _signal.signal(_signal.SIGALRM, give_up)
    _signal.alarm(FRAME_SECONDS)
    try:
        header = b""
        while len(header) < MAX_VARINT_BYTES and (not header or header[-1] & 0x80):
            if not (byte := os.read(fd, 1)):
                raise ValueError("truncated in its length")
            header += byte
        size = varint(header, 0)[0]
        if size > MAX_FRAME_BYTES:
            raise ValueError(f"its {size} bytes are over the limit of {MAX_FRAME_BYTES >> 20} MiB")
        frame = bytearray()
        while len(frame) < size:
            if not (part := os.read(fd, min(size - len(frame), 1 << 16))):
                raise ValueError(f"truncated after {len(frame)} of {size} bytes")
            frame += part
        return header, bytes(frame)
    finally:
        _signal.alarm(0)
        _signal.signal(_signal.SIGALRM, _signal.SIG_IGN)


def _hand_over(program: str, start: Start, header: bytes, source: int, answer: int) -> None:
    """Become upstream's supervisor, for a PMIx or container step. Returns for any other, or if it fails."""
    try:
        step = fields(start.step)
        has_pod = 11 in step and number_in(step, 5) == DAEMON
        if not (has_pod or 12 in step or bytes_in(fields(bytes_in(step, 10)), 9)):
            return
        if start.step_id and os.path.lexists(files.gate_path(start.job_id)):
            return  # its Prolog has not succeeded, which upstream would not know
        from ..procs.linux import original_environment

        copy = os.memfd_create("init")
        with open(copy, "wb", closefd=False) as file:
            file.write(header + start.frame)
        os.lseek(copy, 0, os.SEEK_SET)
        os.dup2(copy, source)
        os.close(copy)
        env = original_environment()
        del env["CSUPERVISOR_FALLBACK"]  # in case it names us
        for name in {*IGNORED_SIGNALS, "XFSZ"} - {"PIPE"}:
            _signal.signal(getattr(_signal, f"SIG{name}"), _signal.SIG_DFL)
        title = f"csupervisor: [{start.job_id}.{start.step_id}]"
        os.execve(program, [title, "--input-fd", str(source), "--output-fd", str(answer)], env)
    except (OSError, ValueError) as error:
        ignore_signals()
        start.notes.append(f"cannot run CSUPERVISOR_FALLBACK: {error}")


def _listen(start: Start) -> None:
    """A failure is told later, as a status: `ok=false` would leave the job stuck."""
    try:
        files.own_directory(sockets.DIRECTORY)
        files.clear(start.socket_path)
        listener = _socket.socket(_socket.AF_UNIX)
        os.umask(0o177)
        listener.bind(start.socket_path)
        listener.listen(64)
        start.listener = listener
    except OSError as error:
        start.notes.append(f"cannot listen on {start.socket_path}: {error}")
    finally:
        os.umask(0o022)


def _write(fd: int, data: bytes) -> bool:
    try:
        return os.write(fd, data) == len(data)
    except OSError:
        return False


def _complain(text: str) -> None:
    _write(2, f"csupervisor: {text}\n".encode(errors="backslashreplace"))
