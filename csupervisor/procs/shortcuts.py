"""The questions that the packages' C program answers, in `package/native/helper.c`, so that no fork has to.

It knows only the plain cases. `meaning` makes an answer into the value that the fork would have given, or into
None if that takes the fork after all. So does an error in it.
"""

import os
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Shortcut(NamedTuple, Generic[T]):
    question: bytes
    meaning: Callable[[bytes], T | None]


class RegularFile(NamedTuple):
    mode: int
    size: int
    modified_ns: int
    head: bytes  # read after the others


class Account(NamedTuple):
    name: str
    home: str
    shell: str


def _question(letter: bytes, number: int, path: str) -> bytes:
    name = os.fsencode(path)
    return b"%b%d %b\0" % (letter, number, b"" if b"\0" in name else name)  # no file has either name


def file(path: str, most_bytes: int, meaning: Callable[[RegularFile], T | None]) -> Shortcut[T]:
    def read(answer: bytes) -> T | None:
        numbers, _, head = answer.partition(b"\0")
        mode, size, modified_ns = map(int, numbers.split())
        return meaning(RegularFile(mode, size, modified_ns, head))

    return Shortcut(_question(b"f", most_bytes, path), read)


def directory(path: str, meaning: Callable[[list[str]], T]) -> Shortcut[T]:
    """`meaning` gets the names of all entries but directories. No link is followed."""
    return Shortcut(_question(b"d", 0, path), lambda answer: meaning(os.fsdecode(answer).split("/")[1:-1]))


def user(uid: int, meaning: Callable[[Account, Account, list[int]], T]) -> Shortcut[T]:
    """`meaning` gets our own account, the user's, and the user's groups with the primary one first."""

    def read(answer: bytes) -> T:
        *fields, groups = os.fsdecode(answer).split("\0")
        return meaning(Account(*fields[:3]), Account(*fields[3:]), list(map(int, groups.split())))

    return Shortcut(_question(b"u", uid, ""), read)
