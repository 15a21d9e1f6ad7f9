"""Making root's files in directories that a user may have got to first."""

import os
import socket
import stat
from contextlib import suppress

from ..rules.spec import SOCKETS


def remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


def listen(path: str) -> socket.socket:
    """Returns a socket that only we can reach, at a free name."""
    listener, umask = socket.socket(socket.AF_UNIX), os.umask(0o177)
    try:
        listener.bind(path)
    except OSError:
        listener.close()
        raise
    finally:
        os.umask(umask)
    listener.listen(socket.SOMAXCONN)
    return listener


def make_way(path: str) -> None:
    """Make a directory and its parents, such that no user can swap one of them for their own.

    One that all may write to gets the sticky bit, which takes nothing else from them.
    """
    place, open_to_all = "/", False
    for name in os.path.abspath(path).split("/"):
        place = os.path.join(place, name)
        if not os.path.lexists(place):
            os.makedirs(place, 0o755, exist_ok=True)
        if open_to_all and os.lstat(place).st_uid not in (0, os.geteuid()):
            where = "in a directory where anyone could have made it"
            raise PermissionError(f"{place} belongs to a user, {where}")
        mode = os.stat(place).st_mode
        if (open_to_all := bool(mode & stat.S_IWOTH)) and not mode & stat.S_ISVTX:
            os.chmod(place, stat.S_IMODE(mode) | stat.S_ISVTX)


def own_directory(path: str, mode: int = 0o755) -> None:
    """Make it, or take it over, so that nobody else can replace what we put in it.

    A daemonised craned has umask 0, so an earlier supervisor may have left it open to all.
    """
    us = os.geteuid()
    make_way(os.path.dirname(path))
    try:
        found = os.lstat(path)
    except FileNotFoundError:
        os.makedirs(path, mode, exist_ok=True)
    else:
        if not stat.S_ISDIR(found.st_mode) and found.st_uid != us:
            os.unlink(path)
            os.makedirs(path, mode, exist_ok=True)
    # A link is followed only if it is our own; in a sticky directory nobody else can then swap it.
    found = os.lstat(path)
    ours_to_follow = stat.S_ISLNK(found.st_mode) and found.st_uid == us
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | (0 if ours_to_follow else os.O_NOFOLLOW))
    try:
        found = os.fstat(fd)
        if found.st_uid != us:
            os.fchown(fd, us, os.getegid())
        # Sticky and ours, like /tmp itself, is safe for what we create; craned lists the sockets, though.
        if found.st_mode & 0o022 and (path == SOCKETS or not found.st_mode & stat.S_ISVTX):
            os.fchmod(fd, stat.S_IMODE(found.st_mode) & ~0o1022)
        if not os.path.samestat(found, os.stat(path)):
            raise OSError(f"{path} was replaced while it was being secured")
    finally:
        os.close(fd)


def clear(path: str) -> None:
    """Free a name, whatever has it."""
    try:
        os.unlink(path)
    except FileNotFoundError:
        pass
    except IsADirectoryError:
        os.rename(path, f"{path}.{os.urandom(4).hex()}")


def create(path: str, mode: int) -> int:
    """Open a new file, never an existing one or a link's target."""
    clear(path)
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
