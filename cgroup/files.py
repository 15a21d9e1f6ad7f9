"""Reading and writing control files. Errors carry the path and the value."""

import errno
import os
from functools import partial

PAGE_BYTES = 4096


class CgroupError(Exception):
    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.errno = code

    @property
    def absent(self) -> bool:
        """The file or its cgroup is not there. One removed while open gives ENODEV."""
        return self.errno in (errno.ENOENT, errno.ENODEV)


def failure(action: str, error: OSError) -> CgroupError:
    return CgroupError(f"cannot {action}: {error.strerror}", error.errno)


def read(path: str) -> str:
    """Returns the file's text; empty if the kernel lacks the file or the cgroup is gone."""
    try:
        fd = os.open(path, os.O_RDONLY)  # a file object would add three system calls
        try:
            return os.fsdecode(b"".join(iter(partial(os.read, fd, PAGE_BYTES), b"")))
        finally:
            os.close(fd)
    except OSError as error:
        problem = failure(f"read {path}", error)
        if problem.absent:
            return ""
        raise problem from error


def write(path: str, value: object) -> None:
    try:
        fd = os.open(path, os.O_WRONLY)
        try:
            os.write(fd, str(value).encode())
        finally:
            os.close(fd)
    except OSError as error:
        raise failure(f"write '{value}' to {path}", error) from error


def write_if_present(path: str, value: object) -> bool:
    try:
        write(path, value)
    except CgroupError as error:
        if error.absent:
            return False
        raise
    return True


def number(path: str) -> int | None:
    text = read(path)
    return int(text) if text else None


def counter(path: str, key: str) -> int | None:
    """Returns one value of a file of `key value` lines."""
    for line in read(path).splitlines():
        name, _, value = line.partition(" ")
        if name == key:
            return int(value)
    return None


def total(path: str, *keys: str) -> int | None:
    """Returns the sum of those values of such a file, if it has any."""
    pairs = (line.partition(" ") for line in read(path).splitlines())
    values = [int(value) for name, _, value in pairs if name in keys]
    return sum(values) if values else None


def cores(path: str) -> set[int]:
    """Returns the cores in a file that holds a list such as `0-3,8`."""
    ranges = (part.split("-") for part in read(path).strip().split(",") if part)
    return {core for ends in ranges for core in range(int(ends[0]), int(ends[-1]) + 1)}


def online_cores() -> set[int]:
    return cores("/sys/devices/system/cpu/online")


def subtree(directory: str) -> list[str]:
    """Returns the directory and all below it, children before parents; empty if it is gone."""
    try:
        # A cgroup directory has two links plus one per child, which spares listing a leaf.
        if os.stat(directory).st_nlink == 2:
            return [directory]
        with os.scandir(directory) as entries:
            children = [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise failure(f"list {directory}", error) from error
    return [path for child in children for path in subtree(child)] + [directory]
