"""`csupervisor node`."""

from argparse import Namespace

from ..rules.text import printable
from ..store.ledger import census
from ..store.node import Node
from ..store.state import State
from .output import emit, emit_json, paint


def node(arguments: Namespace, state: State) -> int:
    stored = Node(state)
    if arguments.action == "drain":
        stored.drain(arguments.reason, by_administrator=True)
    elif arguments.action == "resume":
        stored.resume()
    reasons = [printable(reason) for reason in stored.reasons()]
    jobs, killed = map(sorted, census(state))
    word = "DRAIN" if reasons else "ALLOC" if jobs else "IDLE"
    if arguments.json:
        emit_json({"state": word, "reason": "; ".join(reasons), "reasons": reasons, "jobs": jobs})
    else:
        emit(paint(word, "red" if reasons else "green"))
        emit(*(f"  reason: {reason}" for reason in reasons), *(f"  job: {job}" for job in jobs))
        emit(*(f"  killed, and waiting for `csupervisor recover`: job {job}" for job in killed))
    return 0
