"""Play random jobs with random faults, and check the five promises and the soak's rules after each.

Job k has the seed SEED + k, so `--seed N --jobs 1 -v` replays one. Inside private-node.sh the jobs run on
that node, one at a time. Outside, they are shared among private nodes that are started for them.
The exit status is 0 if there was no violation, 1 if there was one, and 2 if the soak could not finish.
"""

import argparse
import json
import os
import queue
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from pathlib import Path

from . import STATE, figures

ROOT = Path(__file__).parents[2]
IN_A_NODE = os.path.exists("/run/private-node")


def parse():
    parser = argparse.ArgumentParser(
        "python -m integration.soak",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--jobs", type=int, default=100, metavar="N", help="how many jobs (default: 100)")
    add("--seed", type=int, default=random.randrange(10**9), help="of the first job (default: random)")
    add("--seconds", type=float, default=float("inf"), metavar="S", help="start no job after this long")
    add("--nodes", type=int, default=1, metavar="N", help="private nodes side by side (default: 1)")
    add("--fail-fast", action="store_true", help="start no job after a violation")
    add("--supervisor", default=Path(sys.executable).with_name("csupervisor"), metavar="PROGRAM")
    add(
        "-v",
        "--verbose",
        action="store_true",
        help="print every job's plan and evidence, not only a bad one's",
    )
    add("--serve", action="store_true", help=argparse.SUPPRESS)  # seeds on stdin, outcomes on stdout
    options = parser.parse_args()
    if options.jobs < 1 or options.nodes < 1:
        parser.error("--jobs and --nodes must be positive")
    if IN_A_NODE and options.nodes > 1:
        parser.error("private nodes do not nest; for --nodes, run this outside private-node.sh")
    return options


def become_craned():
    """A companion finds the state directory in the environment that its parent was started with."""
    if os.environ.get("CSUPERVISOR_STATE_DIR") != str(STATE):
        os.execve(sys.executable, sys.orig_argv, os.environ | {"CSUPERVISOR_STATE_DIR": str(STATE)})


def play_here(seeds, supervisor):
    from ..standins import processes
    from .worker import play

    if template := processes.template():  # an earlier test's, on this private node
        processes.end(template)
    for number in (signal.SIGHUP, signal.SIGINT):  # under nohup, cancels would inherit "ignore"
        signal.signal(number, signal.default_int_handler)
    return (play(seed, supervisor) for seed in seeds)


def play_on_nodes(seeds, options):
    argv = [ROOT / "integration/private-node.sh", sys.executable, "-m", "integration.soak", "--serve"]
    argv += ["--supervisor", os.path.abspath(options.supervisor)]
    outcomes, taking = queue.Queue(), threading.Lock()

    def feed(node):
        try:
            while True:
                with taking:
                    if (seed := next(seeds, None)) is None:
                        return
                print(seed, file=node.stdin, flush=True)
                outcomes.put(json.loads(node.stdout.readline()))
        except (OSError, ValueError):
            outcomes.put(RuntimeError(f"a node was lost at seed {seed}"))
        finally:
            outcomes.put(None)

    with ExitStack() as stack:
        for _ in range(options.nodes):
            node = subprocess.Popen(argv, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            stack.callback(node.wait)
            stack.callback(node.terminate)
            threading.Thread(target=feed, args=[node], daemon=True).start()
        for _ in range(options.nodes):
            for outcome in iter(outcomes.get, None):
                if isinstance(outcome, Exception):
                    raise outcome
                yield outcome


def summarise(counts, broken, jobs, seconds):
    bad = len(set().union(*broken.values()))
    print(figures.table(counts, jobs, seconds, bad))
    for check, seeds in sorted(broken.items()):
        print(f"These seeds broke {check}: {', '.join(map(str, sorted(seeds)))}")
    print(f"{jobs} jobs in {seconds:.0f} s; {bad} had a violation")


def main():
    options = parse()
    if IN_A_NODE:
        become_craned()
    if options.serve:
        for outcome in play_here(map(int, sys.stdin), options.supervisor):
            print(json.dumps(outcome), flush=True)
        return 0
    began, counts, broken, jobs = time.monotonic(), Counter(), defaultdict(set), 0

    def seeds():
        for seed in range(options.seed, options.seed + options.jobs):
            if (options.fail_fast and broken) or (jobs and time.monotonic() - began > options.seconds):
                return
            yield seed

    print(f"Seed {options.seed}", flush=True)
    try:
        for outcome in (
            play_here(seeds(), options.supervisor) if IN_A_NODE else play_on_nodes(seeds(), options)
        ):
            jobs += 1
            counts.update(outcome["counts"])
            for check, text in outcome["violations"]:
                broken[check].add(outcome["seed"])
                print(f"VIOLATION of {check}, seed {outcome['seed']}: {text}")
            if outcome["violations"] or options.verbose:
                print(outcome["story"], end="\n\n", flush=True)
            if jobs % max(10, options.jobs // 20) == 0:
                print(f"{jobs} jobs, {time.monotonic() - began:.0f} s", flush=True)
    except (RuntimeError, KeyboardInterrupt) as error:
        print(f"soak: not finished: {str(error) or 'interrupted'}", file=sys.stderr)
        return 2
    finally:
        summarise(counts, broken, jobs, time.monotonic() - began)
    return 1 if broken else 0


if __name__ == "__main__":
    sys.exit(main())
