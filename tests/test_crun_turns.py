"""The turns in which the nodes of a wide crun step send to cfored."""

import random
from itertools import pairwise

import pytest

from csupervisor.craned.crun.turns import Turns

NOW = 1.8e9


@pytest.mark.parametrize("nodes", [33, 64, 256, 1000])
def test_nodes_that_are_ready_at_any_time_never_send_together_nor_above_the_rate(nodes):
    chance, times = random.Random(nodes), []
    for here in range(nodes):
        now, turns = NOW + chance.random(), Turns(nodes, here)
        for _ in range(3):
            times.append(now := now + turns.seconds_to_next(now))
    gap = min(later - earlier for earlier, later in pairwise(sorted(times)))
    assert gap > 0.003 and turns.message_bytes / gap < 41 << 20
