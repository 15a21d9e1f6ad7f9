"""Looking users up."""

import os
import pwd
from collections.abc import Sequence

from ..rules.spec import User


def from_entry(entry: pwd.struct_passwd, gids: Sequence[int] = ()) -> User:
    """The user with all of their groups. The first of `gids`, if any, is the primary one."""
    groups = tuple(dict.fromkeys([*gids, entry.pw_gid, *os.getgrouplist(entry.pw_name, entry.pw_gid)]))
    return User(entry.pw_name, entry.pw_uid, groups[0], groups, entry.pw_dir, entry.pw_shell)


def ourselves() -> User:
    """Who we run as, whether or not the user database knows."""
    user = User(str(os.geteuid()), os.geteuid(), os.getegid(), tuple(os.getgroups()))
    try:
        entry = pwd.getpwuid(user.uid)
    except KeyError:
        return user
    return user._replace(name=entry.pw_name, home=entry.pw_dir, shell=entry.pw_shell)
