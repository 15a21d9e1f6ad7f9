"""A directory that only we can change, and versioned files written atomically in it.

Everything goes through the directory's descriptor, so what was checked is what is used.
"""

import json
import os
import stat
from contextlib import suppress
from typing import NamedTuple, TypeVar

from ..rules.errors import Problem
from . import schema

FORMAT = 1
T = TypeVar("T")


class Directory:
    def __init__(self, path: str, parent: "Directory | None" = None) -> None:
        """Open it, making it if need be."""
        self.path: str = os.path.join(parent.path, path) if parent else path
        self._children: dict[str, Directory] = {}
        at = parent.fd if parent else None
        try:
            if not parent:
                os.makedirs(os.path.dirname(path), 0o755, exist_ok=True)
            with suppress(FileExistsError):
                os.mkdir(path, 0o700, dir_fd=at)
            link_owner = os.lstat(path, dir_fd=at).st_uid
            self.fd: int = os.open(path, os.O_RDONLY | os.O_DIRECTORY, dir_fd=at)
        except OSError as error:
            raise Problem(f"cannot use the state directory {self.path}: {error.strerror}") from error
        us, found = os.geteuid(), os.fstat(self.fd)
        # Whoever can write here chooses what recovery runs as us. A user's own group is commonly private.
        shared = stat.S_IWOTH | (0 if us and found.st_gid == os.getegid() else stat.S_IWGRP)
        if found.st_uid != us or link_owner not in (0, us):
            raise Problem(f"the state directory {self.path} belongs to another user; choose one of your own")
        if found.st_mode & shared:
            raise Problem(f"others can write to the state directory {self.path}; run: chmod go-w {self.path}")

    def child(self, name: str) -> "Directory":
        if name not in self._children:
            self._children[name] = Directory(name, self)
        return self._children[name]

    def _problem(self, action: str, name: str, error: OSError) -> Problem:
        return Problem(f"cannot {action} {self.path}/{name}: {error.strerror}")

    def names(self) -> list[str]:
        return sorted(os.listdir(self.fd))

    def modified(self, name: str) -> int:
        try:
            return os.lstat(name, dir_fd=self.fd).st_mtime_ns
        except OSError:
            return 0

    def open_lock(self, name: str) -> int:
        try:
            return os.open(name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600, dir_fd=self.fd)
        except OSError as error:
            raise self._problem("open", name, error) from error

    def remove(self, name: str) -> None:
        with suppress(OSError):
            os.unlink(name, dir_fd=self.fd)

    def write(self, name: str, value: NamedTuple, *, durable: bool = False) -> None:
        """Replace a file whole, or not at all. Each name has one writer at a time."""
        data = json.dumps({"format": FORMAT, **schema.dump(value)}).encode()
        draft = f"{name}.tmp"
        try:
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
            with open(os.open(draft, flags, 0o600, dir_fd=self.fd), "wb") as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            os.rename(draft, name, src_dir_fd=self.fd, dst_dir_fd=self.fd)
            if durable:
                os.fsync(self.fd)
        except OSError as error:
            self.remove(draft)
            raise self._problem("write", name, error) from error

    def append(self, name: str, header: bytes, data: bytes) -> None:
        """A new file begins with `header`."""
        try:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
            with open(os.open(name, flags, 0o600, dir_fd=self.fd), "ab") as file:
                file.write(data if file.tell() else header + data)
        except OSError as error:
            raise self._problem("write", name, error) from error

    def read_bytes(self, name: str) -> bytes | None:
        """None if there is no such file."""
        try:
            with open(
                os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=self.fd), "rb"
            ) as file:
                if os.fstat(file.fileno()).st_uid != os.geteuid():
                    raise Problem(
                        f"{self.path}/{name} belongs to another user and is not trusted; move it away"
                    )
                return file.read()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise self._problem("read", name, error) from error

    def read(self, name: str, kind: type[T]) -> T | None:
        """None if there is no such file. A damaged one is a Problem, and is left as it is."""
        path = f"{self.path}/{name}"
        if (content := self.read_bytes(name)) is None:
            return None
        try:
            data = json.loads(content)
            version = data.get("format") if isinstance(data, dict) else None
            if type(version) is not int or version < 1:
                raise ValueError("it has no format version")
            if version > FORMAT:
                raise Problem(f"{path} has format {version}, which needs a newer csupervisor")
            return schema.load(kind, data)
        except (ValueError, RecursionError) as error:
            raise Problem(f"{path} is damaged ({error}); it is kept: mend it or move it away") from error
