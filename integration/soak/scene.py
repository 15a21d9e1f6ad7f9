"""A job and its neighbours on one node: who starts when, when the fault strikes, and what the node is left with."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

from ..standins import processes, until
from . import STATE, questions, scripts, search
from .confinement import marked_node
from .craned import CranedTrial
from .local import LocalTrial
from .plan import CRANED
from .pod import PodTrial
from .trial import LONGEST_JOB
from .troubles import stage
from .witness import FIFO, Minutes


class Scene:
    def __init__(self, plan, node, runtime=None):
        self.plan, self.node, self.program = plan, node, node.craned.program
        self.drains, self.leftovers, self.exposed = [], [], []
        self.answers = []  # of `stat`
        self.troubled = False  # whether the plan's trouble came about
        self.acting = threading.RLock()  # craned does one thing at a time, and nothing while it is down
        self._earlier = processes.pids()
        node.craned.env["CSUPERVISOR_STATE_DIR"] = str(STATE)
        self.minutes = Minutes()
        _make_fifo(f"{FIFO}.silent")
        search.lay_canary()
        door = CranedTrial if plan.door == CRANED else LocalTrial
        self.job = PodTrial(plan, self, runtime) if runtime else door(plan, self)
        self.neighbours = [door(neighbour, self) for neighbour in plan.neighbours]
        self.witness = self.job.witness

    @property
    def trials(self):
        return [trial for trial in (self.job, *self.neighbours) if trial.launched]

    @property
    def stuck(self):
        return any(trial.stuck for trial in (self.job, *self.neighbours))

    def run(self):
        with ExitStack() as stack:
            stack.callback(self.minutes.close)
            stack.enter_context(marked_node(self.plan))
            trouble = stack.enter_context(stage(self))
            self._play(trouble)
            try:
                if not self.stuck:
                    self.wait_for_supervisors()
                    for trial in self.trials:
                        trial.settle()
                    search.look(self)
            except TimeoutError as error:
                self.job.stuck = str(error)
            self.drains = self.job.drains()
            for trial in self.trials:
                trial.collect()

    def _play(self, trouble):
        plan, witness = self.plan, self.witness
        with (
            ThreadPoolExecutor(2 + 2 * len(self.neighbours) + len(plan.questions)) as pool,
            ExitStack() as stack,
        ):
            stack.callback(witness.note, "gone", "job")
            stack.callback(witness.note, "over", "job")
            others = []
            for trial in self.neighbours:
                gate = os.open(_make_fifo(f"{FIFO}.gate-{trial.plan.number}"), os.O_RDWR)
                others += [pool.submit(self._visit, trial), pool.submit(self._send_off, trial, gate)]
            for early in (trial.witness for trial in self.neighbours if not trial.plan.arrives):
                early.wait(lambda early=early: early.find("begin", "task") or early.find("over", "job"))
            acts = [
                pool.submit(self._at, question.moment, partial(questions.ask, self, question.asker))
                for question in plan.questions
            ]
            if plan.fault:
                acts.append(pool.submit(self._at, plan.fault.moment, lambda: self.job.strike(plan.fault)))
            if trouble and plan.trouble.moment:
                acts.append(pool.submit(self._at, plan.trouble.moment, trouble))
            elif trouble:
                trouble()
            _attempt(self.job, self.job.play)
            witness.note("over", "job")
            for act in acts:
                act.result()
            if not self.job.stuck:
                _attempt(self.job, self.job.see_out)
        for other in others:
            other.result()

    def _comes(self, moment):
        """Waits for a moment of the job's. False if the job is over first."""
        witness = self.witness

        def over():
            return witness.find("over", "job")

        witness.wait(lambda: witness.find(moment.event, moment.name, moment.step) or over())
        stretch = scripts.STRETCH**2 if moment.name in ("job", "step") else 1
        return not witness.wait(over, moment.delay * stretch)

    def _at(self, moment, act):
        if self._comes(moment):
            act()

    def _visit(self, neighbour):
        try:
            if neighbour.plan.arrives:
                self._comes(neighbour.plan.arrives)
            _attempt(neighbour, neighbour.play)
        finally:
            neighbour.witness.note("over", "job")

    def _send_off(self, neighbour, gate):
        """The FIFO keeps the line for a task that starts later, as long as it is open."""
        with open(gate, "wb", buffering=0) as file:
            if neighbour.plan.leaves:
                self._comes(neighbour.plan.leaves)
            else:
                self.witness.wait(lambda: self.witness.find("gone", "job"))
            file.write(b"\n")
            self.witness.wait(lambda: neighbour.witness.find("over", "job"))

    def wait_for_supervisors(self):
        """A worker, or a recovery, outlives the job for as long as the Epilog and the drain take."""
        python = os.path.realpath(sys.executable)

        def running():
            for pid in processes.pids() - self._earlier - {self.node.template_pid}:
                with suppress(OSError):
                    title = processes.title(pid)
                    if "] private directories" in title:  # it only waits, so one that stays is a leftover
                        continue
                    if title.startswith("csupervisor") or os.readlink(f"/proc/{pid}/exe") == python:
                        return True
            return False

        until(lambda: not running(), "the last supervisor to exit", LONGEST_JOB)


def _attempt(trial, part):
    try:
        part()
    except TimeoutError as error:
        trial.stuck = str(error)


def _make_fifo(path):
    os.mkfifo(path)
    os.chmod(path, 0o666)
    return path
