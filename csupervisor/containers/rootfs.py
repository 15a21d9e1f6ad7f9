"""Where the paths of a container with no user namespace lead.

runc makes each mount point and the working directory, and enters the latter, as the node's root. Inside a
mount, that would create files and pass directories where the user may not. The user also chose the image and
its links, so the paths are followed in the container's own files, before it starts.
"""

import os
import stat
from collections.abc import Mapping, Sequence
from typing import Any

from ..rules.errors import Problem
from . import mounts

MAX_LINKS = 255  # as runc
FRESH = ("tmpfs", "sysfs")  # made for this container, with nothing of the user's in them


def check(snapshot: Sequence[Any], oci: Any, binds: str) -> None:
    """Check the paths, in a child. `snapshot` is how containerd would mount the container's files."""
    if len(snapshot) != 1:
        raise Problem(f"the container's files are in {len(snapshot)} mounts, not one")
    mounts.look_at(snapshot[0].type, snapshot[0].source, snapshot[0].options, binds)
    check_paths(binds, oci, binds)


def check_paths(root: str, oci: Any, binds: str) -> None:
    """The sources of the user's mounts are beneath `binds`."""
    mounted: dict[str, str] = {}
    for mount in oci["mounts"]:
        path = mount["destination"]
        of_user = mount.get("source", "").startswith(f"{binds}/") and path != "/dev/shm"
        mounted[_follow(root, "mount point", path, mounted, () if of_user else FRESH)] = mount.get("type", "")
    for path in ("/dev/null", *(device["path"] for device in oci["linux"].get("devices", ()))):
        _follow(root, "device", path, mounted, FRESH)
    _follow(root, "working directory", oci["process"]["cwd"], mounted, ())


def _follow(root: str, what: str, path: str, mounted: Mapping[str, str], allowed: Sequence[str]) -> str:
    """Returns the path without links. It may end at a mount, but enter only those of the `allowed` types."""
    if ".." in (names := path.split("/")):  # runtimes differ on whether that comes before links or after
        raise Problem(f"the {what} {path} has '..' in it")
    here, inside, links = "/", "", 0
    while names:
        if (name := names.pop(0)) in ("", "."):
            continue
        inside = here if here in mounted else inside
        if inside and (name == ".." or mounted[inside] not in allowed):
            raise Problem(f"the {what} {path} is inside the mount at {inside}, which takes a user namespace")
        reached = os.path.normpath(os.path.join(here, name))
        if inside or not _is_link(root + reached):
            here = reached
        elif (links := links + 1) > MAX_LINKS:
            raise Problem(f"the {what} {path} has too many links")
        else:
            target = os.readlink(root + reached)
            here, names = "/" if target.startswith("/") else here, target.split("/") + names
    return here


def _is_link(path: str) -> bool:
    """Unlike `os.path.islink`, it does not take a path that is too long for no link."""
    try:
        return stat.S_ISLNK(os.lstat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return False
