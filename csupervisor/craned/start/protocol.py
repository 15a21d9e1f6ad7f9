"""What a front and its worker say to each other, over a stream socket, and how a front waits.

1. The worker sends the fingerprint of the front that started its template.
2. The front sends one byte, with craned's two pipes.
3. The worker reads the frame, and sends an order of ORDER_BYTES: words, each ended by a NUL.
4. When the step is over, the worker sends the front's exit status as a line.
"""

import _signal
import os
import sys

RUN_DIRECTORY = "/run/csupervisor"  # root's alone, and no cleaner visits it
FINGERPRINT_BYTES = 8
ORDER_BYTES = 16384
WAIT = b"wait"  # the title, and the recovery command's arguments
REFUSE = b"refuse"  # why
HAND_OVER = b"hand over"  # the title and a program, with a copy of the frame; answered only if the exec fails
READY, NOT_READY = b"\x02\x08\x01", b"\x00"  # SupervisorReady, for craned
OOM_SCORE = -1000  # a front is never the OOM killer's choice
_IGNORED = ("INT", "TERM", "HUP", "QUIT", "TSTP", "PIPE", "USR1", "USR2", "ALRM")
IGNORED_SIGNALS = [getattr(_signal, f"SIG{name}") for name in _IGNORED]


def ignore_signals() -> None:
    """We start in craned's process group, and must outlive what is sent to it."""
    for number in IGNORED_SIGNALS:
        _signal.signal(number, _signal.SIG_IGN)


def wait(worker: int, title: bytes, recovery: list[bytes]) -> None:
    """Become `front.sh`. `recovery` is the arguments of `craned.recover`."""
    if os.getpgrp() != os.getpid():
        os.setsid()  # craned's sweep signals groups, and should reach us
    try:
        with open("/proc/self/oom_score_adj", "wb", buffering=0) as file:
            file.write(b"%d" % OOM_SCORE)
    except OSError:  # the worker meets the same refusal, and logs it
        pass
    null = os.open(os.devnull, os.O_RDWR)
    for fd, target in ((worker, 0), (null, 1), (null, 2)):
        os.dup2(fd, target)
    os.chdir("/")
    arguments = [*map(os.fsencode, shell_arguments()), *recovery]
    os.execve("/bin/sh", [title, *arguments], {})


def shell_arguments() -> list[str]:
    """Returns those that make a front of /bin/sh, but for the arguments of `craned.recover` at their end."""
    script = os.path.join(os.path.dirname(__file__), "front.sh")
    python = [sys.executable, "-E", "-P", "-Xutf8", "-m", "csupervisor.craned.recover"]
    names = (name for name in os.environ if name.startswith(("CSUPERVISOR_", "LD_LIBRARY_")) or name == "TZ")
    variables = [f"{name}={os.environ[name]}" for name in names if name.isidentifier()]
    return [script, *variables, *python]
