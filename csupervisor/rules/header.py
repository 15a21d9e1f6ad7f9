"""`#CHOOK` lines: rules that a script gives for itself, in the comments at its top."""

import re

from .hooks import MAX_RETRIES, Header, OnFailure, parse_seconds

MAX_HEADER_BYTES = 16384
KEYWORD = "#CHOOK"
SECONDS = ("s", "sec", "secs", "second", "seconds")
OPTIONS = "--timeout, --on-failure, --retries, --undoes, --outside-job or --directives"


def parse_header(head: bytes) -> Header:
    """Read the rules in a script's first bytes. A faulty option is noted and has no effect."""
    header = Header()
    for number, options in rule_lines(head).items():
        header = _apply(header, options, number)
    return header


def rule_lines(head: bytes) -> dict[int, list[str]]:
    """Returns the words of each `#CHOOK` line that stands before the first command, by line number."""
    if KEYWORD.encode() not in head:
        return {}
    if len(head) >= MAX_HEADER_BYTES:
        head = head[: head.rfind(b"\n") + 1]  # never half a value
    found = {}
    for number, line in enumerate(head.decode("utf-8-sig", "replace").split("\n"), 1):
        words = line.split()
        if words and not words[0].startswith("#"):
            break
        if words[:1] == [KEYWORD]:
            text = " ".join(words[1:]).partition("#")[0]
            found[number] = re.sub(r"(?<![\w-])(--[\w-]+) ?=", r"\1 ", text).split()
    return found


def _apply(header: Header, words: list[str], number: int) -> Header:
    while words:
        option, values = words.pop(0), []
        while words and not words[0].startswith("--"):
            values.append(words.pop(0))
        if option == "--timeout" and len(values) == 2 and values[1].lower() in SECONDS:
            # The number means what its writer meant. Before any other word, such as `minutes`, it may not.
            header = _with_fault(header, number, f"--timeout takes only a number; leave out '{values.pop()}'")
        try:
            header = _with_option(header, option, re.sub(r"""^(["'])(.*)\1$""", r"\2", " ".join(values)))
        except ValueError as fault:
            header = _with_fault(header, number, str(fault))
    return header


def _with_fault(header: Header, number: int, fault: str) -> Header:
    return header._replace(faults=(*header.faults, (number, fault)))


def _with_option(header: Header, option: str, value: str) -> Header:
    """ValueError says what is wrong with it."""
    match option:
        case "--timeout":
            try:
                return header._replace(timeout=parse_seconds(value))
            except ValueError as error:
                raise ValueError(f"--timeout '{value}' {error}") from None
        case "--on-failure":
            effects = ",".join(sorted(effect.strip() for effect in value.split(",")))
            if effects not in tuple(OnFailure):
                raise ValueError(f"--on-failure '{value}' is not warn, fail, drain, requeue or drain,requeue")
            if {effects, header.on_failure} == {OnFailure.DRAIN, OnFailure.REQUEUE}:  # given one by one
                effects = OnFailure.DRAIN_AND_REQUEUE
            return header._replace(on_failure=OnFailure(effects))
        case "--retries":
            if not re.fullmatch("[0-9]{1,9}", value) or int(value) > MAX_RETRIES:
                raise ValueError(f"--retries '{value}' is not a whole number from 0 to {MAX_RETRIES}")
            return header._replace(retries=int(value))
        case "--undoes":
            if not value or "/" in value:
                raise ValueError(f"--undoes '{value}' is not a script's file name, without its directory")
            return header._replace(undoes=(*header.undoes, value))
        case "--outside-job" | "--directives" if value:
            raise ValueError(f"{option} takes no value, but has '{value}'")
        case "--outside-job":
            return header._replace(outside_job=True)
        case "--directives":
            return header._replace(directives=True)
    raise ValueError(f"'{option}' is not {OPTIONS}")
