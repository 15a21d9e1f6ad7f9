"""What a job has used, less what root's hooks used in its cgroup."""

from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

from cgroup import Usage


class StepPeak(NamedTuple):
    began: float  # by the monotonic clock
    ended: float
    memory: int
    largest_process: int | None = None


def without_hooks(job: Usage, hooks: Usage, steps: Iterable[StepPeak]) -> Usage:
    """Peaks cannot be subtracted, so the job's is taken from its steps', within what the other two allow."""
    cpu, peak = job
    if cpu is not None:
        cpu = max(0.0, cpu - (hooks.cpu_seconds or 0))
    if peak is not None:
        ends = (((step.began, step.memory), (step.ended, -step.memory)) for step in steps)
        changes = sorted(change for both in ends for change in both)
        together = max(accumulate(change for _, change in changes), default=0)
        peak = max(peak - (hooks.peak_memory or 0), min(peak, together))
    return Usage(cpu, peak)
