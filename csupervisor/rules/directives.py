"""What a task prolog says on its standard output: `export`, `unset` and `print`."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from .text import printable

BLANKS = b" \t\f\r"
MAX_WARNINGS = 20
MAX_VARIABLE_BYTES = 131072  # with one this long, exec would refuse the task and its epilogs

Changes = dict[str, str | None]  # None unsets


class Directives(NamedTuple):
    changes: Changes
    printed: bytes
    warnings: list[str]


def parse_directives(output: bytes, *, cut: bool = False) -> Directives:
    """`cut` says that the script wrote more than this, so an unfinished last line is not whole."""
    *whole, last = output.split(b"\n")
    changes: Changes = {}
    printed, warnings, skipped = bytearray(), [], 0
    for number, raw in enumerate(whole if cut else [*whole, last], 1):
        line = raw.removesuffix(b"\r")
        keyword = next((word for word in (b"export", b"unset", b"print") if line.startswith(word)), None)
        if keyword is None or line[len(keyword) : len(keyword) + 1] not in BLANKS:
            continue
        rest = line[len(keyword) :].lstrip(BLANKS)
        name, equals, value = rest.partition(b"=")
        name = name.rstrip(BLANKS)
        valid = name.isascii() and name.decode().isidentifier()
        fault = ""
        if b"\0" in line:
            fault = "holds a NUL"
        elif keyword == b"export" and len(rest) >= MAX_VARIABLE_BYTES:
            fault = "is too long for an environment"
        elif keyword == b"export" and valid and equals:
            changes[name.decode()] = os.fsdecode(value.lstrip(BLANKS))
        elif keyword == b"unset" and valid and not equals:
            changes[name.decode()] = None
        elif keyword == b"print" and line != keyword:
            printed += rest + b"\n"
        else:
            fault = "is malformed"
        if fault and (skipped := skipped + 1) <= MAX_WARNINGS:
            warnings.append(f"skipped line {number}, which {fault}: {printable(line, 60)}")
    if skipped > MAX_WARNINGS:
        warnings.append(f"skipped {skipped - MAX_WARNINGS} more lines")
    if cut:
        warnings.append(f"skipped line {len(whole) + 1} and all after it: the output passed MaxOutputSize")
    return Directives(changes, bytes(printed), warnings)


def changed(env: Mapping[str, str], changes: Mapping[str, str | None]) -> dict[str, str]:
    return {name: value for name, value in {**env, **changes}.items() if value is not None}


def pack(changes: Changes) -> bytes:
    """No longer than the lines that made them. Packed changes may be joined."""
    entries = (name if value is None else f"{name}={value}" for name, value in changes.items())
    return os.fsencode("".join(f"{entry}\0" for entry in entries))


def unpack(data: bytes) -> Changes:
    entries = (entry.partition("=") for entry in os.fsdecode(data).split("\0")[:-1])
    return {name: value if equals else None for name, equals, value in entries if name}
