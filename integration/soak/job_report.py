"""The rule of reports: with JobReport, a job's output ends with one report, which has its true result."""

import re
from pathlib import Path

from .plan import ALLOC, CRANED, RUN

FIRST_LINE = re.compile(r"^csupervisor: job \d+ ended (\w+), exit (\d+)", re.MULTILINE)
OTHER_LINES = re.compile(r".*\ncsupervisor: +time: .*\ncsupervisor: +CPU: .*\ncsupervisor: +memory: .*\n")


def _is_due(trial):
    """Whether the job got so far, and its supervisor lived to write it."""
    plan, find = trial.plan, trial.witness.find
    if plan.door == CRANED:
        is_a_script = plan.steps[0].batch and 1 not in trial.container_steps
        return is_a_script and find("begin", "task", 1) and 1 not in trial.victims
    return find("begin", "task" if plan.door == RUN else "command") and not trial.crashed


def _output(trial):
    """Where a report would be: on the stderr of `alloc`, or else in the first task's file."""
    if trial.plan.door == ALLOC:
        return trial.texts["stderr"]
    path = Path(trial.output(trial.plan.steps[0]).replace("%t", "0"))
    return path.read_text(errors="replace") if path.is_file() else ""


def wrong_reports(trial):
    if trial.scene.stuck:
        return
    output = _output(trial)
    reports = list(FIRST_LINE.finditer(output))
    if len(reports) > trial.plan.settings.job_report:
        yield f"the output has {len(reports)} reports"
    elif not (trial.plan.settings.job_report and _is_due(trial)):
        return
    elif not reports:
        yield f"the output has no report: {output[-300:]!r}"
    else:
        yield from _faults_of(trial, reports[0], output[reports[0].end() :])


def _faults_of(trial, report, rest):
    # What `alloc` says of its Epilog comes later on the same stderr.
    if not (OTHER_LINES.match if trial.plan.door == ALLOC else OTHER_LINES.fullmatch)(rest):
        yield f"the output does not end with the report: {rest[-300:]!r}"
    if trial.plan.door == CRANED:
        said, true = report[1], trial.results.get(1, [None])[0]
    else:
        said, true = int(report[2]), trial.results[0]
    if said != true:
        yield f"the report says {said}, and the job ended with {true}"
