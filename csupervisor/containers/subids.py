"""A user's subordinate ids, as /etc/subuid and /etc/subgid give them. This may block, so it runs in a child."""

import fcntl
import os
import pwd
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from ..rules.errors import Problem
from ..rules.spec import User
from .spec import SubidRule, Subids

NO_ID = 2**32 - 1


class Range(NamedTuple):
    start: int
    length: int


def ranges_of_account(user: User, subids: Subids) -> tuple[Range, Range]:
    """An entry lasts, so it must not depend on the group under which one job was submitted."""
    with suppress(KeyError):  # no job of an unknown user runs
        user = user._replace(gid=pwd.getpwuid(user.uid).pw_gid)
    return ranges(user, subids)


def ranges(user: User, subids: Subids, etc: str = "/etc") -> tuple[Range, Range]:
    """Returns the user's first range of uids and of gids. Managed ones are entered in both files, or in neither."""
    uids, gids = _Table(f"{etc}/subuid", user), _Table(f"{etc}/subgid", user)
    if not subids.managed:
        return uids.first(), gids.first()
    wanted = {
        uids: _allotted(user.uid, subids.uids, "uid"),
        gids: _allotted(user.gid, subids.gids, "gid"),
    }
    with open(os.open(f"{etc}/.pwd.lock", os.O_WRONLY | os.O_CREAT, 0o600), "w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)  # lckpwdf(3), which useradd and usermod take too
        # Members of one primary group share its range by design, so only uids must not overlap.
        uids.check_unshared(wanted[uids])
        for table in [table for table, allotted in wanted.items() if table.lacks(allotted)]:
            table.append(wanted[table])
    return wanted[uids], wanted[gids]


def _allotted(number: int, rules: Sequence[SubidRule], kind: str) -> Range:
    for rule in rules:
        if 0 <= number - rule.id < rule.id_count:
            found = Range(rule.subid_start + (number - rule.id) * rule.subid_size, rule.subid_size)
            return _usable(found, f"the SubId mapping of {kind} {number}")
    raise Problem(f"no SubId mapping in the cluster's configuration covers {kind} {number}")


def _usable(found: Range, source: str) -> Range:
    if not 0 < found.start < found.start + found.length <= NO_ID:
        raise Problem(f"{source} gives {found.length} ids from {found.start}, which cannot be mapped")
    return found


class _Table:
    def __init__(self, path: str, user: User) -> None:
        self._path, self._user = path, user

    def _text(self) -> bytes:
        try:
            with open(self._path, "rb") as file:
                return file.read()
        except FileNotFoundError:
            return b""

    def _ranges(self, *, own: bool) -> list[Range]:
        names = (self._user.name, str(self._user.uid))
        rows = (os.fsdecode(line).split(":") for line in self._text().splitlines())
        sound = (row for row in rows if len(row) == 3 and row[1].isdecimal() and row[2].isdecimal())
        return [Range(int(start), int(length)) for name, start, length in sound if (name in names) == own]

    def first(self) -> Range:
        if not (own := self._ranges(own=True)):
            raise Problem(f"a user namespace needs a range for {self._user.name} in {self._path}")
        return _usable(own[0], self._path)

    def check_unshared(self, wanted: Range) -> None:
        for other in self._ranges(own=False):
            if other.start < wanted.start + wanted.length and wanted.start < other.start + other.length:
                ours = f"the range of {self._user.name} from {wanted.start}"
                raise Problem(f"{ours} overlaps another user's in {self._path}")

    def lacks(self, wanted: Range) -> bool:
        own = self._ranges(own=True)
        if own and own[0] != wanted:
            raise Problem(
                f"{self._path} gives {self._user.name} {own[0].length} ids from {own[0].start},"
                f" where the cluster's configuration gives {wanted.length} from {wanted.start}"
            )
        return not own

    def append(self, wanted: Range) -> None:
        gap = "" if self._text()[-1:] in (b"", b"\n") else "\n"
        with open(self._path, "ab") as file:
            file.write(os.fsencode(f"{gap}{self._user.name}:{wanted.start}:{wanted.length}\n"))
