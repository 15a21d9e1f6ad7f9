"""The mount and IPC namespaces in which a job has directories of its own. All of this runs in children.

Without root, a user namespace gives the right to make them. A job's user can change what is in these
directories at any moment, so root reaches that only through descriptors, and follows no link there.
"""

import ctypes
import errno
import fcntl
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import PurePath

from ..rules.errors import Problem
from ..rules.settings import SHM, PrivateDirs
from ..rules.spec import User
from . import linux

NEW_MOUNT, NEW_IPC, NEW_USER = 0x20000, 0x8000000, 0x10000000
MS_NOSUID, MS_NODEV, MS_NOEXEC, MS_REMOUNT, MS_BIND, MS_REC, MS_SLAVE = 2, 4, 8, 32, 1 << 12, 1 << 14, 1 << 19
FIRST_COVERED_FD = 20  # the holder has the node's own directories from here up, in the order of their paths
PLACE = os.O_PATH | os.O_NOFOLLOW

Covered = Mapping[str, int]  # a descriptor of the node's own directory, by the path that now hides it


def _mount(
    source: str, target: str, flags: int, kind: bytes | None = None, data: bytes | None = None
) -> None:
    linux.libc("mount", os.fsencode(source), os.fsencode(target), kind, ctypes.c_ulong(flags), data)


def _at(fd: int) -> str:
    return f"/proc/self/fd/{fd}"


def _unshare(kinds: int) -> None:
    """Mounts that the node makes later still arrive here, and none of ours reaches the node."""
    uid, gid = os.geteuid(), os.getegid()
    linux.libc("unshare", kinds | (NEW_USER if uid else 0))
    if uid:
        linux.write_file("/proc/self/setgroups", b"deny")
        linux.write_file("/proc/self/uid_map", b"%d %d 1" % (uid, uid))
        linux.write_file("/proc/self/gid_map", b"%d %d 1" % (gid, gid))
    _mount("none", "/", MS_REC | MS_SLAVE)


def check_base(base: str) -> None:
    """Raise Problem if a user could swap what we make in this directory for something of their own."""
    for path in (PurePath(base), PurePath(os.path.realpath(base))):
        for place in filter(os.path.lexists, (path, *path.parents)):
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
    except (OSError, Problem) as error:
        raise Problem(f"PrivateBase: cannot use {base}: {getattr(error, 'strerror', error)}") from error


def is_ours(root: str) -> bool:
    """Returns whether the job's root is still there. After a reboot, something of that name may be a user's."""
    try:
        found = os.lstat(root)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid()


def build(private: PrivateDirs) -> tuple[Covered, int | None]:
    """Move into new namespaces. Returns the directories that are now covered, and the job's root if that is there."""
    _unshare(NEW_MOUNT | NEW_IPC)
    root, covered = os.open(private.root, os.O_RDONLY) if is_ours(private.root) else None, {}
    for path in private.paths:
        covered[path] = os.open(path, os.O_PATH | os.O_DIRECTORY)
        restrictions = MS_NOSUID | MS_NODEV | os.statvfs(path).f_flag & MS_NOEXEC
        if path == SHM or root is None:  # its pages count against the job's memory, which is its bound
            _mount("tmpfs", path, restrictions, b"tmpfs", b"mode=1777,size=100%")
        else:
            _mount(_at(root) + path, path, MS_BIND | MS_REC)
            _mount("none", path, MS_BIND | MS_REMOUNT | restrictions | os.statvfs(path).f_flag & MS_NOEXEC)
    return covered, root


def hold(private: PrivateDirs) -> None:
    """Make the job's namespaces, and keep what others need of them open across an exec."""
    covered, root = build(private)
    if root is None:
        raise Problem(f"{private.root} has been removed")
    fcntl.flock(root, fcntl.LOCK_SH)  # systemd-tmpfiles passes over a directory that is locked
    kept = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 2 * FIRST_COVERED_FD) for fd in (*covered.values(), root)]
    for number, fd in enumerate(kept, FIRST_COVERED_FD):
        os.dup2(fd, number)


def join(private: PrivateDirs) -> Covered:
    """Move into the holder's namespaces. Raises ProcessLookupError, having done nothing, if it has gone."""
    process = f"/proc/{private.holder.partition('/')[0]}"
    try:
        kinds = ("user", "ipc", "mnt") if os.geteuid() else ("ipc", "mnt")
        spaces = [os.open(f"{process}/ns/{kind}", os.O_RDONLY) for kind in kinds]
        numbered = enumerate(private.paths, FIRST_COVERED_FD)
        covered = {path: os.open(f"{process}/fd/{number}", os.O_PATH) for number, path in numbered}
    except OSError:
        if linux.is_alive(private.holder):
            raise
        spaces = []
    if not (spaces and linux.is_alive(private.holder)):  # only now is it sure that the pid was the holder's
        raise ProcessLookupError(errno.ESRCH, "the process that held them has been killed")
    for space in spaces:
        linux.libc("setns", space, 0)
        os.close(space)
    return covered


def enter(private: PrivateDirs, user: User, needed: Iterable[str]) -> None:
    """Move into the job's namespaces or, after a reboot or the holder's death, into new ones with its files."""
    try:
        covered = join(private)
    except ProcessLookupError:
        entries = entries_on_the_way(private, user, needed)
        covered = build(private)[0]
        for directory, name in entries:
            let_through(covered, user, directory, name)
    for fd in covered.values():
        os.close(fd)


@contextmanager
def _with_the_rights_of(user: User) -> Iterator[None]:
    if os.geteuid():
        yield
        return
    groups, gid = os.getgroups(), os.getegid()
    os.setgroups(user.groups)
    os.setegid(user.gid)
    os.seteuid(user.uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(gid)
        os.setgroups(groups)


def entries_on_the_way(
    private: PrivateDirs, user: User, paths: Iterable[str]
) -> dict[tuple[str, str], set[str]]:
    """Returns the names directly in a private directory that these paths lead through, each with its paths.

    Call it outside the job's namespaces.
    """
    found: dict[tuple[str, str], set[str]] = {}
    with _with_the_rights_of(user):
        directories = {os.path.realpath(directory): directory for directory in private.paths}
        for path in paths:
            for way in {PurePath(path), PurePath(os.path.realpath(path))}:
                for place in (way, *way.parents):
                    directory = directories.get(os.path.realpath(place.parent))
                    if directory and place.name not in ("", ".."):
                        found.setdefault((directory, place.name), set()).add(path)
    return found


def let_through(covered: Covered, user: User, directory: str, name: str, *, create: bool = False) -> bool:
    """Show the job the node's file or directory of that name. Returns False if it has one of its own."""
    path, on_node = f"{directory}/{name}", covered[directory]
    own = os.lstat(path) if os.path.lexists(path) else None
    is_free = own is None or _is_mount_point_of_ours(own)
    with _with_the_rights_of(user):
        if create and is_free:
            with suppress(FileExistsError):
                os.mknod(name, 0o644 | stat.S_IFREG, dir_fd=on_node)
        try:
            found = os.fstat(source := os.open(name, PLACE, dir_fd=on_node))
        except (FileNotFoundError, PermissionError):
            return is_free
        is_link = stat.S_ISLNK(found.st_mode)
        if (
            is_link and own is None and found.st_uid in (0, user.uid)
        ):  # the kernel would not follow a stranger's
            with suppress(FileExistsError):
                os.symlink(os.readlink("", dir_fd=source), path)
    if is_free and not is_link:
        with suppress(FileExistsError):  # another step is doing the same
            os.mkdir(path, 0) if stat.S_ISDIR(found.st_mode) else os.mknod(path, stat.S_IFREG)
        if _is_mount_point_of_ours(os.fstat(target := os.open(path, PLACE))):
            _mount(_at(source), _at(target), MS_BIND | MS_REC)
        os.close(target)
    os.close(source)
    return os.path.islink(path) if is_link else os.path.samestat(found, os.lstat(path))


def _is_mount_point_of_ours(found: os.stat_result) -> bool:
    """Returns whether it is what `let_through` makes to mount on, with nothing mounted on it here."""
    return found.st_uid == os.geteuid() and not stat.S_IMODE(found.st_mode) & 0o777


def hide_mounts_in(directory: str) -> None:
    """From now on, see this directory with nothing mounted beneath it.

    `rm --one-file-system` would empty a directory that a Prolog has bound there from the same file system.
    """
    _unshare(NEW_MOUNT)
    _mount(directory, directory, MS_BIND)
