"""`csupervisor check`: what would run, and what is wrong with it. Runs no hook."""

import math
import os
import re
import stat
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from shlex import quote
from typing import Any

from ..config import document as siteconfig
from ..config.companions import NAMES, directory, expanded, is_companion, read_head
from ..config.hooks import HOOK_KEYS, Config, Finding, Flag, interpret
from ..rules.header import parse_header, rule_lines
from ..rules.hooks import NODE_HOOKS, ROOT_HOOKS, TRAITS, Header, Hook, Script, misplaced, policy
from ..rules.text import printable
from . import cluster
from .inspection import inspect
from .output import Cell, emit, emit_json, paint, table


def check(arguments: Namespace, env: Mapping[str, str]) -> int:
    path = siteconfig.chosen_path(arguments.config, env)
    name = path or siteconfig.DEFAULT_PATH
    try:
        document = siteconfig.load(path)
        config = interpret(document)
        scripts = [pair for hook in HOOK_KEYS for pair in config.scripts(hook)]
        rows = [_describe(script, run_by, config) for script, run_by in scripts]
        findings = [*config.findings, *_exposed(config), *_order(config), *_companions(config)]
        findings += cluster.faults(document)
        findings.sort(key=lambda finding: finding.line or 0)
        for script, run_by in dict.fromkeys(scripts):
            findings += [*inspect(script, run_by, config), *_rules(script, run_by, config)]
    except siteconfig.Unreadable as problem:
        rows, findings = [], [Finding("error", name, problem.line, problem.fault, problem.fix)]
    findings = sorted(dict.fromkeys(findings), key=lambda finding: finding.severity)
    failed = any(arguments.strict or finding.severity == "error" for finding in findings)
    if arguments.json:
        listed = [{key: value for key, value in f._asdict().items() if key != "in_run"} for f in findings]
        emit_json({"config": name, "ok": not failed, "hooks": rows, "findings": listed})
    else:
        _print(name, rows, findings)
    return int(failed)


def _describe(script: Script, run_by: str, config: Config) -> dict[str, Any]:
    hook, rules = script.hook, policy(script, parse_header(read_head(script.path)))
    in_job = config.runs_in_job(hook) and not (rules.outside_job and run_by == "csupervisor")
    of_task = TRAITS[hook].fails == "task"
    user = "root" if hook in (Hook.PROLOG, Hook.EPILOG) else f"{run_by}'s"
    return {
        "hook": hook,
        "script": script.path,
        "user": "job's" if of_task else user,
        "cgroup": "task" if of_task else "job" if in_job else "outside",
        "timeout": int(rules.timeout) if rules.timeout == int(rules.timeout) else rules.timeout,
        "on_failure": "drain" if rules.drains else "fail" if rules.fails else "warn",
        "effect": rules.effect(hook),
        "run_by": run_by,
    }


def _rules(script: Script, run_by: str, config: Config) -> Iterator[Finding]:
    head = read_head(script.path)
    header, first = parse_header(head), next(iter(rule_lines(head)), None)
    warning = partial(Finding, "warning", script.path, first)
    for line, fault in header.faults:
        fix = "write `#CHOOK --timeout SECONDS --on-failure warn|fail|drain`, or add --outside-job or --directives"
        yield Finding("error", script.path, line, f"#CHOOK {fault}", fix)
    for fault in misplaced(script, header):
        yield Finding("error", script.path, first, f"#CHOOK {fault}", "remove it")
    prologs = (prolog.path for prolog, _ in config.scripts(Hook.PROLOG)) if header.directives else ()
    if header.directives and script.hook in ROOT_HOOKS and script.path not in prologs:
        yield warning("#CHOOK --directives works only in a Prolog", "remove it")
    if header._replace(faults=()) != Header() and run_by != "csupervisor":
        fix = "rely on it only under `csupervisor run`"
        if run_by == "craned":
            fix = f"run it through {NAMES[script.hook]}, or set PrologFlags: RunInJob"
        yield warning(f"in a cluster {run_by} runs {script.hook} and ignores #CHOOK", fix)
    elif script.hook is Hook.EPILOG and header.on_failure == "fail":
        message = "in a cluster an Epilog cannot fail its job, so `fail` only spares the node"
        yield warning(message, "write warn or drain")
    if header.on_failure == "drain" and script.hook not in ROOT_HOOKS:
        message = f"{script.hook} runs as the job's user, so any user can make it fail and drain the node"
        yield warning(message, "write fail, or make the test in the Prolog")


def _companions(config: Config) -> Iterator[Finding]:
    for hook in NODE_HOOKS:
        for companion in filter(is_companion, config.hooks.scripts(hook)):
            line, scripts = config.lines[hook], expanded([companion], config.path)
            if not scripts:
                message = f"{hook}: {NAMES[hook]} finds no script in {directory(hook, config.path)}"
                yield Finding("warning", config.path, line, message, "put the scripts there")
            if Flag.RUN_IN_JOB not in config.flags:  # or nobody executes it
                yield from inspect(companion, "craned", config)
                yield from _craneds_timeout(companion, scripts, config)


def _craneds_timeout(companion: Script, scripts: Sequence[Script], config: Config) -> Iterator[Finding]:
    hook = companion.hook
    total = sum(policy(one, parse_header(read_head(one.path))).timeout or math.inf for one in scripts)
    if total > companion.timeout > 0:
        key = "PrologEpilogTimeout" if config.hooks.both_timeout else f"{hook}Timeout"
        own = "have no limit" if total == math.inf else f"may take {total:g} s"
        message = f"craned waits {companion.timeout:g} s for the whole {hook}, but its scripts {own}"
        fix = f"give each script a `#CHOOK --timeout`, and make {key} at least their sum"
        yield Finding("warning", config.path, config.lines.get(key, config.lines[hook]), message, fix)


def _exposed(config: Config) -> Iterator[Finding]:
    if any(config.hooks.paths[hook] for hook in ROOT_HOOKS):
        mode = os.stat(config.path).st_mode
        if stat.S_ISREG(mode) and mode & stat.S_IWOTH:
            message = "it names what root runs, but is writable by others"
            yield Finding("error", config.path, None, message, f"chmod o-w {quote(config.path)}")


def _order(config: Config) -> Iterator[Finding]:
    """Find scripts that are listed twice, and names that are numbered as if they sorted by number."""
    for hook in HOOK_KEYS:
        paths = [script.path for script, _ in config.scripts(hook)]
        warning = partial(Finding, "warning", config.path, config.lines.get(hook))
        for path, count in Counter(paths).items():
            if count > 1:
                yield warning(f"{hook}: {path} runs {count} times", "list it once")
        numbered = [m for path in paths if (m := re.fullmatch(r"(.*/[^/0-9]*)([0-9]{1,9})[^/]*", path))]
        for earlier, later in pairwise(numbered):
            if earlier[1] == later[1] and int(earlier[2]) < int(later[2]):
                a, b = os.path.basename(earlier[0]), os.path.basename(later[0])
                message = f"{hook}: {a} runs before {b}, since names sort as text, highest first"
                yield warning(message, "pad the numbers with zeros")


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
        emit(f"{label}: {printable(f'{finding.place}: {finding.message}')}")
        emit(f"    fix: {printable(finding.fix)}")
    errors = sum(finding.severity == "error" for finding in findings)
    counts = {"script": len(hooks), "error": errors, "warning": len(findings) - errors}
    summary = ", ".join(f"{count} {word}{'' if count == 1 else 's'}" for word, count in counts.items())
    emit(f"{printable(path)}{'' if os.path.exists(path) else ' (absent)'}: {summary}")
