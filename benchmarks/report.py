"""The rows and their targets, and the report as data and as Markdown."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

from .local import SCALE

MIB = 1 << 20
OURS, PEER, SLURM = "ours", "peer", "slurm"
ROLES = {"step": "step supervisor", "extern": "extern supervisor", "watcher": "watcher"}
UNITS = {
    "s": lambda value: f"{value * 1000:.1f} ms" if value < 1 else f"{value:.2f} s",
    "bytes": lambda value: f"{value / MIB:.1f} MiB",
    "per second": lambda value: f"{value:.3g}",
    "ratio": lambda value: f"{value:.1f} ×",
    "boolean": lambda value: "yes" if value else "no",
}


@dataclass(frozen=True)
class Target:
    text: str
    holds: Callable[[float, float, float | None], bool | None]  # of ours, the floor and Slurm's


def floors(limit: float) -> Target:
    return Target(f"≤ {limit} × floor", lambda ours, floor, _: ours <= limit * floor)


def at_most(limit: float, text: str) -> Target:
    return Target(text, lambda ours, *_: ours <= limit)


FIVE_TIMES_SLURM = Target("≥ 5 × faster than Slurm", lambda ours, _, slurm: slurm and 5 * ours <= slurm)


@dataclass(frozen=True)
class Row:
    measure: str
    figure: str
    label: str
    target: Target | None = None
    unit: str = "s"
    summary: Callable = median
    against_floor: bool = False


def _rows(tasks: int) -> list[Row]:
    def quick(measure, figure, label, limit=None):
        return Row(measure, figure, label, limit and floors(limit), against_floor=True)

    def idle(figure, label, unit, target=None):
        return [
            Row("idle", f"{role}_{figure}", f"{label}: {name}", target, unit) for role, name in ROLES.items()
        ]

    def tight(figure, label, *rest):
        return Row("tight", f"tight_{figure}", f"64 MiB, 0.1 CPU: {label}", *rest)

    many = SCALE * tasks
    return [
        quick("step", "ready", "Spawn to `SupervisorReady`", 3),
        quick("step", "step", "A whole step, with both task hooks", 16),
        quick("step", "step_cpu", "CPU time of that step"),
        quick("launch", "launch", "`ExecuteStep` to task running, with a TaskProlog", 1.5),
        quick("status", "status", "Task exit to status received, with a TaskEpilog", 1.5),
        quick("run", "run", "`run -- true`", 15),
        Row("wide", "wide", f"`run -n {tasks}`, each with a TaskEpilog of 0.1 s", FIVE_TIMES_SLURM),
        Row("scale", "many", f"`run -n {many}`, each with a TaskEpilog of 0.1 s"),
        Row("scale", "scale", f"{many:,} tasks against {tasks:,}", at_most(12, "≤ 12 ×"), "ratio"),
        *idle("wakeups", "Idle wake-ups per second", "per second", at_most(0, "0")),
        *idle("rss", "Idle RSS", "bytes", at_most(32 * MIB, "≤ 32 MiB")),
        *idle("private", "Idle private memory", "bytes"),
        tight("running", "extern spawn to Running"),
        tight("starting", "step spawn to Starting"),
        tight("launch", "`ExecuteStep` to task running"),
        tight("completing", "`ExecuteStep` to Completing"),
        tight("shutdown", "`ShutdownSupervisor` to Completing"),
        tight("call", "slowest answer to a call (worst)", at_most(5, "≤ 5 s"), "s", max),
        tight("ran", "the job ran", Target("yes", lambda ours, *_: ours), "boolean", all),
    ]


def build(results, measures, tasks: int, machine: dict) -> dict:
    """Times are in seconds. A subject that failed a measure has no value in its rows, and misses their targets."""
    floor = median(results.floors)
    rows = []
    for row in _rows(tasks):
        if row.measure not in measures:
            continue
        failed = [subject for subject in results.subjects if (subject, row.measure) in results.failures]
        samples = {
            subject: found
            for subject in results.subjects
            if subject not in failed and (found := results.samples.get((subject, row.figure)))
        }
        values = {subject: row.summary(found) for subject, found in samples.items()}
        met = None
        if row.target and OURS in failed:
            met = False
        elif row.target and OURS in values:
            met = row.target.holds(values[OURS], floor, values.get(SLURM))
        rows.append(
            {
                "measure": row.measure,
                "figure": row.figure,
                "label": row.label,
                "unit": row.unit,
                "values": values,
                "floors": {name: value / floor for name, value in values.items() if row.against_floor},
                "target": row.target and row.target.text,
                "met": met,
                "failed": failed,
                "samples": samples,
            }
        )
    return {
        "machine": machine,
        "subjects": results.subjects,
        "floor": {"value": floor, "samples": results.floors},
        "rows": rows,
        "failures": [
            {"subject": subject, "measure": measure, "reason": reason}
            for (subject, measure), reason in results.failures.items()
        ],
    }


def markdown(report: dict) -> str:
    subjects = report["subjects"]
    blanks = [""] * (len(subjects) + 1)
    table = [
        ["Measure", *map(str.capitalize, subjects), "Target", "Result"],
        ["The floor: `python -I -S -c pass`", UNITS["s"](report["floor"]["value"]), *blanks],
    ]
    for row in report["rows"]:
        verdict = {True: "met", False: "missed", None: "not judged" if row["target"] else ""}[row["met"]]
        table.append([row["label"], *(_cell(row, name) for name in subjects), row["target"] or "", verdict])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, cells, widths)) + " |" for cells in table]
    lines += ["", *(f"- {name}: {text}" for name, text in report["machine"].items())]
    lines += [
        "- Failed: {measure} of {subject}: {reason}".format(**failure) for failure in report["failures"]
    ]
    return "\n".join(lines)


def _cell(row: dict, subject: str) -> str:
    values = row["values"]
    if subject not in values:
        return "failed" if subject in row["failed"] else ""
    text = UNITS[row["unit"]](values[subject])
    if subject in row["floors"]:
        return f"{text} ({row['floors'][subject]:.2f} × floor)"
    if row["figure"] == "wide" and subject != OURS and OURS in values:
        return f"{text} ({values[subject] / values[OURS]:.1f} × ours)"
    return text
