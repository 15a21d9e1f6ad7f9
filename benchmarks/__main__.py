"""The command line. Exits 1 if a sample failed; a missed target is only reported."""

import argparse
import json
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from integration.standins import CSUPERVISOR

from . import machine, report, slurm
from .craned import UnderCraned
from .hooks import Failure, Hooks
from .local import Local, has_run
from .rounds import LONG, QUICK, play, samplers


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def executable(text: str) -> str:
    if not (os.path.isfile(text) and os.access(text, os.X_OK)):
        raise argparse.ArgumentTypeError(f"{text} is not an executable file")
    return os.path.abspath(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="benchmarks/run.sh",
        description="Measures csupervisor. benchmarks/__init__.py defines each span.",
    )
    quick, long = ", ".join(QUICK), ", ".join(LONG)
    add = parser.add_argument
    add("measures", nargs="*", metavar="MEASURE", help=f"any of {quick}, {long} (default: all)")
    add("--rounds", type=positive, default=20, metavar="N", help=f"of {quick} (default: %(default)s)")
    add("--long-rounds", type=positive, metavar="N", help=f"of {long} (default: 3, or --rounds if fewer)")
    add("--tasks", type=positive, default=100, metavar="N", help="of a wide step (default: %(default)s)")
    add(
        "--idle-seconds",
        type=positive,
        default=3,
        metavar="N",
        help="to count wake-ups (default: %(default)s)",
    )
    add("--peer", type=executable, metavar="PATH", help="another csupervisor binary to measure")
    add("--no-slurm", action="store_true", help="leave Slurm out even if it is installed")
    add("--json", action="store_true", help="print JSON, with every sample")
    add("--program", type=executable, default=CSUPERVISOR, help=argparse.SUPPRESS)
    options = parser.parse_intermixed_args()
    if unknown := set(options.measures) - {*QUICK, *LONG}:
        parser.error(f"no measure is named {min(unknown)}; choose from {quick}, {long}")
    if not os.path.exists("/run/private-node"):
        parser.error("this runs only inside integration/private-node.sh")
    return options


def main() -> int:
    options = parse()
    os.umask(0o022)
    long_rounds = options.long_rounds or min(3, options.rounds)
    rounds = {
        name: options.rounds if name in QUICK else long_rounds for name in options.measures or QUICK + LONG
    }
    python = str(Path(options.program).with_name("python"))
    facts = machine.describe(python)

    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench.", dir="/tmp")))
        directory.chmod(0o755)
        hooks = Hooks(directory)

        def supervisor(program):
            local = [Local(program, hooks, options.tasks, directory)] if has_run(program) else []
            return samplers(UnderCraned(program, hooks, options.idle_seconds), *local)

        subjects = {report.OURS: supervisor(options.program)}
        if options.peer:
            subjects[report.PEER], facts["Peer"] = supervisor(options.peer), options.peer
        srun = slurm.Slurm(hooks, options.tasks, options.idle_seconds, directory)
        if not slurm.installed():
            facts["Slurm"] = "not installed (Debian's slurm-wlm)"
        elif not options.no_slurm and rounds.keys() & samplers(srun):
            subjects[report.SLURM] = samplers(stack.enter_context(srun.cluster()))
            facts["Slurm"] = srun.version()
        results = play(subjects, rounds, python)

    facts["Rounds"] = ", ".join(f"{name} {count}" for name, count in rounds.items())
    found = report.build(results, rounds, options.tasks, facts)
    print(json.dumps(found, indent=1) if options.json else report.markdown(found))
    return 1 if results.failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Failure as error:
        sys.exit(f"bench: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
