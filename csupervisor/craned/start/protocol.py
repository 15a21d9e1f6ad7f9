"""What a front and its worker say to each other, over a stream socket.

1. The worker sends the fingerprint of the front that started its template.
2. The front sends one byte, with craned's two pipes.
3. The worker reads the frame, and sends an order of ORDER_BYTES: words, each ended by a NUL.
4. When the step is over, the worker sends the front's exit status as a line.
"""

import _signal

RUN_DIRECTORY = "/run/csupervisor"  # root's alone, and no cleaner visits it
FINGERPRINT_BYTES = 8
ORDER_BYTES = 16384
WAIT = b"wait"  # the title, and the recovery command's arguments
REFUSE = b"refuse"  # why
HAND_OVER = b"hand over"  # the title and a program, with a copy of the frame; answered only if the exec fails
READY, NOT_READY = b"\x02\x08\x01", b"\x00"  # SupervisorReady, for craned
IGNORED_SIGNALS = [
    getattr(_signal, f"SIG{name}")
    for name in ("INT", "TERM", "HUP", "QUIT", "TSTP", "PIPE", "USR1", "USR2", "ALRM")
]


def ignore_signals() -> None:
    """We start in craned's process group, and must outlive what is sent to it."""
    for number in IGNORED_SIGNALS:
        _signal.signal(number, _signal.SIG_IGN)
