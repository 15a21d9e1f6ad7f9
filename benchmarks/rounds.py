"""Takes the samples, interleaved so that a change in the machine's speed falls on every subject alike."""

import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

from .hooks import Failure
from .processes import settle, timed

QUICK = ("step", "launch", "status", "run")
LONG = ("wide", "scale", "idle", "tight")

Sampler = Callable[[], dict[str, float]]


@dataclass
class Results:
    subjects: list[str]
    floors: list[float] = field(default_factory=list)
    samples: dict[tuple[str, str], list[float]] = field(default_factory=dict)  # by subject and figure
    failures: dict[tuple[str, str], str] = field(default_factory=dict)  # by subject and measure


def samplers(*drivers) -> dict[str, Sampler]:
    """A driver has a method for each measure that it can take."""
    return {name: getattr(one, name) for one in drivers for name in (*QUICK, *LONG) if hasattr(one, name)}


def play(subjects: dict[str, dict[str, Sampler]], rounds: dict[str, int], python: str) -> Results:
    """`rounds` gives each measure's count. A subject that fails a measure is not asked for it again."""
    results = Results(list(subjects))
    warm_up = Results(results.subjects, failures=results.failures)
    _round(subjects, 0, [name for name in QUICK if rounds.get(name, 0) > 1], python, warm_up)
    for group in (QUICK, LONG):
        total = max(rounds.get(name, 0) for name in group)
        for number in range(total):
            measures = [name for name in group if name in rounds]
            if sys.stderr.isatty():
                print(
                    f"\r{', '.join(measures)}: round {number + 1} of {total}\033[K", end="", file=sys.stderr
                )
            _round(subjects, number, measures, python, results)
    if sys.stderr.isatty():
        print("\r\033[K", end="", file=sys.stderr, flush=True)
    return results


def _round(subjects, number: int, measures: list[str], python: str, results: Results) -> None:
    for measure in measures:
        able = [name for name in subjects if measure in subjects[name]]
        first = number % len(able)
        for name in able[first:] + able[:first]:
            settle()
            results.floors.append(timed([python, "-I", "-S", "-c", "pass"]))
            if (name, measure) in results.failures:
                continue
            try:
                figures = subjects[name][measure]()
            except (Failure, OSError, RuntimeError, subprocess.TimeoutExpired) as error:
                results.failures[name, measure] = " ".join(str(error).split())
                continue
            for figure, value in figures.items():
                results.samples.setdefault((name, figure), []).append(value)
