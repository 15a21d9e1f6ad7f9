"""`csupervisor check`: what would run, and what is wrong with it. Runs nothing."""

import os
import re
from argparse import Namespace
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

from .. import siteconfig
from ..engine.hooks import read_head
from ..errors import Problem
from ..rules.header import parse_header
from ..rules.hooks import TRAITS, Hook, Script, policy
from ..rules.text import printable
from .config import HOOK_KEYS, Config, Finding, Flag, interpret
from .inspection import ROOT_HOOKS, inspect
from .output import Cell, emit, emit_json, paint, table

RUNNERS = {"Crun": "crun", "Cranectld": "cranectld"}


def check(arguments: Namespace, env: Mapping[str, str]) -> int:
    path = siteconfig.chosen_path(arguments.config, env)
    name = path or siteconfig.DEFAULT_PATH
    try:
        config = interpret(siteconfig.load(path))
        scripts = [script for hook in HOOK_KEYS for script in config.hooks.scripts(hook)]
        rows = [_describe(script, config) for script in scripts]
        findings = [*config.findings, *_order(config)]
        findings += [finding for script in scripts for finding in (*inspect(script), *_rules(script, config))]
    except Problem as problem:
        place = re.match(rf"{re.escape(name)}:(?:(\d+):)? ", str(problem))
        line = int(place[1]) if place and place[1] else None
        text = str(problem)[place.end() if place else 0 :]
        rows, findings = [], [Finding("error", name, line, text, "mend the file, or name another with -C")]
    findings = sorted(dict.fromkeys(findings), key=lambda finding: finding.severity)
    failed = any(arguments.strict or finding.severity == "error" for finding in findings)
    if arguments.json:
        listed = [{key: value for key, value in f._asdict().items() if key != "in_run"} for f in findings]
        emit_json({"config": name, "ok": not failed, "hooks": rows, "findings": listed})
    else:
        _print(name, rows, findings)
    return int(failed)


def _runner(hook: Hook, config: Config) -> str:
    """Who runs this hook in a cluster."""
    if hook in (Hook.PROLOG, Hook.EPILOG):
        return "csupervisor" if Flag.RUN_IN_JOB in config.flags else "craned"
    return RUNNERS.get(hook.removesuffix("Prolog").removesuffix("Epilog"), "csupervisor")


def _describe(script: Script, config: Config) -> dict[str, Any]:
    hook, rules = script.hook, policy(script, parse_header(read_head(script.path)))
    in_job = {Hook.PROLOG: Flag.CONTAIN, Hook.EPILOG: Flag.RUN_IN_JOB}.get(hook) in config.flags
    of_task = TRAITS[hook].fails == "task"
    runner = _runner(hook, config)
    return {
        "hook": hook,
        "script": script.path,
        "user": "job's"
        if of_task
        else "root"
        if hook in ROOT_HOOKS and runner != "cranectld"
        else f"{runner}'s",
        "cgroup": "task" if of_task else "job" if in_job else "outside",
        "timeout": int(rules.timeout) if rules.timeout == int(rules.timeout) else rules.timeout,
        "on_failure": "drain" if rules.drains else "fail" if rules.fails else "warn",
        "effect": rules.effect(hook),
        "run_by": runner,
    }


def _rules(script: Script, config: Config) -> Iterator[Finding]:
    head = read_head(script.path)
    header, runner = parse_header(head), _runner(script.hook, config)
    for line, fault in header.faults:
        fix = "write `#CHOOK --timeout SECONDS --on-failure warn|fail|drain`"
        yield Finding("error", script.path, line, f"#CHOOK {fault}", fix)
    lines = [
        number for number, line in enumerate(head.split(b"\n"), 1) if line.lstrip().startswith(b"#CHOOK")
    ]
    in_force = header.timeout is not None or header.on_failure
    if lines and not in_force and not header.faults:
        message = "this #CHOOK line is not read: rules end at the first command"
        yield Finding("warning", script.path, lines[0], message, "move it up, among the first comments")
    if in_force and runner != "csupervisor":
        message = f"in a cluster {runner} runs {script.hook} and ignores #CHOOK"
        fix = "set PrologFlags: RunInJob" if runner == "craned" else "rely on it only under `csupervisor run`"
        yield Finding("warning", script.path, lines[0] if lines else None, message, fix)
    elif script.hook is Hook.EPILOG and header.on_failure == "fail":
        message = "in a cluster an Epilog cannot fail its job, so `fail` only spares the node"
        yield Finding("warning", script.path, lines[0] if lines else None, message, "write warn or drain")


def _order(config: Config) -> Iterator[Finding]:
    """Names that are numbered as if they sorted by number."""
    for hook, paths in config.hooks.paths.items():
        numbered = [match for path in paths if (match := re.fullmatch(r"(.*/)([0-9]{1,9})[^/]*", path))]
        for earlier, later in pairwise(numbered):
            if earlier[1] == later[1] and int(earlier[2]) < int(later[2]):
                a, b = os.path.basename(earlier[0]), os.path.basename(later[0])
                message = f"{hook}: {a} runs before {b}, since names sort as text, highest first"
                yield Finding(
                    "warning", config.path, config.lines[hook], message, "pad the numbers with zeros"
                )


def _print(path: str, hooks: list[dict[str, Any]], findings: list[Finding]) -> None:
    rows: list[list[Cell]] = [["HOOK", "USER", "CGROUP", "TIMEOUT", "ON FAILURE", "SCRIPT"]]
    for hook in hooks:
        timeout = f"{hook['timeout']} s" if hook["timeout"] else "none"
        effect = f"{hook['on_failure']}: {hook['effect']}"
        rows.append([hook["hook"], hook["user"], hook["cgroup"], timeout, effect, hook["script"]])
    if hooks:
        emit(*table(rows), "")
    for finding in findings:
        label = paint(finding.severity, "red" if finding.severity == "error" else "yellow")
        emit(
            f"{label}: {printable(f'{finding.place}: {finding.message}')}",
            f"    fix: {printable(finding.fix)}",
        )
    errors = sum(finding.severity == "error" for finding in findings)
    counts = {"script": len(hooks), "error": errors, "warning": len(findings) - errors}
    summary = ", ".join(f"{count} {word}{'s' * (count != 1)}" for word, count in counts.items())
    emit(f"{printable(path)}{'' if os.path.exists(path) else ' (absent)'}: {summary}")
