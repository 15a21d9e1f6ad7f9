"""What can be told about a hook script without running it."""

import codecs
import os
import re
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from shlex import quote

from ..config.companions import BACKUP
from ..config.hooks import Config, Finding, nearest
from ..rules.header import KEYWORD, MAX_HEADER_BYTES, rule_lines
from ..rules.hooks import ROOT_HOOKS, Script
from ..rules.outcome import Exited
from ..rules.text import printable
from .porting import assumptions
from .probe import probe

WITHOUT_BOM = "save it as UTF-8 without a BOM"
MAX_READ = 1 << 20
SHELLS = {"sh": (), "dash": (), "ksh": (), "zsh": ("-f",), "bash": ("-O", "extglob")}  # `shopt` is not run
RULE_LIKE = re.compile(r"\s*(#CHOOK\b|#+\s*CHOOK\W*--)", re.IGNORECASE)
PATH_SLIPS = {
    r"/~|\$": "~ and variables are not expanded: write the full path",
    r"\s-|\s/|;": "a hook takes no arguments, and a list is separated by commas",
    r"\[.*\]": "[...] is a glob only beside * or ?",
}


def inspect(script: Script, run_by: str, config: Config) -> Iterator[Finding]:
    path = script.path

    def finding(message: str, fix: str, severity: str = "error") -> Finding:
        return Finding(severity, path, None, f"{script.hook}: {message}", fix)

    if BACKUP.search(path):
        message = "this looks like an editor or package backup, and it would be run"
        yield finding(message, "delete it, or narrow the glob", "warning")
    try:
        mode = os.stat(path).st_mode
        if not stat.S_ISREG(mode):
            what = "a directory" if stat.S_ISDIR(mode) else "not a regular file"
            yield finding(f"it is {what}", f"name scripts, as in {path.rstrip('/')}/*.sh")
            return
        if not mode & 0o111:
            yield finding("it is not executable", f"chmod +x {quote(path)}")
        elif os.statvfs(path).f_flag & os.ST_NOEXEC:
            yield finding("it is not executable, since its file system is mounted noexec", "move it")
        elif script.hook not in ROOT_HOOKS:
            yield from (finding(*fault, "warning") for fault in _closed_to_users(path, mode, config.path))
        if script.hook in ROOT_HOOKS:
            yield from (finding(*fault) for fault in writable_by_others(path))
        with open(path, "rb") as file:
            yield from _content(script, file.read(MAX_READ), run_by, config)
    except (FileNotFoundError, NotADirectoryError):
        yield finding(*_missing(path, f"{config.path}:{config.lines[script.hook]}"))
    except OSError as problem:
        yield finding(f"it cannot be read: {problem.strerror}", "correct the path, or check as root")


def _missing(path: str, named_at: str) -> tuple[str, str]:
    if os.path.islink(path):
        return f"it is a link to {os.readlink(path)}, which is missing", "repair the link, or delete it"
    hint = next((hint for slip, hint in PATH_SLIPS.items() if re.search(slip, path)), None)
    if not hint and os.access(directory := os.path.dirname(path), os.R_OK) and os.path.isdir(directory):
        near = nearest(os.path.basename(path), os.listdir(directory), 0.8)
        hint = near and f"did you mean {near}?"
    return "it is missing: no such file", f"create it, or correct {named_at}" + (f"; {hint}" if hint else "")


def _closed_to_users(path: str, mode: int, config_path: str) -> Iterator[tuple[str, str]]:
    if mode & 0o005 != 0o005:
        yield "it runs as the job's user, but not every user may read and run it", f"chmod a+rx {quote(path)}"
    # A directory that hides the config too belongs to someone's private rehearsal.
    shared = Path(config_path).resolve().parents
    for directory in Path(path).resolve().parents:
        if directory not in shared and not directory.stat().st_mode & stat.S_IXOTH:
            message = f"it runs as the job's user, but not every user may enter {directory}"
            yield message, f"move the script, or chmod a+x {quote(str(directory))}"


def _way_to(path: Path) -> dict[Path, os.stat_result]:
    """Returns the script and every directory that is searched to reach it, through every link."""
    places: dict[Path, os.stat_result] = {}
    pending, seen = [path], set()
    while pending:
        start = pending.pop()
        for place in (start, *start.parents):
            places[place.resolve()] = place.stat()
            if place.is_symlink() and (link := place.parent.resolve() / place.name) not in seen:
                seen.add(link)
                pending.append(link.parent / link.readlink())
    return places


def writable_by_others(path: str) -> Iterator[tuple[str, str]]:
    """Whoever can change the script, or any directory on the way to it, can run anything as root."""
    script = Path(path).resolve()
    homes = (script, script.parent, Path(path).parent.resolve())
    for place, found in _way_to(Path(path)).items():
        fault = f"it runs as root, but {'it' if place == script else f'its directory {place}'} is writable by"
        # A sticky directory lets others add a script for a glob to find, but not replace a directory.
        sticky = found.st_mode & stat.S_ISVTX and place not in homes
        if found.st_uid not in (0, os.geteuid()):
            yield f"{fault} uid {found.st_uid}", f"chown root {quote(str(place))}"
        if found.st_mode & 0o022 and not sticky:
            who = "others" if found.st_mode & stat.S_IWOTH else f"others in group {found.st_gid}"
            fix = "move the script" if found.st_mode & stat.S_ISVTX else f"chmod go-w {quote(str(place))}"
            yield f"{fault} {who}", fix


def _content(script: Script, data: bytes, run_by: str, config: Config) -> Iterator[Finding]:
    path = script.path
    if data.startswith(b"\x7fELF"):
        return
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        yield Finding("error", path, 1, "it is UTF-16, with a BOM before #!", WITHOUT_BOM)
        return
    if data.startswith(codecs.BOM_UTF8):
        yield Finding("error", path, 1, "a BOM stands before #!", WITHOUT_BOM)
    lines = os.fsdecode(data.removeprefix(codecs.BOM_UTF8)).split("\n")
    if crlf := next((number for number, line in enumerate(lines, 1) if line.endswith("\r")), None):
        yield Finding("error", path, crlf, "it has CRLF line endings", f"sed -i 's/\\r$//' {quote(path)}")
    elif not data.startswith(codecs.BOM_UTF8):
        yield from _syntax(script, lines[0])
    if lines[0].startswith("#!"):
        yield from _interpreter(script, lines[0][2:].split())
    else:
        message = "it has no #! line, so /bin/sh runs it"
        yield Finding("warning", path, 1, message, "make #!/bin/bash its very first line")
    rules = rule_lines(data[:MAX_HEADER_BYTES])
    for number, line in enumerate(lines, 1):
        if number not in rules and RULE_LIKE.match(line):
            placed = line.split()[0] == KEYWORD
            fix = "move it up, among the first comments" if placed else f"begin it with `{KEYWORD} `"
            yield Finding("warning", path, number, f"this {KEYWORD} line is not read", fix)
    yield from assumptions(script, lines, run_by, config)


def _syntax(script: Script, first_line: str) -> Iterator[Finding]:
    """Returns what the system's shell of that name says on parsing the script, which runs none of it."""
    words = first_line[2:].split() if first_line.startswith("#!") else ["sh"]
    names = (os.path.basename(word) for word in words if not word.startswith("-") and "=" not in word)
    name = next((name for name in names if name != "env"), "")
    if name in SHELLS and (shell := shutil.which(name, path="/bin:/usr/bin")):
        outcome, errors = probe(shell, *SHELLS[name], "-n", script.path)
        if isinstance(outcome, Exited) and outcome.status and errors:
            said = [error.removeprefix(f"{printable(script.path)}:").strip() for error in errors]
            line = re.match(r"(?:line )?([0-9]+):", said[0])
            message = f"{name} finds a syntax error: {'; '.join(said)}"
            fix = f"fix it until `{name} -n {quote(script.path)}` is silent"
            yield Finding("error", script.path, int(line[1]) if line else None, message, fix)


def _interpreter(script: Script, words: list[str]) -> Iterator[Finding]:
    path, program = script.path, words[0] if words else ""
    if not (os.path.isabs(program) and os.path.isfile(program) and os.access(program, os.X_OK)):
        message = f"its interpreter '{program}' is missing"
        yield Finding("error", path, 1, message, "install it, or correct the #! line")
    elif os.path.basename(program) == "env":
        name = next((word for word in words[1:] if not word.startswith("-") and "=" not in word), "")
        if len(words) > 2 and not words[1].startswith("-"):
            message = f"its interpreter '{' '.join(words[1:])}' is missing: env takes all that as one name"
            yield Finding("error", path, 1, message, f"write #!{program} -S {' '.join(words[1:])}")
        elif not shutil.which(name, path="/bin:/usr/bin"):  # where env looks when there is no PATH
            as_root = script.hook in ROOT_HOOKS
            then = "this hook gets no PATH" if as_root else "each user's PATH decides whether it is found"
            message = f"its interpreter '{name}' is missing from /bin and /usr/bin, and {then}"
            yield Finding("error" if as_root else "warning", path, 1, message, "give its full path")
