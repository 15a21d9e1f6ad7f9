"""What can be told about a hook script without running it."""

import codecs
import os
import re
import shutil
import stat
from collections.abc import Iterator
from shlex import quote

from ..rules.hooks import Hook, Script
from .config import Finding

ROOT_HOOKS = (Hook.PROLOG, Hook.EPILOG, Hook.CTLD_PROLOG, Hook.CTLD_EPILOG)
MAX_READ = 1 << 20
BACKUP = re.compile(r"(~|\.(bak|old|orig|save|sw[op]|tmp|rej|rpm(new|save|orig)|(dpkg|ucf)-\w+)|/#[^/]*#)$")
CRANE_COMMAND = re.compile(
    r"""(?:^|[;&|(`{!]|\b(?:if|then|do|else|elif|while|until|exec|sudo|command|xargs|timeout\s+\S+)\s)
        \s*["']?(?:[^\s=]*/)?(cqueue|ccontrol|cacctmgr|cacct|cinfo|ccancel|cbatch|crun|calloc|ceff|creport)
        (?![\w./=-])""",
    re.VERBOSE,
)


def inspect(script: Script) -> Iterator[Finding]:
    path = script.path

    def error(message: str, fix: str) -> Finding:
        return Finding("error", path, None, f"{script.hook}: {message}", fix)

    if BACKUP.search(path):
        message = f"{script.hook}: this looks like an editor or package backup, and it would be run"
        yield Finding("warning", path, None, message, "delete it, or narrow the glob")
    try:
        mode = os.stat(path).st_mode
        if not stat.S_ISREG(mode):
            what = "a directory" if stat.S_ISDIR(mode) else "not a regular file"
            yield error(f"it is {what}", f"name scripts, as in {path.rstrip('/')}/*.sh")
            return
        if not mode & 0o111:
            yield error("it is not executable", f"chmod +x {quote(path)}")
        elif script.hook not in ROOT_HOOKS and mode & 0o005 != 0o005:
            message = f"{script.hook} runs as the job's user, but not every user may read and execute it"
            yield Finding("warning", path, None, message, f"chmod a+rx {quote(path)}")
        if script.hook in ROOT_HOOKS:
            yield from (error(*fault) for fault in _writable_by_others(path))
        with open(path, "rb") as file:
            yield from _content(path, file.read(MAX_READ))
    except FileNotFoundError:
        yield error(
            "it is missing: no such file", "create it, or correct the path; arguments are not allowed"
        )
    except OSError as problem:
        yield error(f"it cannot be read: {problem.strerror}", "correct the path, or check as root")


def _writable_by_others(path: str) -> Iterator[tuple[str, str]]:
    """Whoever can change the script, or any directory on the way to it, can run anything as root."""
    for start in dict.fromkeys([os.path.abspath(path), os.path.realpath(path)]):
        place = start
        while place != "/":
            found = os.stat(place)
            subject = "it" if place == start else f"its directory {place}"
            # A sticky directory lets others add a script for a glob to find, but not replace one.
            sticky = found.st_mode & stat.S_ISVTX and place != start and place != os.path.dirname(start)
            if found.st_uid not in (0, os.geteuid()):
                yield (
                    f"it runs as root, but {subject} is writable by uid {found.st_uid}",
                    f"chown root {quote(place)}",
                )
            elif found.st_mode & 0o022 and not sticky:
                yield f"it runs as root, but {subject} is writable by others", f"chmod go-w {quote(place)}"
            place = os.path.dirname(place)


def _content(path: str, data: bytes) -> Iterator[Finding]:
    if data.startswith(b"\x7fELF"):
        return
    if data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        yield Finding("error", path, 1, "a BOM stands before #!", "save it as UTF-8 without a BOM")
        data = data.removeprefix(codecs.BOM_UTF8)
    lines = os.fsdecode(data).split("\n")
    if crlf := next((number for number, line in enumerate(lines, 1) if line.endswith("\r")), None):
        yield Finding("error", path, crlf, "it has CRLF line endings", f"sed -i 's/\\r$//' {quote(path)}")
    if lines[0].startswith("#!"):
        yield from _interpreter(path, lines[0][2:].split())
    else:
        yield Finding(
            "warning", path, 1, "it has no #! line, so /bin/sh runs it", "begin it with #!/bin/bash"
        )
    for number, line in enumerate(lines, 1):
        if match := CRANE_COMMAND.search(re.sub(r"(^|\s)#.*", "", line[:1000])):
            message = (
                f"it calls the Crane command {match[1]}, which loads cranectld for every job and can hang"
            )
            yield Finding("warning", path, number, message, "use the CRANE_* variables, and exit 1 to drain")


def _interpreter(path: str, words: list[str]) -> Iterator[Finding]:
    program = words[0] if words else ""
    if not (os.path.isabs(program) and os.path.isfile(program) and os.access(program, os.X_OK)):
        yield Finding(
            "error", path, 1, f"its interpreter '{program}' is missing", "install it, or correct the #! line"
        )
    elif os.path.basename(program) == "env":
        name = next((word for word in words[1:] if not word.startswith("-") and "=" not in word), "")
        if not shutil.which(name, path="/bin:/usr/bin"):  # where env looks when there is no PATH
            message = f"its interpreter '{name}' is missing from /bin and /usr/bin, and hooks get no PATH"
            yield Finding("error", path, 1, message, "give the interpreter's full path")
