"""The `JobLifecycleHook` section: its values, and what is wrong or doubtful in it."""

import os
from collections.abc import Iterable
from enum import Enum, StrEnum
from typing import NamedTuple

from ..rules.hooks import DEFAULT_MAX_OUTPUT, DEFAULT_TIMEOUT, TRAITS, Hook, HookConfig, parse_seconds
from ..siteconfig import Document, Node

SECTION = "JobLifecycleHook"
HOOK_KEYS = [hook for hook in Hook if hook == TRAITS[hook].key]
KEYS = [*HOOK_KEYS, "PrologTimeout", "EpilogTimeout", "PrologEpilogTimeout", "PrologFlags", "MaxOutputSize"]
_KEYS_BY_LOWER = {key.lower(): str(key) for key in KEYS}
_TRUTH = {
    "true": True,
    "yes": True,
    "on": True,
    "y": True,
    "false": False,
    "no": False,
    "off": False,
    "n": False,
}


class Flag(StrEnum):
    CONTAIN = "Contain"
    RUN_IN_JOB = "RunInJob"
    SERIAL = "Serial"


class InRun(Enum):
    """What `run` and `alloc` do about a finding. `check` shows them all."""

    STOP = 1
    WARN = 2
    PASS = 3


class Finding(NamedTuple):
    severity: str  # "error" or "warning"
    file: str
    line: int | None
    message: str
    fix: str
    in_run: InRun = InRun.PASS

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file

    def __str__(self) -> str:
        return f"{self.place}: {self.message}; {self.fix}"


class Config(NamedTuple):
    path: str
    hooks: HookConfig
    flags: frozenset[Flag]
    slurm_names: bool
    cluster: str
    partition: str
    lines: dict[str, int]  # of each key that is set
    findings: list[Finding]


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    from difflib import get_close_matches

    by_lower = {choice.lower(): str(choice) for choice in choices}
    return next((by_lower[match] for match in get_close_matches(word.lower(), by_lower, 1, cutoff)), None)


def interpret(document: Document) -> Config:
    return _Reader(document).config()


class _Reader:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._values: dict[str, Node] = {}
        self._findings: list[Finding] = []

    def _error(self, node: Node, message: str, fix: str, in_run: InRun = InRun.STOP) -> None:
        self._findings.append(Finding("error", self._document.path, node.line, message, fix, in_run))

    def _warn(self, node: Node, message: str, fix: str, in_run: InRun = InRun.PASS) -> None:
        self._findings.append(Finding("warning", self._document.path, node.line, message, fix, in_run))

    def config(self) -> Config:
        root = self._document.root
        self._read_keys(self._section(root))
        hooks = HookConfig(
            paths={hook: self._paths(hook) for hook in HOOK_KEYS},
            prolog_timeout=self._seconds("PrologTimeout", DEFAULT_TIMEOUT),
            epilog_timeout=self._seconds("EpilogTimeout", DEFAULT_TIMEOUT),
            both_timeout=self._seconds("PrologEpilogTimeout", 0),
            max_output=self._max_output(),
        )
        for key in ("PrologTimeout", "EpilogTimeout"):
            if hooks.both_timeout and key in self._values:
                message = f"{key} is overridden by PrologEpilogTimeout ({hooks.both_timeout:g} s)"
                self._warn(self._values[key], message, "remove one of them")
        return Config(
            path=self._document.path,
            hooks=hooks,
            flags=self._flags(),
            slurm_names=self._switch(root, "EnableSlurmCompatibleEnv"),
            cluster=root.get("ClusterName"),
            partition=root.get("DefaultPartition"),
            lines={key: value.line for key, value in self._values.items()},
            findings=self._findings,
        )

    def _spelling(self, written: Node, key: str) -> None:
        if written.text != key:
            self._warn(written, f"Crane's daemons ignore the spelling '{written.text}'", f"write {key}")

    def _section(self, root: Node) -> Node:
        found: Node | None = None
        for name, value in root.pairs:
            lower = name.text.lower()
            if lower == SECTION.lower():
                self._spelling(name, SECTION)
                if found:
                    self._error(name, f"duplicate key {SECTION}", "merge the two sections")
                found = found or value
            elif lower in _KEYS_BY_LOWER:
                self._error(
                    name, f"{name.text} is outside {SECTION}", "indent it under that key, with spaces"
                )
            elif ("hook" in lower or "cycle" in lower) and nearest(lower, [SECTION], 0.8):
                self._error(name, f"unknown key '{name.text}'", f"did you mean {SECTION}?", InRun.WARN)
        if found and (found.text or found.items):
            self._error(
                found, f"{SECTION} does not hold keys", "write `Key: value` lines, with an ASCII `: `"
            )
        return found or Node(1)

    def _read_keys(self, section: Node) -> None:
        seen: dict[str, int] = {}
        for name, value in section.pairs:
            key = _KEYS_BY_LOWER.get(name.text.lower())
            if key is None:
                near = nearest(name.text, KEYS)
                fix = f"did you mean {near}?" if near else "remove it"
                self._error(name, f"unknown key '{name.text}' under {SECTION}", fix, InRun.WARN)
                continue
            self._spelling(name, key)
            if key in seen:
                self._error(name, f"duplicate key {key}, first set on line {seen[key]}", "keep one of them")
            elif not value.empty:
                self._values[key] = value._replace(line=name.line)
            seen.setdefault(key, name.line)

    def _items(self, key: str) -> list[str]:
        node = self._values.get(key, Node(0))
        if node.pairs or any(item.items or item.pairs for item in node.items):
            self._error(node, f"{key} is neither text nor a list", "write a comma-separated list")
            return []
        if node.items:
            self._warn(
                node, f"Crane's daemons do not read a YAML list in {key}", "write a comma-separated list"
            )
        text = ",".join(item.text for item in node.items or [node])
        if not text.isascii() and not self._document.encoding.startswith("utf"):
            self._error(node, f"{key} is not ASCII, and the file is not UTF-8", "save it as UTF-8")
        elif "\0" in text or "，" in text:
            self._error(node, f"{key} holds a NUL or a full-width comma", "separate items with `,`")
        else:
            return [item.strip() for item in text.split(",") if item.strip()]
        return []

    def _paths(self, hook: Hook) -> tuple[str, ...]:
        base, paths, items = os.path.dirname(self._document.path), [], self._items(hook)
        for item in items:
            if "*" not in item and "?" not in item:
                paths.append(os.path.join(base, item))
                continue
            import glob

            matches = glob.glob(os.path.join(glob.escape(base), item))
            paths += matches
            if not matches:
                self._warn(self._values[hook], f"{hook}: '{item}' matches nothing", "correct it or remove it")
        if hook in (Hook.CRUN_PROLOG, Hook.CRUN_EPILOG) and (len(items) > 1 or paths != items):
            message = f"crun reads {hook} as one program: no list, glob or path relative to this file"
            self._warn(self._values[hook], message, "name one script by its full path")
        # Not normpath: `..` after a link is not the link's parent.
        return tuple(sorted((path.replace("/./", "/") for path in paths), key=os.fsencode, reverse=True))

    def _seconds(self, key: str, default: float) -> float:
        if (node := self._values.get(key)) is None:
            return default
        try:
            seconds = parse_seconds(node.text)
        except ValueError as error:
            self._error(node, f"{key}: '{node.text}' {error}", "write whole seconds, such as 60")
            return default
        if "." in node.text:
            self._warn(node, f"Crane's daemons do not read the fraction in {key}", "write whole seconds")
        return seconds

    def _max_output(self) -> int:
        node = self._values.get("MaxOutputSize", Node(0, "0"))
        if node.text.isascii() and node.text.isdigit() and len(node.text) < 20:
            return int(node.text) or DEFAULT_MAX_OUTPUT
        self._error(node, f"MaxOutputSize: '{node.text}' is not a number of bytes", "write a plain integer")
        return DEFAULT_MAX_OUTPUT

    def _flags(self) -> frozenset[Flag]:
        node, flags = self._values.get("PrologFlags", Node(0)), set()
        for word in self._items("PrologFlags"):
            if flag := next((flag for flag in Flag if flag.lower() == word.lower()), None):
                flags.add(flag)
            elif word.lower() == "forcerequeueonfail":  # craned accepts it, so a site's file may have it
                self._warn(node, f"PrologFlags: {word} has no effect", "remove it")
            else:
                near = nearest(word, Flag)
                fix = f"did you mean {near}?" if near else f"the flags are {', '.join(Flag)}"
                self._error(node, f"PrologFlags: unknown flag '{word}'", fix)
        if {Flag.RUN_IN_JOB, Flag.SERIAL} <= flags:
            self._error(node, "PrologFlags: RunInJob cannot be combined with Serial", "remove one of them")
        if Flag.RUN_IN_JOB in flags:
            flags.add(Flag.CONTAIN)
        elif Flag.CONTAIN in flags:
            message = "Contain without RunInJob leaves the Prolog to craned, where it was seen to hang"
            self._warn(node, message, "use RunInJob")
        return frozenset(flags)

    def _switch(self, root: Node, key: str) -> bool:
        for name, value in root.pairs:
            if name.text.lower() == key.lower() and not value.empty:
                self._spelling(name, key)
                if value.text.lower() not in _TRUTH:
                    self._error(name, f"{key}: '{value.text}' is not true or false", "write true or false")
                return _TRUTH.get(value.text.lower(), False)
        return False
