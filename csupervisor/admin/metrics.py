"""`csupervisor metrics`: Prometheus's text format."""

from collections.abc import Iterable, Iterator
from itertools import accumulate

from .. import __version__
from ..engine.epilogs import CrunEpilog, CtldEpilog, Epilog, TaskEpilogs
from ..procs.stderr import to_stderr
from ..rules.events import Observer
from ..rules.text import message, printable
from ..store.counters import BUCKET_SECONDS, Runs, totals
from ..store.drains import OWED, Drains
from ..store.ledger import dead_ledgers, live_jobs
from ..store.state import State
from .output import emit

Sample = tuple[str, dict[str, str], float]  # what follows the metric's name, labels, value
FINAL = ("Completed", "Failed", "Cancelled", "ExceedTimeLimit", "Deadline", "OutOfMemory")
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\""})


def metrics(state: State) -> int:
    (total, problems), drains = totals(state), Drains(state, OWED, Observer()).pending()
    owed = sum(len(one.keys(TaskEpilogs, CrunEpilog, Epilog, CtldEpilog)) for one in dead_ledgers(state))
    runs = [({"hook": r.hook, "script": r.script}, r) for r in sorted(total.runs.values())]
    ran: list[Sample] = [("", labels, sum(r.buckets)) for labels, r in runs]
    failed: list[Sample] = [("", labels, r.failures) for labels, r in runs]
    timed = [sample for labels, r in runs for sample in _histogram(labels, r)]
    jobs: list[Sample] = [("", {"status": status}, total.jobs[status]) for status in FINAL]
    emit(
        *_family("hook_runs_total", "counter", "Runs of a hook's script.", ran),
        *_family("hook_failures_total", "counter", "Runs that failed or timed out.", failed),
        *_family("hook_duration_seconds", "histogram", "Time of a run.", timed),
        *_family("jobs_total", "counter", "Jobs that ended here.", jobs),
        *_single("jobs_running", "gauge", "Jobs with a live supervisor.", len(live_jobs(state))),
        *_single("drains_total", "counter", "Drains that hooks or leftover processes caused.", total.drains),
        *_single("owed_drains", "gauge", "Drains that cranectld has not taken yet.", len(drains)),
        *_single("owed_epilogs", "gauge", "Lists of epilogs that killed supervisors still owe.", owed),
        *_single("damaged_files", "gauge", "Files of counters that could not be read.", len(problems)),
        *_family("build_info", "gauge", "The installed release.", [("", {"version": __version__}, 1)]),
    )
    for problem in problems:
        to_stderr(message(str(problem)))
    return 0


def _histogram(labels: dict[str, str], runs: Runs) -> Iterator[Sample]:
    counts = accumulate(runs.buckets + (0,) * len(BUCKET_SECONDS))
    for bound, count in zip(BUCKET_SECONDS, counts, strict=False):
        yield "_bucket", labels | {"le": str(float(bound))}, count
    yield "_bucket", labels | {"le": "+Inf"}, sum(runs.buckets)
    yield "_sum", labels, runs.microseconds / 1e6
    yield "_count", labels, sum(runs.buckets)


def _single(name: str, kind: str, meaning: str, value: int) -> Iterator[str]:
    return _family(name, kind, meaning, [("", {}, value)])


def _family(name: str, kind: str, meaning: str, samples: Iterable[Sample]) -> Iterator[str]:
    yield f"# HELP csupervisor_{name} {meaning}"
    yield f"# TYPE csupervisor_{name} {kind}"
    for suffix, labels, value in samples:
        pairs = ",".join(f'{label}="{printable(text).translate(_ESCAPES)}"' for label, text in labels.items())
        yield f"csupervisor_{name}{suffix}" + (f"{{{pairs}}}" if pairs else "") + f" {value}"
