"""Denying devices on v2, which has no control file for it, and reading a pinned BPF map."""

import ctypes
import errno
import os
import struct
from collections.abc import Iterable
from typing import NamedTuple

from .files import failure

SYSCALL = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "loongarch64": 280, "ppc64le": 361}
MAP_LOOKUP, MAP_NEXT_KEY, PROG_LOAD, OBJ_GET, PROG_ATTACH, OBJ_INFO = 1, 4, 5, 7, 8, 15
PROG_TYPE_DEVICE, ATTACH_DEVICE, ALLOW_MULTI = 15, 6, 2
LOAD_WORD, MOVE, AND, SHIFT_RIGHT = 0x61, 0xB7, 0x57, 0x77
JUMP, IF_NOT_EQUAL, IF_ANY_BIT, EXIT = 0x05, 0x55, 0x45, 0x95
ATTR_BYTES = 128


class Device(NamedTuple):
    kind: int  # block 1, character 2
    major: int
    minor: int
    access: int  # mknod 1, read 2, write 4


def call(command: int, layout: str, *fields: int | ctypes.Array[ctypes.c_char]) -> int:
    """Call bpf(2). A buffer among the fields is passed by address."""
    if (number := SYSCALL.get(os.uname().machine)) is None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    values = (field if isinstance(field, int) else ctypes.addressof(field) for field in fields)
    attr = ctypes.create_string_buffer(struct.pack(f"={layout}", *values), ATTR_BYTES)
    syscall = ctypes.CDLL(None, use_errno=True).syscall
    result = syscall(ctypes.c_long(number), ctypes.c_long(command), attr, ctypes.c_long(ATTR_BYTES))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(result)


def read_map(path: str) -> dict[bytes, bytes]:
    """Returns all that a pinned hash map holds. Entries may come and go meanwhile."""
    found, fd = {}, None
    try:
        fd = call(OBJ_GET, "Q", ctypes.create_string_buffer(os.fsencode(path)))
        info = ctypes.create_string_buffer(16)
        call(OBJ_INFO, "IIQ", fd, len(info), info)
        key, value = (ctypes.create_string_buffer(size) for size in struct.unpack("=8xII", info.raw))
        previous: int | ctypes.Array[ctypes.c_char] = 0
        while _if_present(MAP_NEXT_KEY, fd, previous, key):
            if _if_present(MAP_LOOKUP, fd, key, value):
                found[key.raw] = value.raw
            previous = key
    except OSError as error:
        raise failure(f"read the BPF map {path}", error) from error
    finally:
        if fd is not None:
            os.close(fd)
    return found


def _if_present(command: int, fd: int, *buffers: int | ctypes.Array[ctypes.c_char]) -> bool:
    try:
        call(command, "I4xQQ", fd, *buffers)
    except FileNotFoundError:
        return False
    return True


def _program(devices: Iterable[Device]) -> bytes:
    """Returns 0 for an access to one of the devices, and 1 for any other."""
    # (operation, destination register, source register, offset, constant)
    code = [(LOAD_WORD, 2, 1, 0, 0), (SHIFT_RIGHT, 2, 0, 0, 16)]  # access
    code += [(LOAD_WORD, 3, 1, 0, 0), (AND, 3, 0, 0, 0xFFFF)]  # kind
    code += [(LOAD_WORD, 4, 1, 4, 0), (LOAD_WORD, 5, 1, 8, 0)]  # major, minor
    for device in devices:
        code += [
            (IF_NOT_EQUAL, 3, 0, 6, device.kind),
            (IF_NOT_EQUAL, 4, 0, 5, device.major),
            (IF_NOT_EQUAL, 5, 0, 4, device.minor),
            (IF_ANY_BIT, 2, 0, 1, device.access),
            (JUMP, 0, 0, 2, 0),
            (MOVE, 0, 0, 0, 0),
            (EXIT, 0, 0, 0, 0),
        ]
    code += [(MOVE, 0, 0, 0, 1), (EXIT, 0, 0, 0, 0)]
    packed = (struct.pack("<BBhi", op, source << 4 | target, *rest) for op, target, source, *rest in code)
    return b"".join(packed)


def deny(directory: str, devices: Iterable[Device]) -> None:
    """Keep the cgroup and all below it from these devices, for as long as it exists."""
    code, fds = _program(devices), []
    try:
        fds.append(os.open(directory, os.O_RDONLY | os.O_DIRECTORY))
        buffers = ctypes.create_string_buffer(code), ctypes.create_string_buffer(b"")  # it needs no licence
        fds.append(call(PROG_LOAD, "IIQQ", PROG_TYPE_DEVICE, len(code) // 8, *buffers))
        call(PROG_ATTACH, "IIII", *fds, ATTACH_DEVICE, ALLOW_MULTI)
    except OSError as error:
        raise failure(f"deny devices to {directory}", error) from error
    finally:
        for fd in fds:
            os.close(fd)
