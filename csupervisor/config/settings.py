"""The `Csupervisor` section: its values, and what is wrong in it.

Nearly every fault here stops a job, a misspelt key included: a job must not run without a protection that the
site has asked for.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import permutations
from typing import Any

from ..rules.errors import Problem
from ..rules.hooks import parse_seconds
from ..rules.settings import RLIMITS, UNLIMITED, Rlimit, Settings
from .document import TRUTH, UNREADABLE, Document, Value
from .hooks import Config, Finding, InRun, interpret, nearest

SECTION = "Csupervisor"
MAX_KEYS = 100
MAX_PRIVATE_DIRS = 16
MAX_KILL_WAIT_SECONDS = 86400
MAX_PIDS = 1 << 22  # the kernel's
SIZES = ("fsize", "data", "stack", "core", "rss", "memlock", "as", "msgqueue")
UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
# No program could run with an empty one of these, or of anything that is directly above one.
NEEDED = ("/bin", "/dev/pts", "/etc", "/lib", "/lib64", "/proc", "/run", "/sbin", "/sys", "/usr", "/var/lib")


class _Fault(Exception):
    def __init__(self, node: Value, message: str, fix: str) -> None:
        self.node, self.message, self.fix = node, message, fix


def interpret_all(document: Document) -> Config:
    """Returns the hooks and the settings."""
    config, reader = interpret(document), _Reader(document)
    return config._replace(settings=reader.settings(), findings=config.findings + reader.findings)


def settings_in(document: Document) -> Settings:
    """Raises Problem for the first fault that stops a job."""
    settings = (reader := _Reader(document)).settings()
    for finding in reader.findings:
        if finding.in_run is InRun.STOP:
            raise Problem(str(finding))
    return settings


class _Reader:
    def __init__(self, document: Document) -> None:
        self._document, self.findings = document, list[Finding]()

    def _error(self, node: Value, message: str, fix: str, in_run: InRun = InRun.STOP) -> None:
        if len(self.findings) < MAX_KEYS:
            self.findings.append(Finding("error", self._document.path, node.line, message, fix, in_run))

    def settings(self) -> Settings:
        readers: dict[str, Callable[[Value], dict[str, Any]]] = {
            "PrivateDirs": lambda node: {"private_dirs": _private_dirs(node)},
            "PrivateBase": lambda node: {"private_base": _base(node)},
            "KillWait": lambda node: {"kill_wait": _kill_wait(node)},
            "Limits": self._limits,
            "JobReport": lambda node: {"job_report": _switch(node)},
        }
        values: dict[str, Any] = {}
        for key, node in self._pairs(self._section(), SECTION, readers):
            try:
                values |= readers[key](node)
            except _Fault as fault:
                self._error(fault.node, f"{key}: {fault.message}", fault.fix)
        return Settings(**values)

    def _section(self) -> Value:
        sections, seen = [], set[int]()
        for name, value in self._document.root.pairs:
            if name.text.lower() == SECTION.lower():
                sections.append(value._replace(line=name.line))
                continue
            self._stray(name, value, "")
            is_new = id(value.pairs) not in seen  # an alias counts once
            seen.add(id(value.pairs))
            for pair in value.pairs[:MAX_KEYS] if is_new else ():
                self._stray(*pair, name.text)
        for repeated in sections[1:]:
            self._error(repeated, f"duplicate key {SECTION}", "merge the two sections")
        return sections[0] if sections else Value(1)

    def _stray(self, name: Value, value: Value, parent: str) -> None:
        """The heading was misspelt, indented or commented out. CraneSched may come to use the commoner words."""
        where = f"under {parent[:100]}" if parent else f"outside {SECTION}"
        message, lower = f"{name.text} is {where}, where it is not read", name.text[:100].lower()
        fix = f"indent it under `{SECTION}:`"
        has_our_limits = any(key.text.lower() in (*RLIMITS, "pids") for key, _ in value.pairs[:MAX_KEYS])
        if lower == SECTION.lower():
            self._error(name, message, "start it in the first column")
        elif lower in ("privatedirs", "privatebase") or (lower == "limits" and has_our_limits):
            self._error(name, message, fix)
        elif lower in ("killwait", "jobreport"):
            self._error(name, message, fix, InRun.STOP if nearest(parent, [SECTION], 0.8) else InRun.WARN)

    def _pairs(self, mapping: Value, title: str, keys: Iterable[str]) -> Iterator[tuple[str, Value]]:
        """Yields each key that has a value, in its right spelling."""
        by_lower, seen = {key.lower(): key for key in keys}, dict[str, int]()
        if mapping.text or mapping.items:
            self._error(
                mapping, f"{title} does not hold keys", "write `key: value` pairs, with an ASCII `: `"
            )
        for name, value in mapping.pairs[:MAX_KEYS]:
            if (key := by_lower.get(name.text.lower())) is None:
                near = nearest(name.text, keys)
                fix = f"did you mean {near}?" if near else f"the keys are {', '.join(keys)}"
                fix = "write `key: value`, with a space" if re.search("[:=：]", name.text) else fix
                self._error(name, f"unknown key '{name.text[:100]}' under {title}", fix)
            elif key in seen:
                self._error(name, f"duplicate key {key}, first set on line {seen[key]}", "keep one of them")
            else:
                seen[key] = name.line
                if not value.empty:
                    yield key, value._replace(line=name.line)

    def _limits(self, node: Value) -> dict[str, Any]:
        amounts = {}
        for name, value in self._pairs(node, "Limits", [*RLIMITS, "pids"]):
            try:
                amounts[name] = _amount(name, value)
            except _Fault as fault:
                self._error(fault.node, f"Limits: {name}: {fault.message}", fault.fix)
        pids = max(0, amounts.pop("pids", 0))
        return {"pids": pids, "limits": tuple(Rlimit(RLIMITS[name], n, n) for name, n in amounts.items())}


def _private_dirs(node: Value) -> tuple[str, ...]:
    parts = node.items or (node,)
    if any(part.items or part.pairs for part in parts):
        raise _Fault(node, "it is neither text nor a list", "write a list such as /tmp, /dev/shm")
    if len(parts) == 1 and parts[0].text.lower() == "none":
        return ()
    items = [item.strip() for part in parts[: MAX_KEYS + 1] for item in part.text.split(",") if item.strip()]
    if len(items) > MAX_PRIVATE_DIRS:
        raise _Fault(node, f"it has more than the limit of {MAX_PRIVATE_DIRS} directories", "name fewer")
    paths = tuple(dict.fromkeys(_directory(node, item) for item in items))
    for path in paths:
        if re.search(r"[\s;:，、]/", path):
            raise _Fault(node, f"'{path}' looks like several directories", "separate them with an ASCII `,`")
        if any(_is_within(needed, path) for needed in NEEDED):
            raise _Fault(node, f"no job could run with an empty {path}", "name directories such as /tmp")
    for inner, outer in permutations(paths, 2):
        if _is_within(inner, outer):
            raise _Fault(node, f"{inner} is inside {outer}", "remove it")
    return paths


def _base(node: Value) -> str:
    if (path := _directory(node, node.text)) == "/":
        raise _Fault(node, "jobs' directories cannot be kept in / itself", "name one such as /local/jobs")
    return path


def _is_within(path: str, directory: str) -> bool:
    return os.path.commonpath([path, directory]) == directory


def _directory(node: Value, text: str) -> str:
    if UNREADABLE in text:
        raise _Fault(node, "it holds bytes that are not UTF-8", "save the file as UTF-8")
    if not text.startswith("/") or not text.isprintable() or len(text) > 1000:
        raise _Fault(
            node, f"'{text[:100]}' is not the full path of a directory", "write one that starts with /"
        )
    return os.path.normpath("/" + text.lstrip("/"))


def _kill_wait(node: Value) -> float:
    try:
        seconds = parse_seconds(node.text)
    except ValueError as error:
        raise _Fault(
            node, f"'{node.text[:100]}' {str(error).partition(';')[0]}", "write whole seconds, such as 120"
        ) from None
    if seconds > MAX_KILL_WAIT_SECONDS:
        raise _Fault(node, f"{node.text} is over the limit of {MAX_KILL_WAIT_SECONDS} s", "write less")
    return seconds


def _switch(node: Value) -> bool:
    if node.text.lower() not in TRUTH:
        raise _Fault(node, f"'{node.text[:100]}' is not true or false", "write true or false")
    return TRUTH[node.text.lower()]


def _amount(name: str, node: Value) -> int:
    text, is_size = node.text.lower(), name in SIZES
    if text in ("unlimited", "infinity", "max", "-1"):
        return UNLIMITED
    match = re.fullmatch(r"([0-9]{1,19}) ?(?:([kmgt])(?:i?b)?)?", text)
    if not match or (match[2] and not is_size):
        form = "bytes, or a size such as 64M" if is_size else "a whole number"
        raise _Fault(node, f"'{node.text[:100]}' is not a limit", f"write {form}, or unlimited")
    amount, most = int(match[1]) * UNITS[match[2] or ""], MAX_PIDS if name == "pids" else (1 << 63) - 1
    if amount > most:
        raise _Fault(node, f"{node.text} is over the kernel's limit of {most}", "write less, or unlimited")
    if not amount and name in ("pids", "nproc", "nofile", "stack", "as", "data", "cpu"):
        raise _Fault(node, "no program can run with 0", "for no limit, write unlimited")
    return amount
