"""What `check` finds in the config outside the hooks: the supervisor's path, and this node's cores."""

import os
import re
from collections.abc import Iterator

from ..config.document import Document, Value
from ..config.gres import entry_of
from ..config.hooks import Finding
from ..rules.errors import Problem
from ..rules.outcome import OK
from .inspection import writable_by_others
from .probe import probe


def host_name() -> str:
    return os.uname().nodename.partition(".")[0]


def this_node(document: Document) -> Value | None:
    return entry_of(document, os.uname().nodename)


def faults(document: Document) -> Iterator[Finding]:
    nodes, ours = document.root.child("Nodes").items, None
    try:
        ours = this_node(document)
    except Problem as problem:
        message = f"Nodes was not checked: {problem}"
        yield Finding("warning", document.path, nodes[0].line, message, "correct it")
    path = document.root.child("Supervisor").child("Path")
    if path.text and (fault := _does_not_run(path.text)):
        severity = "warning" if nodes and not ours else "error"  # only a compute node needs it
        what, fix = fault
        yield Finding(severity, document.path, path.line, f"Supervisor.Path: {path.text} {what}", fix)
    declared, cores = (ours or Value(0)).child("cpu"), os.cpu_count() or 1
    if re.fullmatch("[0-9]{1,9}", declared.text) and int(declared.text) > cores:
        message = f"Nodes: {host_name()} is declared with {declared.text} cores and has {cores}, so jobs run unpinned"
        yield Finding("warning", document.path, declared.line, message, f"write cpu: {cores}")


def _does_not_run(path: str) -> tuple[str, str] | None:
    if not os.path.isabs(path):
        fix = "write /usr/bin/csupervisor, or where it is installed"
        return "is not a full path, and craned starts in /", fix
    if not os.path.isfile(path):
        return "is missing, so craned will not start", "install csupervisor there, or correct the path"
    if exposed := next(writable_by_others(path), None):
        return f"was not tried: {exposed[0]}", exposed[1]
    outcome, errors = probe(path, "--version")
    fault = ": ".join(["does not run", str(outcome), *errors[-1:]])
    return None if outcome == OK else (fault, "reinstall it, and try it with --version")
