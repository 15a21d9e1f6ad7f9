"""The `JobLifecycleHook` section: its values, and what is wrong or doubtful in it."""

import glob
import os
from collections.abc import Iterable
from difflib import get_close_matches
from enum import Enum, StrEnum
from fnmatch import fnmatchcase
from itertools import islice
from typing import NamedTuple
from unicodedata import normalize

from ..rules.hooks import DEFAULT_MAX_OUTPUT, DEFAULT_TIMEOUT, TRAITS, Hook, HookConfig, Script, parse_seconds
from ..rules.settings import Settings
from .companions import NAMES, expanded, is_companion
from .document import MAX_BYTES, TRUTH, UNREADABLE, Document, Value, load

SECTION = "JobLifecycleHook"
HOOK_KEYS = [hook for hook in Hook if hook == TRAITS[hook].key]
KEYS = [*HOOK_KEYS, "PrologTimeout", "EpilogTimeout", "PrologEpilogTimeout", "PrologFlags", "MaxOutputSize"]
_KEYS_BY_LOWER = {key.lower(): str(key) for key in KEYS}
_SLURM_NAMES = {
    "prologslurmctld": "CranectldProlog",
    "epilogslurmctld": "CranectldEpilog",
    "alloc": "RunInJob",
}
_SLIPS = {
    UNREADABLE: ("bytes that are not UTF-8", "save it as UTF-8"),
    "\0": ("a NUL", "delete it"),
    "\n": ("a line break", "separate items with `,`"),
    "，": ("a full-width comma", "separate items with `,`"),
    "、": ("an ideographic comma", "separate items with `,`"),
    "“": ("a curly quote", 'write ", or no quotes'),
    "‘": ("a curly quote", "write ', or no quotes"),
}
AS_COMMA_LIST = "write a comma-separated list"
MAX_KEYS = 100  # in the section
MAX_ITEMS = 1000  # in a list, before globbing
MAX_PATH_BYTES = 4095  # the kernel's
MAX_PATH_DEPTH = 64  # glob recurses for each level
MAX_SCRIPTS = 10_000  # in a list, after globbing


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
    document: Document
    hooks: HookConfig
    flags: frozenset[Flag]
    slurm_names: bool
    cluster: str
    partition: str
    lines: dict[str, int]  # of each key that is set
    findings: list[Finding]
    settings: Settings = Settings()  # see `settings.interpret_all`

    @property
    def path(self) -> str:
        return self.document.path

    def runs_in_job(self, hook: Hook) -> bool:
        return {Hook.PROLOG: Flag.CONTAIN, Hook.EPILOG: Flag.RUN_IN_JOB}.get(hook) in self.flags

    def scripts(self, hook: Hook) -> list[tuple[Script, str]]:
        """Returns what would run now, each with who runs it in a cluster. It can block."""
        return [
            (script, "csupervisor" if is_companion(named) else runner(hook, self.flags))
            for named in self.hooks.scripts(hook)
            for script in expanded([named], self.path)
        ]


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lower = {choice.lower(): str(choice) for choice in choices}
    word = normalize("NFKC", word[:100]).lower()  # full-width letters become ASCII
    word = _SLURM_NAMES.get(word, word).lower()
    return next((by_lower[match] for match in get_close_matches(word, by_lower, 1, cutoff)), None)


def _like_section(lower: str) -> bool:
    return ("hook" in lower or "cycle" in lower) and bool(nearest(lower, [SECTION], 0.8))


def runner(hook: Hook, flags: frozenset[Flag]) -> str:
    """Returns who runs this hook in a cluster."""
    if hook in (Hook.PROLOG, Hook.EPILOG):
        return "csupervisor" if Flag.RUN_IN_JOB in flags else "craned"
    if hook in (Hook.CTLD_PROLOG, Hook.CTLD_EPILOG):
        return "cranectld"
    return "crun" if hook in (Hook.CRUN_PROLOG, Hook.CRUN_EPILOG) else "csupervisor"


def interpret(document: Document) -> Config:
    return _Reader(document).config()


def companions_hooks(path: str | None) -> HookConfig:
    """Returns the config's timeouts, and those of the two companions that it names. It can block."""
    return companions_in(load(path, only=[SECTION]))


def companions_in(document: Document) -> HookConfig:
    config = _Reader(document).config(NAMES)
    named = (hook for hook in NAMES if any(map(is_companion, config.hooks.scripts(hook))))
    return config.hooks._replace(
        paths={hook: (NAMES[hook],) for hook in named}, serial=Flag.SERIAL in config.flags
    )


def is_only_globbed(document: Document, script: Script) -> bool:
    """Returns whether a glob of the script's hook takes in its path, and no item names it outright."""
    base, path = os.path.dirname(document.path), os.path.normpath(script.path)
    items = [os.path.normpath(os.path.join(base, item)) for item in _Reader(document).items_of(script.hook)]
    return path not in items and any(_is_glob(item) and fnmatchcase(path, item) for item in items)


def globs(document: Document, hooks: Iterable[Hook] = HOOK_KEYS) -> list[str]:
    """Returns those of all the hooks, as they are written."""
    return [item for hook in hooks for item in _Reader(document).items_of(hook) if _is_glob(item)]


def _is_glob(item: str) -> bool:
    return "*" in item or "?" in item


class _Reader:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._values: dict[str, Value] = {}
        self._findings: list[Finding] = []
        self._matched: set[str] = set()
        self._named: set[str] = set()

    def _error(self, node: Value, message: str, fix: str, in_run: InRun = InRun.STOP) -> None:
        self._findings.append(Finding("error", self._document.path, node.line, message, fix, in_run))

    def _warn(self, node: Value, message: str, fix: str, in_run: InRun = InRun.PASS) -> None:
        self._findings.append(Finding("warning", self._document.path, node.line, message, fix, in_run))

    def items_of(self, hook: Hook) -> list[str]:
        self._read_keys(self._section(self._document.root))
        return self._items(hook)

    def config(self, wanted: Iterable[Hook] = HOOK_KEYS) -> Config:
        """The globs of hooks that are not `wanted` are left alone: they may be on a mount that hangs."""
        root = self._document.root
        self._read_keys(self._section(root))
        hooks = HookConfig(
            paths={hook: self._paths(hook) for hook in wanted},
            prolog_timeout=self._seconds("PrologTimeout", DEFAULT_TIMEOUT),
            epilog_timeout=self._seconds("EpilogTimeout", DEFAULT_TIMEOUT),
            both_timeout=self._seconds("PrologEpilogTimeout", 0),
            max_output=self._max_output(),
            matched=frozenset(self._matched - self._named),
        )
        for key in ("PrologTimeout", "EpilogTimeout"):
            if hooks.both_timeout and key in self._values:
                message = f"{key} is overridden by PrologEpilogTimeout ({hooks.both_timeout:g} s)"
                self._warn(self._values[key], message, "remove one of them")
        flags = self._flags()
        self._unlimited(hooks, flags)
        return Config(
            document=self._document,
            hooks=hooks,
            flags=flags,
            slurm_names=self._switch(root, "EnableSlurmCompatibleEnv"),
            cluster=self._name(root, "ClusterName"),
            partition=self._name(root, "DefaultPartition"),
            lines={key: value.line for key, value in self._values.items()},
            findings=self._findings,
        )

    def _unlimited(self, hooks: HookConfig, flags: frozenset[Flag]) -> None:
        for hook, paths in hooks.paths.items():
            if paths and not hooks.timeout(hook) and (who := runner(hook, flags)) in ("craned", "cranectld"):
                key = "PrologTimeout" if TRAITS[hook].is_prolog else "EpilogTimeout"
                message = f"{key}: 0 is no limit here, but in a cluster {who} kills {hook} at once"
                self._warn(self._values[key], message, "write a large number of seconds")

    def _spelling(self, written: Value, key: str) -> None:
        if written.text != key:
            self._warn(written, f"Crane's daemons ignore the spelling '{written.text}'", f"write {key}")

    def _section(self, root: Value) -> Value:
        found: Value | None = None
        for name, value in root.pairs:
            if len(self._findings) > MAX_KEYS:
                self._error(name, "too many faults to list", "fix those above")
                break
            lower = name.text[:100].lower()
            if lower == SECTION.lower():
                self._spelling(name, SECTION)
                if found:
                    self._error(name, f"duplicate key {SECTION}", "merge the two sections")
                found = found or value
            elif lower in _KEYS_BY_LOWER:
                fix = "indent it under that key, with spaces"
                self._error(name, f"{name.text} is outside {SECTION}", fix)
            elif _like_section(lower):
                self._error(name, f"unknown key '{name.text}'", f"did you mean {SECTION}?", InRun.WARN)
        if found and (found.text or found.items):
            fix = "write `Key: value` lines, with an ASCII `: `"
            self._error(found, f"{SECTION} does not hold keys", fix)
        self._strays(root, found or Value(1))
        return found or Value(1)

    def _strays(self, root: Value, section: Value) -> None:
        """Find our keys beneath another section: the heading was indented, or commented out alone."""
        others = {id(value.pairs): (name, value) for name, value in root.pairs}  # an alias counts once
        for parent, value in others.values():
            if value.pairs is section.pairs or _like_section(parent.text[:100].lower()):
                continue
            for name, inner in value.pairs:
                if name.text.lower() == SECTION.lower():
                    fix = "start it in the first column"
                elif name.text in HOOK_KEYS and not inner.empty:
                    fix = f"put it under {SECTION}"
                else:
                    continue
                message = f"{name.text} is under {parent.text}, where it is not read"
                return self._error(name, message, fix, InRun.WARN)

    def _read_keys(self, section: Value) -> None:
        if len(section.pairs) > MAX_KEYS:
            self._error(section, f"{SECTION} has more than the limit of {MAX_KEYS} keys", "remove the others")
            return
        seen: dict[str, int] = {}
        for name, value in section.pairs:
            key = _KEYS_BY_LOWER.get(name.text.lower())
            if key is None:
                near = nearest(name.text, KEYS)
                fix = f"did you mean {near}?" if near else f"the keys are {', '.join(KEYS)}"
                if name.text == "<<":
                    fix = "YAML merges are not read: write the keys out"
                self._error(name, f"unknown key '{name.text}' under {SECTION}", fix, InRun.WARN)
                continue
            self._spelling(name, key)
            if key in seen:
                self._error(name, f"duplicate key {key}, first set on line {seen[key]}", "keep one of them")
            elif not value.empty:
                self._values[key] = value._replace(line=name.line)
            seen.setdefault(key, name.line)

    def _items(self, key: str) -> list[str]:
        node = self._values.get(key, Value(0))
        if node.pairs or any(item.items or item.pairs for item in node.items):
            self._error(node, f"{key} is neither text nor a list", AS_COMMA_LIST)
            return []
        parts = node.items or (node,)
        if sum(len(part.text) for part in parts) > MAX_BYTES:  # aliases can repeat a long text
            self._error(node, f"{key} is longer than the limit of {MAX_BYTES >> 20} MiB", "use a glob")
            return []
        items = [item.strip() for part in parts for item in part.text.split(",") if item.strip()]
        if len(items) > MAX_ITEMS:
            self._error(node, f"{key} has more than the limit of {MAX_ITEMS} items", "use a glob")
            return []
        if node.items:
            self._warn(node, f"Crane's daemons do not read a YAML list in {key}", AS_COMMA_LIST)
        text = "".join(items)
        if slip := next((slip for slip in _SLIPS if slip in text), None):
            self._error(node, f"{key} holds {_SLIPS[slip][0]}", _SLIPS[slip][1])
        return [] if slip else items

    def _paths(self, hook: Hook) -> tuple[str, ...]:
        base, paths, items = os.path.dirname(self._document.path), [], self._items(hook)
        for item in items:
            if len(os.fsencode(item)) > MAX_PATH_BYTES or item.count("/") > MAX_PATH_DEPTH:
                limit = f"the limit of {MAX_PATH_BYTES} bytes or {MAX_PATH_DEPTH} levels"
                self._error(self._values[hook], f"{hook}: '{item[:40]}...' is past {limit}", "shorten it")
                continue
            if not _is_glob(item):
                paths.append(os.path.join(base, item).replace("/./", "/"))
                self._named.add(paths[-1])
                continue
            found = islice(glob.iglob(item, root_dir=base), MAX_SCRIPTS + 1)
            paths += (matches := [os.path.join(base, match).replace("/./", "/") for match in found])
            self._matched.update(matches)
            if len(paths) > MAX_SCRIPTS:
                message = f"{hook} matches more than the limit of {MAX_SCRIPTS} files"
                self._error(self._values[hook], message, f"narrow '{item}'")
                return ()
            if not matches:
                self._warn(self._values[hook], f"{hook}: '{item}' matches nothing", "correct it or remove it")
        if hook in (Hook.CRUN_PROLOG, Hook.CRUN_EPILOG) and (len(items) > 1 or paths != items):
            message = f"crun reads {hook} as one program: no list, glob or path relative to this file"
            self._warn(self._values[hook], message, "name one script by its full path")
        for home, name in NAMES.items():
            if home is not hook and name in map(os.path.basename, paths):
                self._error(self._values[hook], f"{hook}: {name} is for {home} only", "move it there")
        # Not normpath: `..` after a link is not the link's parent.
        return tuple(sorted(paths, key=os.fsencode, reverse=True))

    def _seconds(self, key: str, default: float) -> float:
        if (node := self._values.get(key)) is None:
            return default
        if not node.text:
            self._error(node, f"{key} is a list or mapping, not a number", "write whole seconds, such as 60")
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
        node = self._values.get("MaxOutputSize", Value(0, "0"))
        if node.text.isascii() and node.text.isdigit() and len(node.text) < 20:
            return int(node.text) or DEFAULT_MAX_OUTPUT
        self._error(node, f"MaxOutputSize: '{node.text}' is not a number of bytes", "write a plain integer")
        return DEFAULT_MAX_OUTPUT

    def _flags(self) -> frozenset[Flag]:
        node, flags = self._values.get("PrologFlags", Value(0)), set()
        for word in self._items("PrologFlags"):
            if flag := next((flag for flag in Flag if flag.lower() == word.lower()), None):
                flags.add(flag)
            elif word.lower() == "forcerequeueonfail":  # craned accepts it, so a site's file may have it
                self._warn(node, f"PrologFlags: {word} has no effect", "remove it")
            else:
                near = nearest(word, Flag)
                fix = f"did you mean {near}?" if near else f"the flags are {', '.join(Flag)}"
                if len(word.replace("|", " ").replace(";", " ").split()) > 1:
                    fix = "separate flags with `,`"
                self._error(node, f"PrologFlags: unknown flag '{word}'", fix)
        if {Flag.RUN_IN_JOB, Flag.SERIAL} <= flags:
            self._error(node, "PrologFlags: RunInJob cannot be combined with Serial", "remove one of them")
        if Flag.RUN_IN_JOB in flags:
            flags.add(Flag.CONTAIN)
        elif Flag.CONTAIN in flags:
            message = "Contain without RunInJob leaves the Prolog to craned, where it can hang"
            self._warn(
                node,
                message,
                "remove it and use the companions; or, for a Prolog inside the job, use RunInJob",
            )
        return frozenset(flags)

    def _name(self, root: Value, key: str) -> str:
        node = root.child(key)
        if "\0" in node.text:
            self._error(node, f"{key} holds a NUL", "delete it")
        elif UNREADABLE in node.text:
            self._warn(node, f"{key} holds bytes that are not UTF-8", "save it as UTF-8", InRun.WARN)
        return node.text

    def _switch(self, root: Value, key: str) -> bool:
        found = [(name, value) for name, value in root.pairs if name.text[:100].lower() == key.lower()]
        if not found:
            return False
        name, value = found[0]
        self._spelling(name, key)
        if found[1:]:
            message = f"duplicate key {key}; line {name.line} is the one used"
            self._warn(found[1][0], message, "keep one of them", InRun.WARN)
        if not value.empty and value.text.lower() not in TRUTH:
            self._error(name, f"{key}: '{value.text}' is not true or false", "write true or false")
        return TRUTH.get(value.text.lower(), False)
