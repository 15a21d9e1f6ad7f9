"""Walks through the states of a job and of a step keep the promises, whatever events come and in whatever order."""

import asyncio
import re
from itertools import product
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from csupervisor.engine.context import Context
from csupervisor.engine.job import WORK, Door, Job
from csupervisor.engine.scripts import HookList
from csupervisor.rules.errors import Problem
from csupervisor.rules.events import Observer
from csupervisor.rules.hooks import NODE_HOOKS
from csupervisor.rules.lifecycle import (
    STEP_TRANSITIONS,
    TRANSITIONS,
    UNDECIDED,
    Event,
    Phase,
    StepEvent,
    StepPhase,
)
from csupervisor.rules.outcome import Status
from csupervisor.rules.settings import Settings
from csupervisor.rules.spec import Inherited, JobSpec, User
from csupervisor.store.ledger import Ledger
from csupervisor.store.records import Recorder

OVER = [Event.RELEASE, Event.FRONT_LOST, Event.CGROUP_LOST]
RESULTS = [Event.DONE, Event.FAILED]
ENDING = [Phase.COMPLETING, Phase.COMPLETED, Phase.EPILOG, Phase.CLEANING, Phase.ENDED]
USER = User("alice", 1000, 1000, ())


class SlowDoor(Door):
    """Each piece of its work lasts until the walk says how it ends."""

    def __init__(self):
        self.at_work, self.succeeded, self.overlaps = None, set(), []

    async def _work(self, name):
        if self.at_work and not self.at_work.done():
            self.overlaps.append(name)
        self.at_work = asyncio.get_running_loop().create_future()
        if await self.at_work is Event.FAILED:
            raise Problem(f"{name} failed")
        self.succeeded.add(name)

    async def prepare(self, cancel):
        await self._work("prepare")

    async def wait_for_steps(self):
        await self._work("wait_for_steps")

    async def end_steps(self):
        await self._work("end_steps")

    async def wait_for_epilog_call(self):
        await self._work("wait_for_epilog_call")

    async def clean_up(self):
        await self._work("clean_up")


class WatchedJob(Job):
    def tell(self, event):
        super().tell(event)
        if self.phase is not self.seen[-1]:
            self.seen.append(self.phase)


async def walk(events):
    """The job has no scripts, so its hooks' states end by themselves, a turn of the loop later."""
    door, log = SlowDoor(), Observer()
    context = Context(None, log, Ledger(None, 1, 0, log), None, Inherited())
    spec, hooks = JobSpec(1, "", USER, "", {}), dict.fromkeys(NODE_HOOKS, HookList((), {}, USER))
    job = WatchedJob(context, door, Recorder.begin(None, spec, "job", log), spec, hooks, Settings())
    job.seen, told_over, faults = [job.phase], False, []
    last = Event.FAILED if len(events) % 2 else Event.DONE  # then nothing more comes from outside
    async with job.life():
        for event in [*events, *([] if set(OVER) & set(events) else [Event.RELEASE]), *[last] * 30]:
            if event not in RESULTS:
                job.tell(event)
                told_over |= event in OVER
            else:
                if door.at_work and not door.at_work.done():
                    door.at_work.set_result(event)
                await asyncio.sleep(0)
            if job.phase is Phase.RUNNING and (told_over or "prepare" not in door.succeeded):
                faults.append("a step may start in a job that has failed, or is over")
        stuck, job.phase = job.phase is not Phase.ENDED, Phase.ENDED
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
    assert (faults, door.overlaps, stuck) == ([], [], False)
    assert len(job.seen) == len(set(job.seen)), "some work was done twice"
    assert job.seen[-len(ENDING) :] == ENDING, "an ending was skipped"


def check():
    hopeful = st.sampled_from([Event.STEP, Event.DONE])  # so that many walks get as far as RUNNING
    start = [Event.ALLOCATE, Event.DONE, Event.DONE, Event.STEP, Event.DONE]

    @settings(derandomize=True, database=None, deadline=None, max_examples=400, phases=["generate"])
    @given(st.lists(hopeful | st.sampled_from(Event), max_size=14), st.integers(0, len(start)))
    def any_walk(events, begun):
        asyncio.run(walk(start[:begun] + events))

    any_walk()


def test_every_event_has_an_answer_in_every_state():
    assert {phase: set(row) for phase, row in TRANSITIONS.items()} == {phase: set(Event) for phase in Phase}


def test_no_task_starts_without_its_prologs_and_every_ending_runs_the_epilogs_once():
    check()


@pytest.mark.parametrize(
    ("phase", "event", "to"),
    [
        (Phase.ALLOCATING, Event.FAILED, Phase.ALLOCATED),
        (Phase.CANCELLING, Event.DONE, Phase.RUNNING),
        (Phase.ALLOCATING, Event.RELEASE, Phase.COMPLETING),
        (Phase.RUNNING, Event.CGROUP_LOST, Phase.RUNNING),
        (Phase.COMPLETING, Event.FAILED, Phase.CLEANING),
        (Phase.COMPLETED, Event.FRONT_LOST, Phase.ENDED),
    ],
)
def test_the_walk_finds_a_wrong_entry(monkeypatch, phase, event, to):
    monkeypatch.setitem(TRANSITIONS[phase], event, to)
    with pytest.raises((AssertionError, ExceptionGroup)):
        check()


def test_a_failed_prolog_admits_no_step():
    assert TRANSITIONS[Phase.PROLOG][Event.FAILED] is Phase.FAILED
    assert set(TRANSITIONS[Phase.FAILED].values()) == {Phase.FAILED, Phase.COMPLETING}


def test_a_step_never_waits_for_a_state_in_which_nothing_is_being_done():
    idle = UNDECIDED - set(WORK) - {Phase.CANCELLING}
    assert idle and all(TRANSITIONS[phase][Event.STEP] in WORK for phase in idle)


def test_a_step_runs_only_past_the_gate_and_if_it_was_called_before_it_was_dismissed():
    order = [Status.Configuring, Status.Starting, Status.Running]
    for events in product(StepEvent, repeat=4):
        phase, told = StepPhase.AT_GATE, []
        for event in events:
            phase = STEP_TRANSITIONS.get((phase, event), phase)
            told.append(order.index(phase.value[1]))
        passed = StepEvent.PASS in events
        calls = [event for event in events if event is not StepEvent.PASS]
        assert (phase is StepPhase.RUNNING) == (passed and calls[:1] == [StepEvent.EXECUTE])
        assert (phase is StepPhase.DISMISSED) == (passed and calls[:1] == [StepEvent.DISMISS])
        assert told == sorted(told) and bool(told[-1]) == passed


def test_the_diagram_in_the_docs_is_the_table():
    text = (Path(__file__).parents[1] / "docs/internals.md").read_text()
    drawn = set(re.findall(r"^ *(\w+) --> (\w+):", text, re.MULTILINE))
    assert drawn == {(a.name, b.name) for a, row in TRANSITIONS.items() for b in row.values() if a is not b}
