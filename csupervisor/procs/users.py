"""Looking users up. A directory server may be slow, so a supervisor does it in a child."""

import os
import pwd
from collections.abc import Sequence
from contextlib import suppress

from ..rules.spec import User

SECONDS = 120


def look_up(told: User) -> tuple[User | None, User]:
    """Returns the user of those ids with all of their groups, if there is one, and who we run as."""
    with suppress(KeyError):
        return from_entry(pwd.getpwuid(told.uid), told.groups), ourselves()
    return None, ourselves()


def from_entry(entry: pwd.struct_passwd, gids: Sequence[int] = ()) -> User:
    """The first of `gids`, if any, is the primary group."""
    groups = tuple(dict.fromkeys([*gids, entry.pw_gid, *os.getgrouplist(entry.pw_name, entry.pw_gid)]))
    return User(entry.pw_name, entry.pw_uid, groups[0], groups, entry.pw_dir, entry.pw_shell)


def ourselves() -> User:
    """Returns who we run as, whether or not the user database knows."""
    user = User(str(os.geteuid()), os.geteuid(), os.getegid(), tuple(os.getgroups()))
    try:
        entry = pwd.getpwuid(user.uid)
    except KeyError:
        return user
    return user._replace(name=entry.pw_name, home=entry.pw_dir, shell=entry.pw_shell)
