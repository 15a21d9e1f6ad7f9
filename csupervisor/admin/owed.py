"""What is under way on this node, and what is still owed."""

from typing import NamedTuple

from ..rules.events import Observer
from ..store.drains import OWED, Drain, Drains
from ..store.ledger import others
from ..store.state import State

EPILOG_KEYS = "Epilog|CranectldEpilog|task-[0-9]+-[0-9]+|crun-[0-9]+"


class Survey(NamedTuple):
    live_jobs: list[int]
    killed_jobs: list[int]
    epilogs: int  # lists of them, that killed supervisors owe
    drains: list[Drain]


def survey(state: State) -> Survey:
    live, killed, epilogs = set(), set(), 0
    for ledger in others(state, Observer()):
        if ledger.is_live():
            live.add(ledger.job_id)
        elif ledger.all_keys():  # or it finished as we looked
            killed.add(ledger.job_id)
            epilogs += len(ledger.keys_like(EPILOG_KEYS))
    return Survey(
        sorted(live), sorted(killed), epilogs, list(Drains(state, OWED, Observer()).pending().values())
    )
