"""The faults of a job under the stand-in craned."""

import time

from ..standins import cgroups, processes
from . import scripts
from .plan import KILLS_OF_A_STEP

LONGEST_OUTAGE = 0.8  # The stand-in's 2 s clock runs on while it is down, which a dead craned's would not.


class CranedFaults:
    """The part of `CranedTrial` that strikes."""

    def strike(self, fault):
        with self._acting:
            if fault.kind.startswith("kill"):
                self._kill(fault)
            elif not self._shut_down:
                self.mark_struck()
                getattr(self, f"_{fault.kind}")(fault)

    def _kill(self, fault):
        number = fault.moment.step if fault.kind in KILLS_OF_A_STEP else 0
        victim = self.supervisors.get(number)
        if fault.kind == "kill-template":
            if template := self.node.template_pid:
                self.mark_struck()
                processes.end(template)
        elif victim and fault.kind.endswith("front"):
            if not victim.exited_at:
                self.mark_struck()
                self.victims.add(number)
                victim.kill()
        elif victim and processes.alive(victim.worker_pid):
            self.mark_struck()
            self.victims.add(number)
            victim.kill_worker()

    def _cancel(self, _):
        for number, step in self.supervisors.items():
            if number and not step.exited_at and len(step.reports) < 2:
                self._call(step, "terminate")

    def _refusals(self, fault):
        self.node.craned.refusals = 1 + int(fault.amount * 2.9)

    def _restart(self, fault):
        self.node.craned.stop()
        time.sleep(fault.amount * LONGEST_OUTAGE * scripts.STRETCH)
        self.node.craned.restart()

    def _freeze(self, fault):
        cgroups.freeze(self.job.cgroup, True)
        thaw_at = time.monotonic() + scripts.LONGEST_FREEZE * min(1, 2 * fault.amount)
        if fault.twice:
            self.node.craned.restart()
        time.sleep(max(0, thaw_at - time.monotonic()))
        self.job.thaw()

    def _drop(self, _):
        self.victims |= self.supervisors.keys()
        self.job.drop()
