"""The command line of the local door. Flags that crun has are spelled and parsed as crun's."""

import argparse
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

from .. import __version__
from ..local.request import MAX_CPUS, MAX_GPUS, MAX_MEMORY, MAX_SECONDS, Request
from ..procs import inheritance
from ..rules.errors import Problem
from ..rules.outcome import EXIT_FAILURE
from ..rules.patterns import check_widths
from ..rules.spec import MAX_TASKS
from ..rules.text import printable

MAX_ID = 2**32 - 1
Invalid = argparse.ArgumentTypeError
_UNITS = {"B": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "": 1 << 20}


def whole_number(most: int, least: int = 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (re.fullmatch("[0-9]{1,20}", text) and least <= int(text) <= most):
            raise Invalid(f"'{text}' is not a whole number from {least} to the limit of {most}")
        return int(text)

    return parse


def cpus(text: str) -> float:
    try:
        if 0 < float(text) <= MAX_CPUS:
            return float(text)
    except ValueError:
        pass
    raise Invalid(f"'{text}' is not a number of CPUs above 0 and up to {MAX_CPUS}")


def memory(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,20}\.?[0-9]*)([KkMmGgB]?)", text)
    if not match or not 1 <= (size := float(match[1]) * _UNITS[match[2].upper()]) <= MAX_MEMORY:
        raise Invalid(f"'{text}' is not a size such as 512M or 2G (units B, K, M, G; M by default)")
    return int(size)


def duration(text: str) -> int:
    if match := re.fullmatch(r"(?:([0-9]{1,10})-)?([0-9]{1,10}):([0-9]{1,10}):([0-9]{1,10})", text):
        days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
        if 0 < (total := ((days * 24 + hours) * 60 + minutes) * 60 + seconds) <= MAX_SECONDS:
            return total
    form = "[DAYS-]HOURS:MINUTES:SECONDS, such as 0:10:00"
    raise Invalid(f"'{text}' is not a time above zero in the form {form}")


def moment(text: str) -> float:
    if match := re.fullmatch("([0-9]{1,10})([smhd])", text):
        return time.time() - int(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text).timestamp()
    raise Invalid(f"'{text}' is neither a time such as 2026-03-01 or 2026-03-01T14:30, nor an age such as 2h")


def gres(text: str) -> str:
    match = re.fullmatch(r"gpu(?::[^:,]+)?:([0-9]{1,20})", text)
    if text and not (match and 1 <= int(match[1]) <= MAX_GPUS):
        raise Invalid(f"'{text}' is not gpu:N or gpu:TYPE:N, with N from 1 to the limit of {MAX_GPUS}")
    return text


def pattern(text: str) -> str:
    try:
        check_widths(text)
    except Problem as problem:
        raise Invalid(str(problem)) from problem
    return text


def reason(text: str) -> str:
    if not text.strip():
        raise Invalid("it is empty")
    return printable(text)


class Parser(argparse.ArgumentParser):
    def __init__(self, *, examples: Sequence[str] = (), **options: Any) -> None:
        super().__init__(**options)
        self.examples = [f"csupervisor {example}" for example in examples]

    def format_help(self) -> str:
        return "\n  ".join([f"{super().format_help()}\nexamples:", *self.examples]) + "\n"

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)}\nTry '{self.prog} --help'.\n")


def _config(parser: Parser) -> None:
    text = "config file (default: $CSUPERVISOR_CONFIG, else /etc/crane/config.yaml)"
    parser.add_argument("-C", "--config", metavar="FILE", default="", help=text)


def _state(parser: Parser) -> None:
    text = "where node state and records are kept (default: $CSUPERVISOR_STATE_DIR, else a standard place)"
    parser.add_argument("--state-dir", metavar="DIR", default="", help=text)


def _json(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def _job(parser: Parser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND [ARG...]"
    add = parser.add_argument
    _config(parser)
    add("-n", "--ntasks", type=whole_number(MAX_TASKS), metavar="N", help="number of tasks (default: 1)")
    add("-c", "--cpus-per-task", type=cpus, metavar="CPUS", help="CPU quota of each task; may be a fraction")
    add("--mem", type=memory, metavar="SIZE", help="memory limit, such as 512M or 2G")
    add("-t", "--time", type=duration, metavar="[D-]H:M:S", help="time limit")
    add("-J", "--job-name", default="", metavar="NAME", help="default: the command's name")
    add("-A", "--account", default="", metavar="NAME", help="told to hooks and tasks")
    add("-p", "--partition", default="", metavar="NAME", help="told to hooks and tasks")
    add("-q", "--qos", default="", metavar="NAME", help="told to hooks and tasks")
    add("--comment", default="", metavar="TEXT", help="told to hooks")
    gpus = "GPUs of this node in the config, or else pretended ones"
    add("--gres", type=gres, default="", metavar="gpu:N", help=gpus)
    add("--array", type=whole_number(MAX_ID, 0), metavar="INDEX", help="run as this task of a job array")
    add("-D", "--chdir", default="", metavar="DIR", help="working directory of the tasks")
    streams = "all (default), none, a task id, or a file pattern such as out-%%j-%%t.txt"
    add("-o", "--output", type=pattern, default="", metavar="WHERE", help=f"stdout: {streams}")
    add("-e", "--err", type=pattern, default="", metavar="WHERE", help="stderr, likewise")
    add("--prolog", default="", metavar="SCRIPT", help="run in place of CrunProlog")
    add("--epilog", default="", metavar="SCRIPT", help="run in place of CrunEpilog")
    add("--task-prolog", default="", metavar="SCRIPT", help="run after TaskProlog")
    add("--task-epilog", default="", metavar="SCRIPT", help="run before TaskEpilog")
    add("--mpi", choices=["pmix"], default="", help="start the tasks as the ranks of an MPI program")
    add("--user", default="", metavar="NAME", help="the job's user (root only)")
    add("--job-id", type=whole_number(MAX_ID), metavar="ID", help="default: from 4000000001 up")
    _state(parser)
    add("--cgroup-root", default="", metavar="CGROUP", help="make cgroups beneath this (default: our own)")
    trial = f"drain nothing and keep no record; exit {EXIT_FAILURE} if any hook fails"
    add("--trial", action="store_const", const=True, help=trial)
    add("-v", "--verbose", action="store_true", help="print each hook and task as it starts and ends")
    add("argv", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _check(parser: Parser) -> None:
    _config(parser)
    parser.add_argument("--strict", action="store_true", help="fail on warnings too")
    _json(parser)


def _show(parser: Parser) -> None:
    which = parser.add_mutually_exclusive_group()
    which.add_argument("job", nargs="?", type=whole_number(MAX_ID), metavar="JOB", help="default: the last")
    which.add_argument("--list", action="store_true", help="list recent jobs")
    add = parser.add_argument_group("with --list").add_argument
    add("--failed", action="store_true", help="only jobs that did not complete, or that drained the node")
    add("--user", metavar="NAME", help="only this user's jobs")
    add("--since", type=moment, metavar="TIME", help="only jobs started since: 2026-03-01T14:30, 30m, 2h, 7d")
    add("--limit", type=whole_number(MAX_ID), metavar="N", help="the last N that match (default: 50)")
    _json(parser)
    _state(parser)


def _stat(parser: Parser) -> None:
    parser.add_argument("job", nargs="?", type=whole_number(MAX_ID), metavar="JOB", help="default: all")
    _json(parser)
    text = "only the jobs that have this state directory (default: $CSUPERVISOR_STATE_DIR, else any)"
    parser.add_argument("--state-dir", metavar="DIR", default="", help=text)


def _node(parser: Parser) -> None:
    parser.add_argument("action", nargs="?", choices=["drain", "resume"], help="default: show the state")
    parser.add_argument("--reason", type=reason, metavar="TEXT", help="why it is drained")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--cluster", action="store_true", help="drain or resume this host at cranectld")
    which.add_argument("--local", action="store_true", help="drain or resume only for `run` and `alloc`")
    _json(parser)
    _state(parser)


COMMANDS: dict[str, tuple[str, Callable[[Parser], None]]] = {
    "run": ("run COMMAND as a job with all its hooks; inside alloc, as a step", _job),
    "alloc": ("hold an allocation while COMMAND runs; each `run` in it is a step", _job),
    "check": ("show the configured hooks and what is wrong with them; runs no hook", _check),
    "stat": ("show running jobs: their steps, processes and use, and what they wait for", _stat),
    "show": ("show a job's timeline, or list jobs", _show),
    "node": ("show this node's state and jobs, or drain or resume it", _node),
    "metrics": ("print this node's counters in Prometheus's text format", _state),
    "recover": ("clean up after killed jobs, and run the epilogs that they missed", _state),
}
EXAMPLES = {
    "run": ["run -v -n 2 -- hostname", "run --trial -C config.yaml -- true"],
    "alloc": ["alloc -- sh -c 'csupervisor run -- hostname; csupervisor run -- date'"],
    "check": ["check --strict -C config.yaml"],
    "stat": ["stat", "stat 42 --json"],
    "show": ["show 42", "show --list --failed --since 2h"],
    "node": ["node", "node drain --cluster --reason 'bad fan'", "node resume --cluster"],
    "metrics": ["metrics >csupervisor.new && mv csupervisor.new csupervisor.prom"],
    "recover": ["recover"],
}


def overview_parser() -> Parser:
    parser = Parser(
        prog="csupervisor",
        description="A job-step supervisor for CraneSched, with the whole Prolog/Epilog system.",
        epilog="craned starts it as: csupervisor --input-fd N --output-fd M",
        examples=["check", "run -v -- true", "show"],
    )
    parser.add_argument("-v", "--version", action="version", version=f"csupervisor {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (summary, _) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser


def command_parser(command: str) -> Parser:
    summary, add_arguments = COMMANDS[command]
    parser = Parser(
        prog=f"csupervisor {command}", description=summary, allow_abbrev=False, examples=EXAMPLES[command]
    )
    add_arguments(parser)
    return parser


def parse(words: list[str]) -> argparse.Namespace:
    if not words or words[0] not in COMMANDS:
        overview = overview_parser()
        overview.parse_args(words)
        overview.error("the command comes first")
    parser, add_arguments = command_parser(words[0]), COMMANDS[words[0]][1]
    arguments = parser.parse_args(words[1:], argparse.Namespace(command=words[0]))
    if add_arguments is _job:
        arguments.argv = tuple(arguments.argv[arguments.argv[:1] == ["--"] :])
        if not arguments.argv:
            parser.error("COMMAND is missing")
    if add_arguments is _node and (arguments.action == "drain") != bool(arguments.reason):
        parser.error("--reason goes with drain, and drain needs it")
    if add_arguments is _node and (arguments.cluster or arguments.local) and not arguments.action:
        parser.error("--cluster and --local go with drain or resume")
    if add_arguments is _show and not arguments.list:
        for name in ("failed", "user", "since", "limit"):
            if getattr(arguments, name) != parser.get_default(name):
                parser.error(f"--{name} goes with --list")
    return arguments


def request(arguments: argparse.Namespace, env: Mapping[str, str]) -> Request:
    try:
        cwd = os.getcwd()
    except OSError as error:
        raise Problem(f"cannot find the current directory: {error.strerror}") from error
    values = {name: value for name, value in vars(arguments).items() if name != "command"}
    for name in ("chdir", "prolog", "epilog", "task_prolog", "task_epilog", "config", "state_dir"):
        if values[name]:
            values[name] = os.path.join(cwd, values[name]).replace("/./", "/")
    return Request(env=env, cwd=cwd, inherited=inheritance.take(), **values)
