"""What `check` finds when it holds the `Csupervisor` section against this node."""

import os
import resource
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import cgroup

from ..config.hooks import Config, Finding
from ..config.settings import SECTION
from ..procs import inheritance, private_base
from ..rules.errors import Problem
from .cluster import this_node


def faults(config: Config) -> Iterator[Finding]:
    """On a host that the config does not list, such as a login node or a site's CI, they are only warnings."""
    section, is_a_node = config.document.root.child(SECTION), not config.document.root.child("Nodes").items
    with suppress(Problem):  # `cluster.faults` names it
        is_a_node = is_a_node or bool(this_node(config.document))
    for key, message, fix, stops_jobs in (*_private_dirs(config), *_limits(config)):
        severity = "error" if stops_jobs and is_a_node else "warning"
        yield Finding(severity, config.path, section.child(key).line, f"{key}: {message}", fix)


def _private_dirs(config: Config) -> Iterator[tuple[str, str, str, bool]]:
    paths, base = config.settings.private_dirs, config.settings.private_base
    if not paths:
        if config.document.root.child(SECTION).get("PrivateBase"):
            yield (
                "PrivateBase",
                "it has no effect without PrivateDirs",
                "write PrivateDirs: /tmp, /dev/shm",
                False,
            )
        return
    for path in paths:
        if not os.path.isdir(path):
            yield "PrivateDirs", f"{path} is not a directory on this node", "make it, or remove it here", True
    if not os.path.isdir(base if os.path.lexists(base) else os.path.dirname(base)):
        yield "PrivateBase", f"{base} is not a directory, and cannot be made", "make it, as root", True
    try:
        private_base.check_base(base)
    except Problem as problem:
        yield "PrivateBase", str(problem), "use a directory that only root can change", True
    with suppress(OSError):  # the finding above says that it cannot be made
        if os.stat(parent := os.path.dirname(base)).st_mode & stat.S_IWOTH:
            message = f"whenever {base} is absent, as after a boot, any user can make it first and so drain the node"
            yield (
                "PrivateBase",
                message,
                f"write {parent} itself, or a directory elsewhere",
                not os.path.isdir(base),
            )
    mounts = (line.split() for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    if not any(fields[4] == b"/" and fields[6].startswith(b"shared:") for fields in mounts):
        message = "/ is not a shared mount, so a running job does not see what is mounted later, as by an automounter"
        yield "PrivateDirs", message, "run `mount --make-rshared /` at boot, as systemd does", False


def _limits(config: Config) -> Iterator[tuple[str, str, str, bool]]:
    for limit in config.settings.limits:
        before = resource.getrlimit(limit.resource)
        try:
            inheritance.allow(limit)
            resource.setrlimit(limit.resource, before)
        except (OSError, ValueError):
            if not os.geteuid():  # anyone else lacks the right that craned has
                yield "Limits", f"cannot raise {limit}: {inheritance.why_not(limit)}", "write less", False
    if config.settings.pids and not (cgroup.version() == 2 or cgroup.locate("", ["pids"])):
        yield (
            "Limits",
            "pids needs the pids controller, which is not mounted",
            "mount it, or remove pids",
            True,
        )
