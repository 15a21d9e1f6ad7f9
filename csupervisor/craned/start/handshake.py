"""A new worker, from its front's pipes to `SupervisorReady`. craned holds a node-wide lock until then."""

import asyncio
import os
import signal
import socket
from contextlib import suppress

from ...engine import neighbours
from ...procs import linux
from ...procs.launch import Launch, write_all
from ...procs.loop import run
from ...procs.waiting import race
from ...rules.settings import Settings
from ...rules.spec import EXTERN, SOCKETS, Inherited
from .. import admission, files, home, sockets
from ..extern.site import has_no_settings
from ..fronts import Front, SpareFront
from ..supervisor import Handshake
from ..wire.frame import Frame, decode
from ..worker import supervise
from . import protocol

MAX_FRAME_BYTES = 64 << 20
MAX_VARINT_BYTES = 10
FRAME_SECONDS = 30
PROOF_SECONDS = 3


def serve(front: socket.socket, fingerprint: bytes, inherited: Inherited, notes: list[str]) -> None:
    protocol.ignore_signals()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if os.getsid(0) != os.getpid():
        os.setsid()
    front.sendall(fingerprint)
    source, answer = socket.recv_fds(front, 1, 2, socket.MSG_CMSG_CLOEXEC)[1]
    try:
        header, data = _read_frame(source)
        frame = decode(data)
    except (ValueError, OSError) as error:
        _order(front, protocol.REFUSE, f"bad init frame on --input-fd: {error}")
        return
    os.close(source)
    fallback = os.environ.get("CSUPERVISOR_FALLBACK") if frame.is_foreign else None
    # Upstream would know neither of a failed Prolog nor of the site's settings.
    if fallback and (
        has_no_settings() if frame.spec.id == EXTERN else asyncio.run(_may_be_handed_over(frame))
    ):
        if not (error_text := _hand_over(front, frame, fallback, header + data)):
            return
        notes.append(f"cannot run CSUPERVISOR_FALLBACK: {error_text}")
    del data

    job, path = frame.spec.job, sockets.path_of(frame.spec.job.id, frame.spec.id)
    presence = neighbours.arrive(job.id, job.user.uid) if frame.spec.id == EXTERN else None
    listener: socket.socket | OSError
    try:  # a failure is told later, as a status: `ok=false` would leave the job stuck
        files.own_directory(SOCKETS)
        files.clear(path)
        listener = files.listen(path)
    except OSError as error:
        listener = error
    recovery = (frame.name, frame.node.log.path, frame.script_path)
    _order(front, protocol.WAIT, frame.title, *recovery)
    with suppress(OSError):  # craned is gone, and its successor will ask for our status or drop the job
        os.write(answer, protocol.READY)
    os.close(answer)
    # craned moves the front in its own hierarchies alone. A move can take the kernel milliseconds, so it comes last.
    home.leave_craneds_unit(linux.peer(front)[0])

    spare = Launch(
        ["/bin/sh", *protocol.shell_arguments(), *(os.fsdecode(_argument(one)) for one in recovery)],
        title=f"{frame.title} spare front",
        oom_score=protocol.OOM_SCORE,
        ignored_signals=protocol.IGNORED_SIGNALS,
    )

    async def main() -> int:
        fronts = Front(front), SpareFront(spare)
        await supervise(Handshake(frame, *fronts, listener, presence, inherited, notes))
        return 0

    run(main())


def _argument(text: str) -> bytes:
    return os.fsencode(text).replace(b"\0", b"")[:4096]


def _order(front: socket.socket, order: bytes, *details: str, fds: tuple[int, ...] = ()) -> None:
    data = b"\0".join([order, *map(_argument, details)])
    socket.send_fds(front, [data.ljust(protocol.ORDER_BYTES, b"\0")], fds)


def _read_frame(fd: int) -> tuple[bytes, bytes]:
    """Returns the length and the message. craned keeps the pipe open, so its end is never waited for."""

    def give_up(*_: object) -> None:
        raise ValueError(f"truncated: the rest did not come in {FRAME_SECONDS} s")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(FRAME_SECONDS)
    try:
        header = b""
        while not header or header[-1] & 0x80:
            if len(header) == MAX_VARINT_BYTES or not (byte := os.read(fd, 1)):
                raise ValueError("its length does not end")
            header += byte
        size = sum((byte & 0x7F) << (7 * index) for index, byte in enumerate(header))
        if size > MAX_FRAME_BYTES:
            raise ValueError(f"its {size} bytes are over the limit of {MAX_FRAME_BYTES >> 20} MiB")
        frame = bytearray()
        while len(frame) < size:
            if not (part := os.read(fd, min(size - len(frame), 1 << 16))):
                raise ValueError(f"truncated after {len(frame)} of {size} bytes")
            frame += part
        return header, bytes(frame)
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, signal.SIG_IGN)


async def _may_be_handed_over(frame: Frame) -> bool:
    answer = await race(admission.ask(frame.spec.job.id), timeout=PROOF_SECONDS)
    return bool(answer and not answer.refusal and answer.provision.settings == Settings())


def _hand_over(front: socket.socket, frame: Frame, program: str, data: bytes) -> str:
    """Have the front become upstream's supervisor. Returns why it could not."""
    home.leave_craneds_unit(linux.peer(front)[0])
    copy = linux.memory_file("init")
    write_all(copy, data)
    os.lseek(copy, 0, os.SEEK_SET)
    _order(front, protocol.HAND_OVER, frame.title, program, fds=(copy,))
    os.close(copy)
    return os.fsdecode(front.recv(4096))
