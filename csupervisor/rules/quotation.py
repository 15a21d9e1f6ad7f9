"""Choosing the line of a failed script's output that says what is wrong."""

import re
from collections.abc import Iterator

from .text import printable

MAX_LENGTH = 200
_ESCAPE = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
_WHOLE_QUOTES = re.compile(rb"(?:\\.|\$'(?:\\.|[^'\\])*+'|'[^']*+'|[^'\\])*+", re.DOTALL)
_DIRECTIVE = re.compile(r"export +\w+ *=|unset +\w+$")  # no message, and it may hold a secret
_BAR = re.compile(
    r"""\[[#=>*. -]{5,}\] | [█-▏░▒▓━]{2} | \d%\| | ([#=.])\1{7}[> ]*\d[\d.]*% | -:--:-- | \d+%.*\bETA\b
        | ^\W*[\d.]+\ ?%\W*$ | ^\W*$""",
    re.VERBOSE,
)


def quotation(errors: bytes, output: bytes, kept: int) -> str:
    """The last message on stderr or, with none, on stdout. Each is the last `kept` bytes of its stream."""
    for tail in (errors, output):
        lines = tail.rstrip(b"\n").split(b"\n")
        if len(tail) >= kept and len(lines) > 1:
            del lines[0]  # its beginning is lost
        if messages := list(_messages(lines)):
            return messages[-1]
    return ""


def _messages(lines: list[bytes]) -> Iterator[str]:
    trace = b""
    for line in lines:
        line = _ESCAPE.sub(b"", line)
        if trace or line.startswith(b"+"):  # `set -x`; a quoted word in it may hold line breaks
            trace = b"" if _WHOLE_QUOTES.fullmatch(trace + line) else trace + line
            continue
        *overwritten, last = line.rstrip(b"\r").split(b"\r")
        redrawn = any(_shape(earlier) == _shape(last) for earlier in overwritten)
        text = printable(last.strip(), MAX_LENGTH)
        if not redrawn and not _DIRECTIVE.match(text) and not _BAR.search(text):
            yield text


def _shape(line: bytes) -> bytes:
    """What stays the same as a meter advances."""
    return re.sub(rb"[^A-Za-z]", b"", line)
