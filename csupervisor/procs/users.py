"""Looking users up. A directory server may be slow, so a supervisor does it in a child."""

import os
import pwd
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from ..rules.spec import User
from . import helper, shortcuts
from .offload import Cancel
from .reaper import Reaper
from .shortcuts import Account

SECONDS = 120


async def look_up(reaper: Reaper, told: User, cancel: Cancel) -> tuple[User | None, User]:
    """Returns the user of those ids with all of their groups, if there is one, and who we run as. Raises NoAnswer."""

    def from_accounts(own: Account, account: Account, groups: list[int]) -> tuple[User | None, User]:
        return _user(told.uid, account, [*told.groups, *groups]), _ourselves_as(own)

    shortcut = shortcuts.user(told.uid, from_accounts)
    return await helper.ask(reaper, partial(_look_up, told), SECONDS, cancel, shortcut)


def _look_up(told: User) -> tuple[User | None, User]:
    with suppress(KeyError):
        return from_entry(pwd.getpwuid(told.uid), told.groups), ourselves()
    return None, ourselves()


def from_entry(entry: pwd.struct_passwd, gids: Sequence[int] = ()) -> User:
    """The first of `gids`, if any, is the primary group."""
    groups = [*gids, entry.pw_gid, *os.getgrouplist(entry.pw_name, entry.pw_gid)]
    return _user(entry.pw_uid, Account(entry.pw_name, entry.pw_dir, entry.pw_shell), groups)


def _user(uid: int, account: Account, groups: Sequence[int]) -> User:
    return User(account.name, uid, groups[0], tuple(dict.fromkeys(groups)), account.home, account.shell)


def ourselves() -> User:
    """Returns who we run as, whether or not the user database knows."""
    try:
        entry = pwd.getpwuid(os.geteuid())
    except KeyError:
        return _ourselves_as(Account(str(os.geteuid()), "/", "/bin/sh"))
    return _ourselves_as(Account(entry.pw_name, entry.pw_dir, entry.pw_shell))


def _ourselves_as(account: Account) -> User:
    return User(account.name, os.geteuid(), os.getegid(), tuple(os.getgroups()), account.home, account.shell)
