"""What a section of the benchmark is made of: its rows, their targets, and how a sample is taken."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from .hooks import Hooks
from .slurm import Slurm

OURS, PIP, BASELINE, PEER, SLURM = "ours", "pip", "baseline", "peer", "slurm"
WALL, CPU = "wall", "cpu"  # the two floors

Figures = dict[str, float]  # one sample, by Row.figure; in seconds and bytes


@dataclass(frozen=True)
class Bench:
    """What every sample is given."""

    directory: Path  # lasts for the run, and anyone can read it
    hooks: Hooks
    tasks: int
    jobs: int
    idle_seconds: int
    disk: Path  # like `directory`, but not in memory
    crane: Path | None  # where CraneSched is installed


@dataclass(frozen=True)
class Target:
    """Our value may be at most `limit` times that of a subject or the row's "floor", or just `limit`."""

    text: str
    limit: float
    of: str | None = None

    def holds(self, values: Mapping[str, float]) -> bool | None:
        """None if the run lacks either side."""
        scale = values.get(self.of) if self.of else 1
        return None if scale is None or OURS not in values else values[OURS] <= self.limit * scale


def floors(limit: float) -> Target:
    return Target(f"≤ {limit} × floor", limit, "floor")


@dataclass(frozen=True)
class Row:
    figure: str  # unique in its section
    label: str
    targets: tuple[Target, ...] = ()
    unit: str = "s"  # a key of report.UNITS
    floor: str | None = None  # WALL or CPU, to show the value as a multiple of that floor
    summary: Callable = median


@dataclass(frozen=True)
class Section:
    """A sampler raises Failure if its subject did not do the work. It may leave out figures, or all."""

    name: str
    rounds: int
    rows: Callable[[Bench], list[Row]]
    supervisor: Callable[[Bench, str], Figures]  # given the path of a csupervisor
    slurm: Callable[[Bench, Slurm], Figures] | None = None
    baseline: bool = False  # whether --baseline takes part
    needs_crane: bool = False
