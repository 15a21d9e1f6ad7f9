"""A job's usage, less that of root's hooks in its cgroup."""

import pytest

from cgroup import Usage
from csupervisor.rules.usage import StepPeak, without_hooks


@pytest.mark.parametrize(
    ("job", "hooks", "steps", "peak"),
    [
        (900, 900, [(0, 1, 30), (2, 3, 50)], 50),
        (900, 900, [(0, 9, 10), (1, 2, 30), (3, 4, 50)], 60),
        (70, 20, [(0, 2, 60), (1, 3, 60)], 70),
        (500, 20, [], 480),  # an ssh login's, or a killed step's
        (500, None, [(0, 1, 30)], 500),
    ],
)
def test_the_peak_is_that_of_the_steps_which_ran_together(job, hooks, steps, peak):
    assert without_hooks(Usage(5, job), Usage(3, hooks), [StepPeak(*step) for step in steps]) == Usage(
        2, peak
    )


def test_what_the_kernel_does_not_say_stays_unknown():
    assert without_hooks(Usage(), Usage(3, 9), [StepPeak(0, 1, 30)]) == Usage()
