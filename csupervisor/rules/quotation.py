"""What is kept of a script's output: its last lines without secrets, and the one that says what is wrong."""

import re
from collections.abc import Iterator

from .text import printable

MAX_LENGTH = 200
KEPT_LINES, KEPT_LENGTH = 10, 300
TAIL_LINES, TAIL_BYTES, LINE_BYTES = 100, 4096, 1200

_SECRETS = {
    re.compile(rb"(\bexport\s+\w+\s*=).+", re.DOTALL): rb"\1***",
    re.compile(rb"://(?:[^\s?#]*@|[^\s/]{256,})"): b"://***@",  # the second is a password that was cut short
    re.compile(rb"(://[^\s?#]*[?#])[^\s'\"]+"): rb"\1***",
}
_TRACE = re.compile(rb"\+(?![0-9.]+ ?[A-Za-z])")  # of `set -x`; not a voltage or the like
_ESCAPE = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
_WHOLE_QUOTES = re.compile(rb"(?>(?:\\.|\$'(?>(?:\\.|[^'\\])*)'|'[^']*'|[^'\\])*)", re.DOTALL)
_DIRECTIVE = re.compile(r"export +\w+ *=|unset +\w+$")  # no message, and it may hold a secret
_BAR = re.compile(
    r"""\[[#=>*. -]{5,}\] | [█-▏░▒▓━]{2} | \d%\| | ([#=.])\1{7}[> ]*\d[\d.]*% | -:--:-- | \d+%.*\bETA\b
        | ^\W*[\d.]+\ ?%\W*$ | ^\W*$""",
    re.VERBOSE,
)


def tail_of(output: bytes) -> bytes:
    """Returns the last lines. A long one keeps its beginning, which says whether it is a secret."""
    kept, size = [], 0
    for line in reversed(output.rsplit(b"\n", TAIL_LINES)[-TAIL_LINES:]):
        if len(line) > LINE_BYTES:
            line = b"\r".join(drawn[:LINE_BYTES] for drawn in line.rsplit(b"\r", 3)[-3:])
        if (size := size + len(line) + 1) > TAIL_BYTES:
            break
        kept.append(line)
    return b"\n".join(reversed(kept))


def _without_secrets(line: bytes) -> bytes:
    for secret, replacement in _SECRETS.items():
        line = secret.sub(replacement, line)
    return line


def last_lines(tail: bytes) -> list[str]:
    lines = [line.rstrip() for line in tail.split(b"\n") if line.strip()]
    return [printable(_without_secrets(line), KEPT_LENGTH) for line in lines[-KEPT_LINES:]]


def quotation(errors: bytes, output: bytes) -> str:
    """Returns the last message in the tail of stderr or, with none there, in that of stdout."""
    return ["", *_messages(output), *_messages(errors)][-1]


def _messages(tail: bytes) -> Iterator[str]:
    lines = _ESCAPE.sub(b"", tail).split(b"\n")
    while lines:
        if _TRACE.match(lines[0]):  # a quoted word in it may hold line breaks
            ends = (end for end in range(1, len(lines) + 1) if _WHOLE_QUOTES.fullmatch(b"".join(lines[:end])))
            del lines[: next(ends, 1)]
            continue
        line = _without_secrets(lines.pop(0))
        *overwritten, last = line.rstrip(b"\r").split(b"\r")
        redrawn = any(_shape(earlier) == _shape(last) for earlier in overwritten)
        text = printable(last.strip(), MAX_LENGTH)
        if not redrawn and not _DIRECTIVE.match(text) and not _BAR.search(text):
            yield text


def _shape(line: bytes) -> bytes:
    """Returns what stays the same as a meter advances."""
    return re.sub(rb"[^A-Za-z]", b"", line)
