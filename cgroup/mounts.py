"""Finding the mounted hierarchies, and cgroups within them."""

import os
import re
from collections.abc import Collection
from functools import cache
from typing import NamedTuple

from . import files
from .base import Cgroup
from .v1 import CgroupV1
from .v2 import CgroupV2

V1_CONTROLLERS = ("memory", "freezer", "cpu", "cpuacct", "cpuset", "devices", "blkio", "pids")
UNIFIED = ""
STANDARD_PLACE = "/sys/fs/cgroup"


class Mount(NamedTuple):
    point: str
    root: str  # the cgroup that is mounted there


def parse_mountinfo(text: str) -> dict[str, Mount]:
    """Returns mounts by controller. A host is v2 or v1, and what it has of the other kind is left out."""
    found: dict[str, Mount] = {}
    for line in text.splitlines():
        before, _, after = line.partition(" - ")
        if not after.startswith("cgroup"):
            continue
        kind, *_, options = after.split(" ")
        root, point = (_unescape(field) for field in before.split(" ")[3:5])
        keys = [UNIFIED] if kind == "cgroup2" else [o for o in options.split(",") if o in V1_CONTROLLERS]
        for key in keys:
            # A later mount hides an earlier one, but the standard place beats any other.
            if key not in found or point.startswith(STANDARD_PLACE):
                found[key] = Mount(point, root)
    unified = found.pop(UNIFIED, None)
    # A hybrid host keeps v2 aside. On a v2 host, some program may have mounted one v1 controller for itself.
    if unified and (not found or (unified.point == STANDARD_PLACE and "memory" not in found)):
        return {UNIFIED: unified}
    return found


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field) if "\\" in field else field


@cache
def _mounts() -> dict[str, Mount]:
    return parse_mountinfo(files.read("/proc/self/mountinfo"))


def version() -> int | None:
    """Returns 1 or 2, or None if no cgroup file system is mounted."""
    mounts = _mounts()
    return None if not mounts else 2 if UNIFIED in mounts else 1


def reopen(paths: dict[str, str]) -> Cgroup:
    """Returns the cgroup whose `paths` these are."""
    return CgroupV2(paths) if UNIFIED in paths else CgroupV1(paths)


def _existing(paths: dict[str, str], controllers: Collection[str]) -> Cgroup | None:
    wanted = {key: os.path.normpath(path) for key, path in paths.items() if key in (UNIFIED, *controllers)}
    wanted = {key: path for key, path in wanted.items() if os.path.exists(f"{path}/cgroup.procs")}
    return reopen(wanted) if wanted else None


def locate(path: str, controllers: Collection[str] = V1_CONTROLLERS) -> Cgroup | None:
    """Returns an existing cgroup, named by its path within the hierarchy or by one of its directories.

    On v1 it spans those of `controllers` in which it exists.
    """
    mounts = _mounts()
    if path.startswith("/"):
        real = os.path.realpath(path)
        for prefix in (*(mount.point for mount in mounts.values()), STANDARD_PLACE):
            if f"{real}/".startswith(f"{prefix}/"):
                path = real.removeprefix(prefix)
                break
    return _existing({key: f"{mount.point}/{path}" for key, mount in mounts.items()}, controllers)


def current(controllers: Collection[str] = V1_CONTROLLERS, membership: str | None = None) -> Cgroup | None:
    """Returns this process's cgroup, or the one that an earlier copy of /proc/self/cgroup names."""
    mounts, paths = _mounts(), {}
    for line in (files.read("/proc/self/cgroup") if membership is None else membership).splitlines():
        _, names, path = line.split(":", 2)
        for key in names.split(","):
            mount = mounts.get(key)
            if mount and f"{path}/".startswith(f"{mount.root.rstrip('/')}/") and "/../" not in f"{path}/":
                paths[key] = f"{mount.point}/{path.removeprefix(mount.root)}"
    return _existing(paths, controllers)
