"""A node, as cranectld sees it."""

from typing import NamedTuple


class NodeReport(NamedTuple):
    activity: str  # IDLE, MIX, ALLOC or DOWN
    drained: bool
    reason: str = ""  # empty if it was not told

    @property
    def state(self) -> str:
        return "DRAIN" if self.drained and self.activity != "DOWN" else self.activity
