"""Looking at a script before it is run. All of this can block."""

import os
import stat
from contextlib import suppress

from ..rules.errors import Problem
from ..rules.header import MAX_HEADER_BYTES
from ..rules.hooks import Script
from .document import load
from .hooks import SECTION, is_only_globbed


def read_head(path: str) -> bytes:
    """Returns a script's first bytes. One that cannot be read has no rules, and fails when run."""
    with suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                return file.read(MAX_HEADER_BYTES)
    return b""


def version_of(path: str) -> tuple[int, int] | None:
    with suppress(OSError, ValueError):
        found = os.stat(path)
        return found.st_size, found.st_mtime_ns
    return None


def why_passed_over(script: Script, config_path: str = "") -> str:
    """Returns why a script that a glob or a directory has listed is not to be run, or nothing if it is.

    craned sends the paths that it found at its start, so only the config can say that a glob gave them.
    """
    if not (why := _why_no_program(script.path)) or script.may_go:
        return why
    with suppress(Problem):
        # A directory that has gone whole may be a file system that is not mounted.
        if config_path and os.path.isdir(os.path.dirname(script.path)):
            return why if is_only_globbed(load(config_path, only=[SECTION]), script) else ""
    return ""


def _why_no_program(path: str) -> str:
    """A link that leads nowhere, or a file system that fails, is nobody's choice, and so fails when run."""
    try:
        mode = os.stat(path).st_mode
    except (OSError, ValueError) as error:
        return (
            "it has been removed" if isinstance(error, FileNotFoundError) and not os.path.islink(path) else ""
        )
    return "it is a directory" if stat.S_ISDIR(mode) else "" if mode & 0o111 else "it is not executable"
