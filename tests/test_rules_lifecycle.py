"""Walks through the table of a job's states keep the promises, whatever events come and in whatever order."""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from csupervisor.engine.job import WORK
from csupervisor.rules.lifecycle import TRANSITIONS, UNDECIDED, Event, Phase

OVER = [Event.RELEASE, Event.FRONT_LOST, Event.CGROUP_LOST]
RESULTS = [Event.DONE, Event.FAILED]
ENDING = [Phase.COMPLETING, Phase.COMPLETED, Phase.EPILOG, Phase.CLEANING, Phase.ENDED]


def walk(table, events):
    """Plays the engine's part: work is begun on entering a state, and only work in hand can end."""
    phase, working, seen, passed, told_over = Phase.NEW, None, [], set(), False

    def tell(event):
        nonlocal phase, working, told_over
        if event in RESULTS:
            if not working:
                return
            passed.update([working] if event is Event.DONE else [])
            working = None
        told_over |= event in OVER
        before, phase = phase, table[phase][event]
        if phase is not before:
            seen.append(phase)
            if phase in WORK:
                assert working in (None, Phase.ORPHANED), f"{phase} began beside {working}"
                working = phase
        if phase is Phase.RUNNING:
            assert {Phase.ALLOCATING, Phase.PROLOG} <= passed, "a step may start without its prologs"
            assert not told_over, "a step may start in a job that is over"

    for event in events:
        tell(event)
    if not told_over:
        tell(Event.RELEASE)
    for _ in Phase:  # nothing more comes from outside, and each piece of work ends
        tell(Event.FAILED if len(events) % 2 else Event.DONE)
    assert len(seen) == len(set(seen)), "some work was done twice"
    assert seen[-len(ENDING) :] == ENDING, "an ending was skipped"


def check(table):
    hopeful = st.sampled_from([Event.STEP, Event.DONE])  # so that many walks get as far as RUNNING

    @settings(derandomize=True, database=None, deadline=None, max_examples=400, phases=["generate"])
    @given(st.lists(hopeful | st.sampled_from(Event), max_size=14), st.integers(0, 4))
    def any_walk(events, start):
        walk(table, [Event.ALLOCATE, Event.DONE, Event.STEP, Event.DONE][:start] + events)

    any_walk()


def test_every_event_has_an_answer_in_every_state():
    assert {phase: set(row) for phase, row in TRANSITIONS.items()} == {phase: set(Event) for phase in Phase}


def test_no_task_starts_without_its_prologs_and_every_ending_runs_the_epilogs_once():
    check(TRANSITIONS)


@pytest.mark.parametrize(
    ("phase", "event", "to"),
    [
        (Phase.PROLOG, Event.FAILED, Phase.RUNNING),
        (Phase.CANCELLING, Event.DONE, Phase.RUNNING),
        (Phase.PROLOG, Event.RELEASE, Phase.COMPLETING),
        (Phase.RUNNING, Event.CGROUP_LOST, Phase.RUNNING),
        (Phase.COMPLETING, Event.FAILED, Phase.CLEANING),
        (Phase.EPILOG, Event.FRONT_LOST, Phase.ENDED),
    ],
)
def test_the_walk_finds_a_wrong_entry(phase, event, to):
    with pytest.raises((AssertionError, ExceptionGroup)):
        check(TRANSITIONS | {phase: TRANSITIONS[phase] | {event: to}})


def test_a_step_never_waits_for_a_state_in_which_nothing_is_being_done():
    idle = UNDECIDED - set(WORK) - {Phase.CANCELLING}
    assert idle and all(TRANSITIONS[phase][Event.STEP] in WORK for phase in idle)


def test_the_diagram_in_the_docs_is_the_table():
    text = (Path(__file__).parents[1] / "docs/internals.md").read_text()
    drawn = set(re.findall(r"^ *(\w+) --> (\w+):", text, re.MULTILINE))
    assert drawn == {(a.name, b.name) for a, row in TRANSITIONS.items() for b in row.values() if a is not b}
