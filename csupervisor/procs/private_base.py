"""Where a job's private directories are kept on the node. All of this can block."""

import errno
import os
import stat
import struct
from contextlib import suppress
from itertools import accumulate

from ..rules.errors import Problem
from ..rules.settings import SHM, PrivateDirs

ACL_VERSION, ACL_OWNER, ACL_USER, ACL_GROUP, ACL_MASK, ACL_OTHER = 2, 1, 2, 4, 16, 32


class BaseIsFull(Problem):
    """Any job can bring that about, and it passes with that job."""


def check_base(base: str) -> None:
    """Raise Problem if a user could swap what we make in this directory for something of their own."""
    for path in (base, os.path.realpath(base)):
        places = accumulate(path.split("/")[1:], os.path.join, initial="/")
        for place in filter(os.path.lexists, places):
            found = os.lstat(place)
            if found.st_uid not in (0, os.geteuid()):
                raise Problem(f"{place} belongs to uid {found.st_uid}, who could replace what is in it")
            if stat.S_ISDIR(found.st_mode) and found.st_mode & 0o022 and not found.st_mode & stat.S_ISVTX:
                raise Problem(f"others can write to {place}, and it is not sticky")


def make_directories(private: PrivateDirs) -> None:
    base = os.path.dirname(private.root)
    for path in private.paths:
        if not os.path.isdir(path):
            raise Problem(f"PrivateDirs: {path} is not a directory on this node")
    os.umask(0o022)
    try:
        check_base(base)
        with suppress(FileExistsError):
            os.mkdir(base)
        check_base(base)  # a user may have been quicker
        os.mkdir(private.root, 0o700)
        for path in set(private.paths) - {SHM}:
            os.makedirs(private.root + path)
            os.chmod(private.root + path, 0o1777)
    except OSError as error:
        kind = BaseIsFull if error.errno in (errno.ENOSPC, errno.EDQUOT) else Problem
        raise kind(f"PrivateBase: cannot use {base}: {error.strerror}") from error
    except Problem as problem:
        raise Problem(f"PrivateBase: cannot use {base}: {problem}") from problem


def is_ours(root: str) -> bool:
    """Returns whether the job's root is still there. After a reboot, something of that name may be a user's."""
    try:
        found = os.lstat(root)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid()


def let_user_in(root: str, uid: int) -> None:
    """Let one user pass through the job's root, which stays ours, by an access control list."""
    rights = {ACL_OWNER: 0o7, ACL_USER: 0o1, ACL_GROUP: 0, ACL_MASK: 0o1, ACL_OTHER: 0}
    entries = (struct.pack("<HHI", whom, right, uid) for whom, right in rights.items())
    acl = struct.pack("<I", ACL_VERSION) + b"".join(entries)
    os.setxattr(root, "system.posix_acl_access", acl, follow_symlinks=False)
