"""Linux's own ways to set and read a process's state.

prctl(2) goes through python-prctl where that is installed, and through libc where it is not.
"""

import ctypes
import os
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from .environ import environment_of

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
PF_EXITING, PF_FORKNOEXEC = 0x4, 0x40
PIDFD_OPEN = 434  # on every architecture
LIBC = ctypes.CDLL(None, use_errno=True)
RT_SIGACTION = {"x86_64": 13, "aarch64": 134, "riscv64": 134, "loongarch64": 134, "ppc64le": 173}
MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "riscv64": 279, "loongarch64": 279, "ppc64le": 360}
MFD_CLOEXEC = 1
FALLOC_FL_KEEP_SIZE, FALLOC_FL_PUNCH_HOLE = 1, 2


def libc(function: str, *arguments: object) -> int:
    """Call a function of libc's that sets errno when it fails."""
    if (result := int(getattr(LIBC, function)(*arguments))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _through_libc(option: int) -> Callable[[int], object]:
    return lambda value: libc("prctl", option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


try:
    import prctl
except ImportError:
    prctl = None
    set_subreaper = _through_libc(PR_SET_CHILD_SUBREAPER)
    set_parent_death_signal = _through_libc(PR_SET_PDEATHSIG)
else:
    set_subreaper = prctl.set_child_subreaper
    set_parent_death_signal = prctl.set_pdeathsig


def memory_file(name: str) -> int:
    """Call memfd_create(2), which conda-forge's Python lacks, and so does glibc before 2.27."""
    arguments = (os.fsencode(name), ctypes.c_long(MFD_CLOEXEC))
    number = MEMFD_CREATE.get(os.uname().machine)
    return libc("syscall", ctypes.c_long(number), *arguments) if number else libc("memfd_create", *arguments)


def punch_hole(fd: int, offset: int, size: int) -> None:
    """Give a part of a file back, where the file system can."""
    mode = FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE
    LIBC.fallocate64(fd, mode, ctypes.c_int64(offset), ctypes.c_int64(size))


def write_file(path: str, data: bytes) -> None:
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, data)
    finally:
        os.close(fd)


def open_pidfd(pid: int) -> int | None:
    """Returns a descriptor that is readable once the process has exited; None if it has, or before Linux 5.3."""
    fd = int(LIBC.syscall(ctypes.c_long(PIDFD_OPEN), ctypes.c_long(pid), ctypes.c_long(0)))
    return None if fd < 0 else fd


def peer(connection: socket.socket) -> tuple[int, int]:
    """Returns the pid and uid at the other end."""
    pid, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


def own_status(name: bytes) -> bytes:
    """Returns one value of /proc/self/status."""
    with open("/proc/self/status", "rb", buffering=0) as file:
        return file.read().partition(b"\n%b:" % name)[2].split(None, 1)[0]


def reset_reserved_signals() -> None:
    """posix_spawn, as under make, leaves glibc's two own signals ignored, and sigaction(3) will not touch them."""
    ignored = int(own_status(b"SigIgn"), 16)
    numbers = [number for number in (32, 33) if ignored >> (number - 1) & 1]
    if numbers and (call := RT_SIGACTION.get(os.uname().machine)):
        default = ctypes.create_string_buffer(64)
        for number in numbers:
            LIBC.syscall(ctypes.c_long(call), ctypes.c_long(number), default, None, ctypes.c_long(8))


def stat_fields(pid: int | str) -> list[bytes]:
    """Returns /proc/PID/stat from its third field on; the second is a name that may hold anything."""
    with open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()


def is_before_exec(pid: int) -> bool:
    """Returns whether a live process has been forked and has not yet run a program of its own."""
    try:
        fields = stat_fields(pid)
    except OSError:
        return False
    return fields[0] != b"Z" and bool(int(fields[6]) & PF_FORKNOEXEC)


def command_of(pid: int) -> bytes:
    """Returns the kernel's short name for a process, or nothing if it has gone."""
    with suppress(OSError), open(f"/proc/{pid}/comm", "rb") as file:
        return file.read().removesuffix(b"\n")
    return b""


def is_stopped(pid: int) -> bool:
    with suppress(OSError):
        return stat_fields(pid)[0] in b"Tt"
    return False


@cache
def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def process_identity(pid: int) -> str:
    """Returns a name that no later process with that pid has, or nothing if it has ended."""
    try:
        fields = stat_fields(pid)
    except OSError:
        return ""
    return "" if int(fields[6]) & PF_EXITING else f"{pid}/{int(fields[19])}/{boot_id()}"


def is_running(pid: int) -> bool:
    """Returns whether some process that has not exited has this pid. It costs far less than an identity."""
    try:
        return bool(os.readlink(f"/proc/{pid}/exe"))
    except OSError as error:
        return isinstance(error, PermissionError)


def is_alive(identity: str) -> bool:
    pid = identity.partition("/")[0]
    return pid.isdecimal() and process_identity(int(pid)) == identity


def set_title(title: str) -> None:
    """Set what `ps` shows. A title longer than the original command line is cut."""
    original_environment()  # python-prctl writes over it
    if prctl:
        with suppress(RuntimeError):  # it could not find argv
            prctl.set_proctitle(title)
            return
    with suppress(OSError), open("/proc/self/mem", "r+b", buffering=0) as memory:
        start, end = map(int, stat_fields("self")[45:47])
        memory.seek(start)
        memory.write(title.encode()[: end - start - 1].ljust(end - start, b"\0"))


@cache
def original_environment() -> dict[str, str]:
    return environment_of("self")
