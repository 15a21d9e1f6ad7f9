"""`#CHOOK` lines: rules that a script gives for itself, in the comments at its top."""

from .hooks import Header, OnFailure, parse_seconds

MAX_HEADER_BYTES = 16384
KEYWORD = "#CHOOK"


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
            found[number] = " ".join(words[1:]).partition("#")[0].replace("=", " ").split()
    return found


def _apply(header: Header, words: list[str], number: int) -> Header:
    faults = []
    while words:
        option = words.pop(0)
        value = words.pop(0) if words and not words[0].startswith("--") else ""
        if option == "--timeout":
            try:
                header = header._replace(timeout=parse_seconds(value))
            except ValueError as error:
                faults.append(f"--timeout '{value}' {error}")
        elif option in ("--outside-job", "--directives") and value:
            faults.append(f"{option} takes no value, but has '{value}'")
        elif option == "--outside-job":
            header = header._replace(outside_job=True)
        elif option == "--directives":
            header = header._replace(directives=True)
        elif option != "--on-failure":
            faults.append(f"'{option}' is not --timeout, --on-failure, --outside-job or --directives")
        elif value in tuple(OnFailure):
            header = header._replace(on_failure=OnFailure(value))
        else:
            faults.append(f"--on-failure '{value}' is not warn, fail or drain")
    return header._replace(faults=header.faults + tuple((number, fault) for fault in faults))
