"""Showing a job one of the node's own files or directories, inside a private directory. All of this runs in children.

The job's user can change both sides at any moment. So the node's side is opened with that user's rights, and a
mount goes only from one descriptor to another, onto a mount point that we have made.
"""

import os
import stat
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import NamedTuple

from ..rules.settings import SHM, PrivateDirs
from ..rules.spec import User
from . import namespaces
from .mounts import MS_BIND, MS_REC, acting_as, detach, mount
from .namespaces import Hidden

MOST_LINKS = 40  # in one path, as in the kernel
NOT_FOLLOWED = os.O_PATH | os.O_NOFOLLOW


class Name(NamedTuple):
    """One that is directly in a private directory."""

    directory: str
    name: str

    @property
    def path(self) -> str:
        return f"{self.directory}/{self.name}"


def names_on_the_way(private: PrivateDirs, path: str) -> list[Name]:
    """Returns those through which a path leads, in order. Call it outside the namespaces, with the user's rights."""
    directories = {os.path.realpath(directory): directory for directory in private.paths}
    found, here, ahead, links = [], "/", path.split("/"), 0
    while ahead:
        name = ahead.pop(0)
        there = os.path.normpath(os.path.join(here, name))
        if here in directories and name not in ("", ".", ".."):
            found.append(Name(directories[here], name))
        if os.path.islink(there) and (links := links + 1) <= MOST_LINKS:
            target = os.readlink(there)
            here, ahead = "/" if os.path.isabs(target) else here, target.split("/") + ahead
        else:
            here = there
    return found


def enter(private: PrivateDirs, user: User, needed: Iterable[str]) -> None:
    """Move into the job's namespaces or, after a reboot or the holder's death, into new ones with its files."""
    try:
        hidden = namespaces.join(private)
    except ProcessLookupError:
        with acting_as(user):
            names = {name for path in needed for name in names_on_the_way(private, path)}
        hidden = namespaces.build(private)
        for name in names:
            let_through(hidden, user, name)
    for fd in filter(None, (*hidden.covered.values(), hidden.root)):
        os.close(fd)


def is_the_jobs_own(hidden: Hidden, name: Name) -> bool:
    """Returns whether the job has something of that name that will go with it."""
    own = _status(name.path)
    return bool(own and not (stat.S_ISLNK(own.st_mode) or _is_mount_point(own) or _is_bound(hidden, name)))


def forget_if_replaced(hidden: Hidden, name: Name) -> None:
    """Stop showing what the node had under this name, if it now has something else."""
    own, nodes = _status(name.path), _status(name.name, hidden.covered[name.directory])
    if own and _is_bound(hidden, name) and not (nodes and os.path.samestat(own, nodes)):
        detach(name.path)


def let_through(hidden: Hidden, user: User, name: Name) -> None:
    """Nothing is done if the job has something of that name, or if the node has nothing."""
    if (own := _status(name.path)) and not _is_mount_point(own):
        return
    with ExitStack() as stack:
        with acting_as(user):
            try:
                source = os.open(name.name, NOT_FOLLOWED, dir_fd=hidden.covered[name.directory])
            except (FileNotFoundError, PermissionError):
                return
            stack.callback(os.close, source)
            found = os.fstat(source)
            if stat.S_ISLNK(found.st_mode):
                if found.st_uid in (0, user.uid):  # the kernel would not follow a stranger's
                    with suppress(FileExistsError):
                        os.symlink(os.readlink("", dir_fd=source), name.path)
                return
        _make_mount_point(name.path, own, is_directory=stat.S_ISDIR(found.st_mode))
        stack.callback(os.close, target := os.open(name.path, NOT_FOLLOWED))
        if _is_mount_point(os.fstat(target)):
            mount(f"/proc/self/fd/{source}", f"/proc/self/fd/{target}", MS_BIND | MS_REC)


def _make_mount_point(path: str, earlier: os.stat_result | None, *, is_directory: bool) -> None:
    if earlier and stat.S_ISDIR(earlier.st_mode) != is_directory:
        (os.unlink if is_directory else os.rmdir)(path)
    with suppress(FileExistsError):  # another step may be doing the same
        if is_directory:
            os.mkdir(path, 0)
        else:
            os.mknod(path, stat.S_IFREG)


def _is_mount_point(found: os.stat_result) -> bool:
    """Ours have no permissions, so nothing can be written to one that has lost its mount."""
    return found.st_uid == os.geteuid() and not found.st_mode & 0o777


def _is_bound(hidden: Hidden, name: Name) -> bool:
    """Returns whether it is a mount that `let_through` has made, and not one of the Prolog's."""
    if not (own := _status(name.path)) or _is_mount_point(own):
        return False
    if name.directory == SHM or hidden.root is None:
        return own.st_dev != os.stat(name.directory).st_dev
    beneath = _status(name.path.lstrip("/"), hidden.root)
    return bool(beneath and _is_mount_point(beneath))


def _status(path: str, directory: int | None = None) -> os.stat_result | None:
    with suppress(FileNotFoundError):
        return os.lstat(path, dir_fd=directory)
    return None
