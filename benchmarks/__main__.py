"""The command line. Exits 1 if a sample failed; a missed target is only reported."""

import argparse
import json
import os
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from integration.standins import CSUPERVISOR

from . import machine, report, slurm
from .hooks import Failure, Hooks
from .rounds import play
from .section import BASELINE, OURS, PEER, PIP, SLURM, Bench
from .sections import SECTIONS

BUILD = Path(__file__).parents[1] / "build"  # a private node shares the repository with the machine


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
        description="Measures csupervisor. The modules of benchmarks/sections define each span.",
        allow_abbrev=False,
    )
    names = [section.name for section in SECTIONS]
    add, number = parser.add_argument, {"type": positive, "metavar": "N"}
    add("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(names)} (default: all)")
    add("--rounds", **number, help="of every section (default: each has its own, from 1 to 20)")
    add("--tasks", **number, default=100, help="of a wide step (default: %(default)s)")
    add("--jobs", **number, default=200, help="of a burst (default: %(default)s)")
    add("--idle-seconds", **number, default=3, help="to count wake-ups (default: %(default)s)")
    add("--baseline", metavar="COMMIT", help="install this commit too, and measure it beside the tree")
    add("--peer", type=executable, metavar="PATH", help="another csupervisor binary to measure")
    add("--packages", action="store_true", help="measure the tree as the deb installs it, beside pip's copy")
    add(
        "--crane",
        type=Path,
        metavar="PREFIX",
        help="where CraneSched is installed, for `cluster`",
    )
    add("--no-slurm", action="store_true", help="leave Slurm out even if it is installed")
    add("--json", action="store_true", help="print JSON, with every sample")
    # What run.sh has installed.
    add("--program", type=executable, default=CSUPERVISOR, help=argparse.SUPPRESS)
    add("--packaged-program", type=executable, help=argparse.SUPPRESS)
    add("--baseline-program", type=executable, help=argparse.SUPPRESS)
    options = parser.parse_intermixed_args()
    if unknown := set(options.sections) - set(names):
        parser.error(f"no section is named {min(unknown)}; choose from {', '.join(names)}")
    if bool(options.baseline) != bool(options.baseline_program):
        parser.error("--baseline needs benchmarks/run.sh, which installs it")
    if options.packages != bool(options.packaged_program):
        parser.error("--packages needs benchmarks/run.sh, which builds them")
    if options.crane:
        options.crane = options.crane.resolve()
    elif any(section.needs_crane and section.name in options.sections for section in SECTIONS):
        parser.error("a real cluster needs --crane, or `make bench CRANE=PREFIX`")
    if not os.path.exists("/run/private-node"):
        parser.error("this runs only inside integration/private-node.sh")
    return options


def main() -> int:
    options = parse()
    os.umask(0o022)
    sections = [section for section in SECTIONS if section.name in options.sections or not options.sections]
    sections = [section for section in sections if options.crane or not section.needs_crane]
    python = str(Path(options.program).with_name("python"))
    facts = machine.describe(python)
    programs = {OURS: options.program, BASELINE: options.baseline_program, PEER: options.peer}
    titles = {OURS: "csupervisor", BASELINE: options.baseline, PEER: options.peer and "Peer", SLURM: None}
    if options.packages:
        programs |= {OURS: options.packaged_program, PIP: options.program}
        titles = {OURS: None, PIP: None} | titles | {OURS: "The packages", PIP: "pip's copy"}
        facts["pip's copy, and the floor"] = facts["Ours"]
        facts["Ours"] = machine.versions(
            Path(options.packaged_program).parents[1] / "lib/csupervisor/bin/python3"
        )
    if options.peer:
        facts["Peer"] = options.peer

    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench.", dir="/tmp")))
        directory.chmod(0o755)
        BUILD.mkdir(exist_ok=True)
        disk = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="state.", dir=BUILD)))
        facts["Disk"] = machine.file_system(disk)
        sizes = (options.tasks, options.jobs, options.idle_seconds)
        bench = Bench(directory, Hooks(directory), *sizes, disk, options.crane)
        if not slurm.installed():
            facts["Slurm"] = "not installed (Debian's slurm-wlm)"
        elif not options.no_slurm and any(section.slurm for section in sections):
            cluster = stack.enter_context(slurm.Slurm(bench.hooks, directory).cluster())
            titles[SLURM], facts["Slurm"] = "Slurm", cluster.version()
        played = {}
        for section in sections:
            samplers = {
                subject: partial(section.supervisor, bench, program)
                for subject, program in programs.items()
                if program and (section.baseline or subject != BASELINE)
            }
            if titles[SLURM] and section.slurm:
                samplers[SLURM] = partial(section.slurm, bench, cluster)
            played[section] = play(section.name, samplers, options.rounds or section.rounds, python)

    found = report.build(played, bench, {subject: title for subject, title in titles.items() if title}, facts)
    print(json.dumps(found, indent=1) if options.json else report.markdown(found))
    return 1 if found["failures"] else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Failure as error:
        sys.exit(f"bench: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
