"""A directory that only we can change, and versioned files in it.

Everything goes through the directory's descriptor, so what was checked is what is used. A directory is made
at its first write, so reading works on a disk that is full or read-only.
"""

import errno
import fcntl
import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, TypeVar

from ..rules.errors import Problem
from . import schema

FORMAT = 1
RUN = "/run/csupervisor"
MARKS = f"{RUN}/struck"  # see `strike`

T = TypeVar("T")


class Damaged(Problem):
    """A file that no release would have written."""


class Blank(Damaged):
    """A file with nothing in it, which is how a power cut leaves one that was not synced."""


class Directory:
    def __init__(self, path: str, parent: "Directory | None" = None) -> None:
        self.path: str = os.path.join(parent.path, path) if parent else path
        self._name, self._parent = path, parent
        self._children: dict[str, Directory] = {}

    @cached_property
    def fd(self) -> int:
        """The open directory, which is made if need be."""
        at = self._parent.fd if self._parent else None
        try:
            if not self._parent:
                os.makedirs(os.path.dirname(self.path), 0o755, exist_ok=True)
            with suppress(FileExistsError):
                os.mkdir(self._name, 0o700, dir_fd=at)
            link_owner = os.lstat(self._name, dir_fd=at).st_uid
            fd = os.open(self._name, os.O_RDONLY | os.O_DIRECTORY, dir_fd=at)
        except OSError as error:
            raise Problem(f"cannot use the state directory {self.path}: {error.strerror}") from error
        us, found = os.geteuid(), os.fstat(fd)
        # Whoever can write here chooses what recovery runs as us. A user's own group is commonly private.
        shared = stat.S_IWOTH | (0 if us and found.st_gid == os.getegid() else stat.S_IWGRP)
        if found.st_uid != us or link_owner not in (0, us):
            raise Problem(f"the state directory {self.path} belongs to another user; choose one of your own")
        if found.st_mode & shared:
            raise Problem(f"others can write to the state directory {self.path}; run: chmod go-w {self.path}")
        return fd

    def child(self, name: str) -> "Directory":
        if name not in self._children:
            self._children[name] = Directory(name, self)
        return self._children[name]

    def _exists(self) -> bool:
        return not self._parent or bool(self._parent.status(self._name))

    @contextmanager
    def _doing(self, action: str, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Problem(f"cannot {action} {self.path}/{name}: {error.strerror}") from error

    def _open(self, name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=self.fd)

    def names(self, prefix: str = "") -> list[str]:
        with self._doing("list", ""):
            names = os.listdir(self.fd) if self._exists() else []
        return sorted([name for name in names if name.startswith(prefix)] if prefix else names)

    def status(self, name: str) -> os.stat_result | None:
        """Returns None if there is no such file."""
        with self._doing("look at", name), suppress(FileNotFoundError):
            return os.lstat(name, dir_fd=self.fd)
        return None

    def open_lock(self, name: str) -> int:
        """Open a file that may be locked, or on a read-only disk at least asked about."""
        with self._doing("open", name):
            try:
                return self._open(name, os.O_RDWR | os.O_CREAT)
            except OSError as error:
                if error.errno != errno.EROFS or not self.status(name):
                    raise
            return self._open(name, os.O_RDONLY)

    @contextmanager
    def locked(self, name: str, *, wait: bool = False) -> Iterator[bool]:
        """Yields whether we hold the lock. Few are worth waiting for, since a holder may be stopped."""
        with open(self.open_lock(name), "rb") as file:
            yield try_lock(file.fileno(), fcntl.LOCK_EX, wait=wait)

    def touch(self, name: str) -> None:
        """Make an empty file, for which even a full disk has room."""
        os.close(self.open_lock(name))

    def remove(self, name: str) -> bool:
        """Returns whether it has gone. If not it stays, as if we had been killed."""
        with suppress(OSError, Problem):
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=self.fd)
            return True
        return False

    def strike(self, name: str, *, keep: bool = False) -> None:
        """Remove a file whose name is never used again, or else hide it from `standing` until the next boot."""
        if keep or not self.remove(name):
            with suppress(OSError):
                for directory in (RUN, MARKS):
                    os.makedirs(directory, 0o700, exist_ok=True)
                os.mknod(f"{MARKS}/{'kept' if keep else 'struck'}-{name}")

    def standing(self, prefix: str = "") -> list[str]:
        """Returns the names with that prefix that have not been struck out, and removes the others if it now can."""
        names = self.names(prefix)
        if not (marks := set(os.listdir(MARKS) if names and os.access(MARKS, os.R_OK) else ())):
            return names
        for name in (name for name in names if f"struck-{name}" in marks and self.remove(name)):
            with suppress(OSError):
                os.unlink(f"{MARKS}/struck-{name}")
        return [name for name in names if marks.isdisjoint((f"struck-{name}", f"kept-{name}"))]

    def sync(self, name: str = ".") -> None:
        """Put a file's content on the disk or, with no name, the names of all the files."""
        with self._doing("sync", name):
            fd = self._open(name, os.O_RDONLY)
            try:
                os.fsync(fd)
            finally:
                os.close(fd)

    def write(self, name: str, value: object, *, durable: bool = False) -> None:
        self.write_bytes(name, encode(value), durable=durable)

    def write_bytes(self, name: str, data: bytes, *, durable: bool = False) -> None:
        """Replace a file whole, or not at all. Each name has one writer at a time."""
        draft = f"{name}.tmp"
        try:
            with self._doing("write", name):
                with open(self._open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "wb") as file:
                    file.write(data)
                if durable:
                    self.sync(draft)
                os.rename(draft, name, src_dir_fd=self.fd, dst_dir_fd=self.fd)
        except Problem:
            self.remove(draft)
            raise
        if durable:
            self.sync()

    def append(self, name: str, data: bytes, header: bytes = b"") -> None:
        """Add to a file. A new one begins with `header`."""
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        with self._doing("write", name), open(self._open(name, flags), "ab") as file:
            file.write(data if file.tell() else header + data)

    def read_bytes(self, name: str, start: int = 0) -> bytes | None:
        """Returns None if there is no such file."""
        if not self._exists():
            return None
        with self._doing("read", name), suppress(FileNotFoundError):
            with open(self._open(name, os.O_RDONLY), "rb", buffering=0) as file:
                if os.fstat(file.fileno()).st_uid == os.geteuid():
                    file.seek(start)
                    return file.read()
            raise Problem(f"{self.path}/{name} belongs to another user and is not trusted; move it away")
        return None

    def read(self, name: str, kind: type[T]) -> T | None:
        """Returns None if there is no such file. One that cannot be read is a Problem, and is left as it is."""
        content = self.read_bytes(name)
        return None if content is None else decode(f"{self.path}/{name}", content, kind)


def try_lock(fd: int, mode: int, *, wait: bool = False) -> bool:
    try:
        fcntl.flock(fd, mode if wait else mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def encode(value: object) -> bytes:
    return json.dumps({"format": FORMAT, **schema.dump(value)}).encode()


def decode(path: str, content: bytes, kind: type[T]) -> T:
    if not content.strip(b"\0"):
        raise Blank(f"{path} is damaged (it is empty)")
    try:
        data: Any = json.loads(content)
        version = data.get("format") if isinstance(data, dict) else None
        if type(version) is not int or version < 1:
            raise ValueError("it has no format version")
        if version > FORMAT:
            raise Problem(f"{path} has format {version}, which needs a newer csupervisor")
        return schema.load(kind, data)
    except (ValueError, RecursionError) as error:
        raise Damaged(f"{path} is damaged ({error}); repair it or move it away") from error
