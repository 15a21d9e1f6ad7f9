"""Reading CraneSched's config.yaml, as people save it, into text values with line numbers.

Values are never converted and aliases are never expanded, so the keys of other daemons cost nothing and
cannot fail.
"""

import codecs
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .errors import Problem

DEFAULT_PATH = "/etc/crane/config.yaml"
MAX_BYTES = 1 << 20
MAX_DEPTH = 64
MAX_ALIASES = 1000


class Node(NamedTuple):
    """A scalar has `text`, a list has `items`, a mapping has `pairs`; an empty value has none."""

    line: int
    text: str = ""
    items: tuple["Node", ...] = ()
    pairs: tuple[tuple["Node", "Node"], ...] = ()

    @property
    def empty(self) -> bool:
        return not (self.text or self.items or self.pairs)

    def get(self, key: str) -> str:
        return next((value.text for name, value in self.pairs if name.text.lower() == key.lower()), "")


class Document(NamedTuple):
    path: str
    root: Node
    encoding: str = "utf-8"


def chosen_path(option: str | None, env: Mapping[str, str]) -> str | None:
    """The file that was asked for; None leaves it to the default."""
    chosen = option or env.get("CSUPERVISOR_CONFIG")
    return os.path.abspath(chosen) if chosen else None


def load(path: str | None) -> Document:
    """Only the default file may be absent."""
    name = path or DEFAULT_PATH
    try:
        with open(name, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        if path is None and isinstance(error, FileNotFoundError):
            return Document(name, Node(1))
        raise Problem(f"cannot read the config {name}: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise Problem(f"{name}: larger than the limit of {MAX_BYTES >> 20} MiB")
    text, encoding = _decode(name, data)
    root = parse(name, text)
    if root.text or root.items:
        raise Problem(f"{name}:{root.line}: expected `Key: value` lines")
    return Document(name, root, encoding)


def _decode(name: str, data: bytes) -> tuple[str, str]:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encodings = ["utf-32"]
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif b"\0" in data[:2]:
        encodings = ["utf-16-be" if data[0] == 0 else "utf-16-le"]
    else:
        encodings = ["utf-8", "gb18030", "ascii"]
        data = data.removeprefix(codecs.BOM_UTF8)
    for encoding in encodings:
        try:
            # A DOS end-of-file mark, and a BOM from joining two files, are not content.
            text = data.decode(encoding, "replace" if encoding == "ascii" else "strict")
            return text.rstrip("\x1a").replace("\ufeff", ""), encoding
        except UnicodeError:
            continue
    raise Problem(f"{name}: not valid {encodings[0].upper()}; save it as UTF-8")


def parse(name: str, text: str) -> Node:
    import yaml  # slow to import, and most steps never need it

    try:
        events = yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        documents = [node for node in _Builder(name, events).documents() if not node.empty]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        began = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
        line = mark.line + 1 if mark else 1
        nearby = "".join(text.splitlines()[max(0, line - 2) : line])
        hints = [hint for char, hint in _LOOKALIKES.items() if char in nearby]
        raise Problem("; ".join([f"{name}:{line}: broken YAML: {error.problem}{began}", *hints])) from error
    except yaml.YAMLError as error:
        at = max(0, text.find(chr(getattr(error, "character", 0))))
        line = text.count("\n", 0, at) + 1
        raise Problem(
            f"{name}:{line}: broken YAML: the character {text[at : at + 1]!r} is not allowed"
        ) from error
    if len(documents) > 1:
        raise Problem(f"{name}:{documents[1].line}: a second YAML document; remove the `---` before it")
    return documents[0] if documents else Node(1)


_LOOKALIKES = {
    "\t": "indent with spaces, not tabs",
    "：": "a full-width colon is not `: `",
    "\xa0": "a no-break space is not a space",
    "\u3000": "a full-width space is not a space",
    "*": "a value that begins with * needs quotes",
}


class _Builder:
    def __init__(self, name: str, events: Iterator[Any]) -> None:
        self._name, self._events = name, events
        self._anchors: dict[str, Node] = {}
        self._aliases = 0

    def documents(self) -> Iterator[Node]:
        for event in self._events:
            if type(event).__name__ == "DocumentStartEvent":
                yield self._node(next(self._events), 1)

    def _node(self, event: Any, depth: int) -> Node:
        kind, line = type(event).__name__, event.start_mark.line + 1
        if depth > MAX_DEPTH:
            raise Problem(f"{self._name}:{line}: nested deeper than the limit of {MAX_DEPTH}")
        if kind == "AliasEvent":
            self._aliases += 1
            if self._aliases > MAX_ALIASES:
                raise Problem(f"{self._name}:{line}: more than the limit of {MAX_ALIASES} YAML aliases")
            if event.anchor not in self._anchors:
                raise Problem(f"{self._name}:{line}: broken YAML: the alias *{event.anchor} is not defined")
            return self._anchors[event.anchor]._replace(line=line)
        if kind == "ScalarEvent":
            null = not event.style and event.value in ("~", "null", "Null", "NULL")
            node = Node(line, "" if null else event.value.strip())
        else:
            parts = []
            while not type(inner := next(self._events)).__name__.endswith("EndEvent"):
                parts.append(self._node(inner, depth + 1))
            if kind == "SequenceStartEvent":
                node = Node(line, items=tuple(parts))
            else:
                node = Node(line, pairs=tuple(zip(parts[::2], parts[1::2], strict=True)))
        if event.anchor:
            self._anchors[event.anchor] = node
        return node
