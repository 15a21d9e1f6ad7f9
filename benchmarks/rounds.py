"""Takes the samples, interleaved so that a change in the machine's speed falls on every subject alike."""

import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from .hooks import Failure
from .processes import cpu_seconds, settle, timed
from .section import CPU, WALL, Figures


@dataclass
class Results:
    """Of one section."""

    floors: dict[str, list[float]] = field(default_factory=lambda: {WALL: [], CPU: []})
    samples: dict[str, dict[str, list[float]]] = field(default_factory=lambda: defaultdict(dict))
    failures: dict[str, str] = field(default_factory=dict)  # by subject; `samples` is by figure, then subject
    rounds: int = 0
    seconds: float = 0


def play(name: str, samplers: dict[str, Callable[[], Figures]], rounds: int, python: str) -> Results:
    """The order of the subjects rotates. One that fails is not asked again."""
    results, subjects, started = Results(rounds=rounds), list(samplers), time.monotonic()
    for number in range(rounds):
        _show(f"{name}: round {number + 1} of {rounds}")
        first = number % len(subjects)
        for subject in subjects[first:] + subjects[:first]:
            if subject not in results.failures:
                _take_floor(python, results)
                _sample(subject, samplers[subject], results)
    _show("")
    results.seconds = time.monotonic() - started
    return results


def _take_floor(python: str, results: Results) -> None:
    settle()
    cpu = cpu_seconds()
    results.floors[WALL].append(timed([python, "-I", "-S", "-c", "pass"]))
    results.floors[CPU].append(cpu_seconds() - cpu)


def _sample(subject: str, sampler: Callable[[], Figures], results: Results) -> None:
    try:
        for figure, value in sampler().items():
            results.samples[figure].setdefault(subject, []).append(value)
    except (Failure, OSError, RuntimeError, subprocess.TimeoutExpired) as error:
        results.failures[subject] = " ".join(str(error).split())


def _show(progress: str) -> None:
    if sys.stderr.isatty():
        print(f"\r{progress}\033[K", end="", file=sys.stderr, flush=True)
