"""Looking users up. A directory server may be slow, so a supervisor does it in a child."""

import os
import pwd
from collections.abc import Sequence
from contextlib import suppress

from ..rules.spec import User

SECONDS = 120


def look_up(uid: int, gids: Sequence[int]) -> User | None:
    """Returns the user with all of their groups, if there is one. The first of `gids` is the primary group."""
    with suppress(KeyError):
        return from_entry(pwd.getpwuid(uid), gids)
    return None


def from_entry(entry: pwd.struct_passwd, gids: Sequence[int] = ()) -> User:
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
