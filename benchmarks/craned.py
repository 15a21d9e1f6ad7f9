"""What the sections that play craned share."""

import time
from contextlib import contextmanager

import grpc

from integration.standins import Node

from .hooks import Failure, Hook
from .processes import settle

COMPLETED = ("Completed", 0)
STAMP = Node.scratch / "stamp"
# Builtins only. The clock is read before the file is opened.
WRITE_STAMP = f"now=$EPOCHREALTIME; echo $now >{STAMP}"


@contextmanager
def warm_node(program: str, **environment: str):
    """A fresh, quiet node that has run one empty job, which starts the template if the program has one."""
    with Node(program) as node:
        node.craned.env |= environment
        node.craned.finds_workers = False
        try:
            expect(node.job().start().end(), COMPLETED, "the first job")
            settle()
            yield node
        except grpc.RpcError as error:
            raise Failure(f"a call ended with {error.code().name}") from error


def paths(**hooks: Hook) -> dict[str, list[str]]:
    """Settings for `Node.job`."""
    return {setting: [hook.path] for setting, hook in hooks.items()}


def expect(found, wanted, what: str) -> None:
    if found != wanted:
        raise Failure(f"{what} gave {found}, not {wanted}")


def stamp() -> float:
    """The moment at which a task ran WRITE_STAMP, on the monotonic clock."""
    return float(STAMP.read_text()) - time.time() + time.monotonic()
