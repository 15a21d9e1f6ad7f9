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
from ..config.companions import NAMES, advice, directory, expanded, is_companion
from ..config.hooks import HOOK_KEYS, Config, Finding, Flag, nearest
from ..config.scripts import read_head, why_passed_over
from ..config.settings import interpret_all
from ..rules.header import OPTIONS, parse_header, rule_lines
from ..rules.hooks import NODE_HOOKS, ROOT_HOOKS, TRAITS, Header, Hook, Script, misplaced, policy
from ..rules.text import printable
from . import cluster, settings
from .inspection import inspect
from .output import Cell, emit, emit_json, paint, table


def check(arguments: Namespace, env: Mapping[str, str]) -> int:
    path = siteconfig.chosen_path(arguments.config, env)
    name = path or siteconfig.DEFAULT_PATH
    try:
        document = siteconfig.load(path)
        config = interpret_all(document)
        scripts = [pair for hook in HOOK_KEYS for pair in config.scripts(hook)]
        # Crane's own programs pass over nothing.
        idle = {
            one: why for one, run_by in scripts if run_by == "csupervisor" and (why := why_passed_over(one))
        }
        scripts = [(script, run_by) for script, run_by in scripts if script not in idle]
        rows = [_describe(script, run_by, config) for script, run_by in scripts]
        findings = [*config.findings, *_exposed(config), *_order(config), *_companions(config)]
        findings += [*cluster.faults(document), *settings.faults(config)]
        findings.sort(key=lambda finding: finding.line or 0)
        for script, why in idle.items():
            message = f"{script.hook}: it is passed over, since {why}"
            findings.append(
                Finding("warning", script.path, None, message, "if it is meant to run, chmod +x it")
            )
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
        "on_failure": rules.on_failure,
        "retries": rules.retries,
        "undoes": rules.undoes,
        "effect": rules.effect(hook),
        "run_by": run_by,
    }


def _rules(script: Script, run_by: str, config: Config) -> Iterator[Finding]:
    head = read_head(script.path)
    header, lines = parse_header(head), rule_lines(head)

    def finding(severity: str, word: str, message: str, fix: str) -> Finding:
        """It is on the last line that has `word`, or else on the first that has a rule."""
        having = (number for number, words in lines.items() if word in words)
        return Finding(severity, script.path, max(having, default=min(lines)), message, fix)

    for line, fault in header.faults:
        yield Finding("error", script.path, line, f"#CHOOK {fault}", f"write `#CHOOK` and any of {OPTIONS}")
    # One file may serve as several of root's hooks, with rules for each.
    roles = (
        [one for hook in ROOT_HOOKS for one, _ in config.scripts(hook) if one.path == script.path]
        if lines
        else []
    )
    for option, fault in misplaced(script, header).items():
        if script.hook not in ROOT_HOOKS or all(option in misplaced(role, header) for role in roles):
            is_harmless = option == "--directives" and script.hook in ROOT_HOOKS
            yield finding("warning" if is_harmless else "error", option, f"#CHOOK {fault}", "remove it")
    if undone := policy(script, header).undoes:
        names = {prolog.name for prolog, runner in config.scripts(Hook.PROLOG) if runner == run_by}
        for name in (name for name in undone if name not in names):
            message = f"#CHOOK --undoes '{name}' is not a Prolog script that {run_by} runs, so this Epilog never runs"
            fix = (
                f"did you mean {near}?" if (near := nearest(name, names)) else "give that script's file name"
            )
            yield finding("error", name, message, fix)
    if header._replace(faults=()) != Header() and run_by != "csupervisor":
        fix = advice(script.hook) if run_by == "craned" else "rely on it only under `csupervisor run`"
        yield finding("warning", "", f"in a cluster {run_by} runs {script.hook} and ignores #CHOOK", fix)
    elif script.hook is Hook.EPILOG and header.on_failure == "fail":
        message = "in a cluster an Epilog cannot fail its job, so `fail` only spares the node"
        yield finding("warning", "--on-failure", message, "write warn or drain")
    if policy(script, header).drains and script.hook not in ROOT_HOOKS:
        message = f"{script.hook} runs as the job's user, so any user can make it fail and drain the node"
        yield finding("warning", "--on-failure", message, "write fail, or make the test in the Prolog")


def _companions(config: Config) -> Iterator[Finding]:
    for hook in NODE_HOOKS:
        for companion in filter(is_companion, config.hooks.scripts(hook)):
            line, listed = config.lines[hook], expanded([companion], config.path)
            scripts = [script for script in listed if not why_passed_over(script)]
            if not scripts:
                message = f"{hook}: {NAMES[hook]} finds no script in {directory(hook, config.path)}"
                yield Finding("warning", config.path, line, message, "put the scripts there")
            if Flag.RUN_IN_JOB not in config.flags:  # or nobody executes it
                yield from inspect(companion, "craned", config)
                yield from _craneds_timeout(companion, scripts, config)


def _craneds_timeout(companion: Script, scripts: Sequence[Script], config: Config) -> Iterator[Finding]:
    hook = companion.hook
    total = sum(policy(one, parse_header(read_head(one.path))).longest_seconds for one in scripts)
    if total > companion.timeout > 0:
        key = "PrologEpilogTimeout" if config.hooks.both_timeout else f"{hook}Timeout"
        own = "have no limit" if total == math.inf else f"may take {total:g} s"
        message = f"craned waits {companion.timeout:g} s for the whole {hook}, but its scripts {own}"
        fix = f"give each script a `#CHOOK --timeout`, and make {key} at least their sum, with any retries"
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
        paths = [script.path for script, _ in config.scripts(hook) if not why_passed_over(script)]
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
        retries = f" after {hook['retries'] + 1} runs" if hook["retries"] else ""
        effect = f"{hook['on_failure']}{retries}: {hook['effect']}"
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
