"""Reading CraneSched's config.yaml, as people save it, into text values with line numbers.

Values are never converted and aliases are never expanded, so the keys of other daemons cost nothing and
cannot fail.
"""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import yaml

from ..rules.errors import Problem

DEFAULT_PATH = "/etc/crane/config.yaml"
MAX_BYTES = 1 << 20
READ_SECONDS = 10
MAX_DEPTH = 64
MAX_ALIASES = 1000
TRUTH = dict.fromkeys(["true", "yes", "on", "y"], True) | dict.fromkeys(["false", "no", "off", "n"], False)
UNREADABLE = "\ufffd"  # stands for bytes that are not Unicode
# YAML forbids these even in a comment: a BOM from joining two files, and what GBK bytes can happen to spell.
_NOT_CONTENT = {0xFEFF: ""} | dict.fromkeys([*range(0x80, 0xA0), 0xFFFE, 0xFFFF], UNREADABLE)
_RIGHT_FILE = "see that it is Crane's config.yaml"


class Unreadable(Problem):
    """A config of which nothing can be used."""

    def __init__(self, path: str, line: int | None, fault: str, fix: str) -> None:
        super().__init__(f"{path}:{line}: {fault}; {fix}" if line else f"{path}: {fault}; {fix}")
        self.line, self.fault, self.fix = line, fault, fix


class Value(NamedTuple):
    """A scalar has `text`, a list has `items`, a mapping has `pairs`; an empty value has none."""

    line: int
    text: str = ""
    items: tuple["Value", ...] = ()
    pairs: tuple[tuple["Value", "Value"], ...] = ()

    @property
    def empty(self) -> bool:
        return not (self.text or self.items or self.pairs)

    def child(self, key: str) -> "Value":
        found = (value for name, value in self.pairs if name.text.lower() == key.lower())
        return next(found, Value(self.line))

    def get(self, key: str) -> str:
        return self.child(key).text


class Document(NamedTuple):
    path: str
    root: Value


def chosen_path(option: str | None, env: Mapping[str, str]) -> str | None:
    """Returns the file that was asked for; None leaves it to the default."""
    chosen = option or env.get("CSUPERVISOR_CONFIG")
    return os.path.abspath(chosen) if chosen else None


def load(path: str | None, only: Collection[str] = ()) -> Document:
    """Read it, which can block. Only the default file may be absent.

    Crane's daemons take some YAML that is not quite right, such as a tab. So a reader that names the `only`
    top-level keys that it needs is spared a fault beneath any other.
    """
    name = path or DEFAULT_PATH
    try:
        with open(name, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        if path is None and isinstance(error, FileNotFoundError):
            return Document(name, Value(1))
        fix = "name a readable file with -C or CSUPERVISOR_CONFIG"
        raise Unreadable(name, None, f"cannot read the config: {error.strerror}", fix) from error
    return from_bytes(name, data, only)


def from_bytes(name: str, data: bytes, only: Collection[str] = ()) -> Document:
    if len(data) > MAX_BYTES:
        raise Unreadable(name, None, f"larger than the limit of {MAX_BYTES >> 20} MiB", _RIGHT_FILE)
    text = _decode(data)
    try:
        root = parse(name, text)
    except Unreadable:
        if not only:
            raise
        root = parse(name, _with_only(text, only))
    if root.text or root.items:
        fix = _hints(text, root.line) or _RIGHT_FILE
        raise Unreadable(name, root.line, "expected `Key: value` lines", fix)
    return Document(name, root)


def _with_only(text: str, keys: Collection[str]) -> str:
    """Returns the text without comments, and with a blank for each line beneath another top-level key."""
    lines, wanted = [], False
    for line in text.split("\n"):
        if key := re.match(r"""(\s*)["']?(\w+)["']?\s*:""", line):
            is_ours = key[2].lower() in map(str.lower, keys)
            wanted = is_ours or (wanted and bool(key[1]))  # one of ours that is indented must not be missed
        lines.append(line if wanted and line.strip()[:1] not in ("", "#") else "")
    return "\n".join(lines)


def _decode(data: bytes) -> str:
    return data.decode(json.detect_encoding(data), "replace")  # YAML has JSON's encodings


def parse(name: str, text: str) -> Value:
    text = text.rstrip("\x1a").translate(_NOT_CONTENT)  # after it, DOS saw no more of a file
    try:
        events = yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        documents = [node for node in _Builder(name, events).documents() if not node.empty]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = mark.line + 1 if mark else 1
        if "nesting depth" in (error.problem or ""):  # some builds of libyaml have a limit of their own
            raise _too_deep(name, line) from error
        start = error.context_mark.line + 1 if error.context_mark else line
        within = "" if start == line else f" ({error.context}, from line {start})"
        fix = _hints(text, line) or "look at the indentation and quotes here and just above"
        raise Unreadable(name, line, f"broken YAML: {error.problem}{within}", fix) from error
    except yaml.YAMLError as error:
        at = max(0, text.find(chr(getattr(error, "character", 0))))
        fault = f"broken YAML: the character {text[at : at + 1]!r} is not allowed"
        raise Unreadable(name, len(f"{text[:at]}.".splitlines()), fault, "delete it") from error
    except UnicodeDecodeError as error:  # only a tag's %-escapes are decoded by now
        raise Unreadable(
            name, None, "broken YAML: a tag is not UTF-8", "quote a value that begins with !"
        ) from error
    if len(documents) > 1:
        raise Unreadable(name, documents[1].line, "a second YAML document", "remove the `---` before it")
    return documents[0] if documents else Value(1)


_QUOTE_STAR = "a value that begins with * needs quotes"
_SLIPS = {
    r"^ *\t": "indent with spaces, not tabs",
    r"^[^#]*：": "a full-width colon is not `: `",
    r"^[^#]*\xa0": "a no-break space is not a space",
    r"^[^#]*\u3000": "a full-width space is not a space",
    r"^[^#]*[:,\[-] \*": _QUOTE_STAR,
    rf"^[^#]*{UNREADABLE}": "save it as UTF-8",  # the second byte of a GBK character may be a bracket or `\`
    r"^ *```": "delete the Markdown fence",
    r"^ *\w+ *=": "write `Key: value`, not `Key=value`",
    r"^ *\w+:\S": "put a space after the colon",
    r"^(<{7}|={7}|>{7})": "settle the merge conflict",
}


def _too_deep(name: str, line: int) -> Unreadable:
    return Unreadable(name, line, f"nested deeper than the limit of {MAX_DEPTH}", "flatten it")


def _hints(text: str, line: int) -> str:
    """Returns the likely causes of a fault. The parser often notices one only on the next line that has content."""
    nearby = [row[:500] for row in text.splitlines()[:line] if row.strip(" ")[:1] not in ("", "#")][-2:]
    return "; ".join(hint for slip, hint in _SLIPS.items() if any(re.match(slip, row) for row in nearby))


class _Builder:
    def __init__(self, name: str, events: Iterator[Any]) -> None:
        self._name, self._events = name, events
        self._anchors: dict[str, Value] = {}
        self._aliases = 0

    def documents(self) -> Iterator[Value]:
        for event in self._events:
            if type(event).__name__ == "DocumentStartEvent":
                yield self._node(next(self._events), 1)

    def _node(self, event: Any, depth: int) -> Value:
        kind, line = type(event).__name__, event.start_mark.line + 1
        if depth > MAX_DEPTH:
            raise _too_deep(self._name, line)
        if kind == "AliasEvent":
            self._aliases += 1
            if self._aliases > MAX_ALIASES:
                fault = f"more than the limit of {MAX_ALIASES} YAML aliases"
                raise Unreadable(self._name, line, fault, "write the values out")
            if event.anchor not in self._anchors:
                fault = f"broken YAML: the alias *{event.anchor} is not defined"
                raise Unreadable(self._name, line, fault, _QUOTE_STAR)
            return self._anchors[event.anchor]._replace(line=line)
        if kind == "ScalarEvent":
            null = not event.style and event.value in ("~", "null", "Null", "NULL")
            node = Value(line, "" if null else event.value.strip())
        else:
            parts = []
            while not type(inner := next(self._events)).__name__.endswith("EndEvent"):
                parts.append(self._node(inner, depth + 1))
            if kind == "SequenceStartEvent":
                node = Value(line, items=tuple(parts))
            else:
                node = Value(line, pairs=tuple(zip(parts[::2], parts[1::2], strict=True)))
        if event.anchor:
            self._anchors[event.anchor] = node
        return node
