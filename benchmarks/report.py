"""The report, as data and as Markdown."""

from statistics import median

from integration.standins import MIB

from .rounds import Results
from .section import CPU, OURS, WALL, Bench, Row, Section

UNITS = {
    "s": lambda value: f"{value * 1000:.1f} ms" if value < 1 else f"{value:.2f} s",
    "bytes": lambda value: f"{value / MIB:.1f} MiB",
    "count": lambda value: f"{value:.3g}",
    "ratio": lambda value: f"{value:.1f} ×",
}
VERDICTS = {True: "met", False: "**missed**", None: "not judged"}


def build(played: dict[Section, Results], bench: Bench, subjects: dict[str, str], machine: dict) -> dict:
    """Times are in seconds. `subjects` gives the title of each one's column."""
    return {
        "machine": machine,
        "subjects": subjects,
        "floor": {
            kind: median(sample for results in played.values() for sample in results.floors[kind])
            for kind in (WALL, CPU)
        },
        "sections": {
            section.name: {"rounds": results.rounds, "seconds": results.seconds, "floors": results.floors}
            for section, results in played.items()
        },
        "rows": [
            _row(section.name, row, results)
            for section, results in played.items()
            for row in section.rows(bench)
        ],
        "failures": [
            {"subject": subject, "section": section.name, "reason": reason}
            for section, results in played.items()
            for subject, reason in results.failures.items()
        ],
    }


def _row(section: str, row: Row, results: Results) -> dict:
    """A subject that failed a section has no value in its rows. If it is ours, their targets are missed."""
    samples = {
        name: found for name, found in results.samples[row.figure].items() if name not in results.failures
    }
    values = {name: row.summary(found) for name, found in samples.items()}
    floor = row.floor and median(results.floors[row.floor])

    def holds(target):
        return OURS not in results.failures and target.holds(values | {"floor": floor})

    return {
        "section": section,
        "figure": row.figure,
        "label": row.label,
        "unit": row.unit,
        "values": values,
        "floors": {name: value / floor for name, value in values.items() if floor},
        "targets": {target.text: holds(target) for target in row.targets},
        "failed": list(results.failures),
        "samples": samples,
    }


def markdown(report: dict) -> str:
    subjects, floor = report["subjects"], {kind: UNITS["s"](value) for kind, value in report["floor"].items()}
    table = [
        ["Measure", *subjects.values(), "Target"],
        ["---"] * (len(subjects) + 2),
        ["The floor: `python -I -S -c pass`", f"{floor[WALL]}; {floor[CPU]} of CPU", *[""] * len(subjects)],
    ]
    for row in report["rows"]:
        targets = "; ".join(f"{text}: {VERDICTS[met]}" for text, met in row["targets"].items())
        table.append([row["label"], *(_cell(row, name) for name in subjects), targets])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["| " + " | ".join(map(str.ljust, cells, widths)) + " |" for cells in table]
    rounds = (
        f"{name} {took['rounds']} in {took['seconds']:.0f} s" for name, took in report["sections"].items()
    )
    facts = report["machine"] | {"Rounds": ", ".join(rounds)}
    lines += ["", *(f"- {name}: {text}" for name, text in facts.items())]
    lines += [
        "- Failed: {section} of {subject}: {reason}".format(**failure) for failure in report["failures"]
    ]
    return "\n".join(lines)


def _cell(row: dict, subject: str) -> str:
    values = row["values"]
    if subject not in values:
        return "failed" if subject in row["failed"] else ""
    text = UNITS[row["unit"]](values[subject])
    if subject in row["floors"]:
        return f"{text}, {row['floors'][subject]:.1f} × floor"
    if row["unit"] == "s" and subject != OURS and OURS in values:
        return f"{text}, {values[subject] / values[OURS]:.1f} × ours"
    return text
