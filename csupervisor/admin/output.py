"""Aligned text for people, coloured only on a terminal, and JSON for programs."""

import json
import os
import sys
import time
import unicodedata
from collections.abc import Iterable, Sequence
from datetime import datetime
from functools import cache

from ..rules.text import printable

_CODES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33}

Cell = str | tuple[str, str]  # text, or text and colour


def paint(text: str, colour: str) -> str:
    return f"\x1b[{_CODES[colour]}m{text}\x1b[0m" if colour and text and _in_colour() else text


@cache
def _in_colour() -> bool:
    return os.isatty(1) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def table(rows: Sequence[Sequence[Cell]]) -> list[str]:
    """Returns one line per row; the first row is the heading. Cells may hold anything."""
    return ["  ".join(row).rstrip() for row in zip(*map(_column, zip(*rows, strict=True)), strict=True)]


def _column(cells: Sequence[Cell]) -> list[str]:
    """A long list repeats few cells, so each is laid out once."""
    pairs = {cell: (cell, "") if isinstance(cell, str) else cell for cell in cells}
    texts = {cell: printable(text) for cell, (text, _) in pairs.items()}
    room = max(map(width, texts.values()))

    def laid_out(cell: Cell, colour: str) -> str:
        return paint(texts[cell], colour) + " " * (room - width(texts[cell]))

    laid = {cell: laid_out(cell, colour) for cell, (_, colour) in pairs.items()}
    return [laid_out(cells[0], "dim"), *map(laid.__getitem__, cells[1:])]


def local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="milliseconds")


def emit(*lines: str) -> None:
    if sys.stdout:
        sys.stdout.buffer.write("".join(f"{line}\n" for line in lines).encode(errors="backslashreplace"))


def emit_json(value: object) -> None:
    emit(json.dumps(value, indent=2))


def emit_json_rows(values: Iterable[object]) -> None:
    """Print an array with a line for each value, which is several times faster than indenting."""
    emit("[" + ",".join(f"\n  {json.dumps(value)}" for value in values) + "\n]")
