"""A short soak, and proof that it notices each of its checks being broken."""

import itertools
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from .soak.draw import draw
from .soak.plan import CRANED, MEMORY, PROLOGS, RUN, TASK_EPILOGS, TIMED_KINDS

ROOT = Path(__file__).parents[1]
DRAINS = "the rule of drains"


def soak(*arguments):
    argv = [sys.executable, "-m", "integration.soak", *map(str, arguments)]
    return subprocess.run(argv, cwd=ROOT, capture_output=True, text=True, timeout=600)


def test_a_short_soak_breaks_no_promise(users_can_run_it):
    done = soak("--seed", 0, "--jobs", 60, "--seconds", 20)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"^[1-9]\d* jobs in \d+ s; 0 had a violation$", done.stdout, re.MULTILINE)


def first_seed(door, fault, suits, hostility=None):
    """Of a quick job that suits."""
    for plan in map(draw, itertools.count()):
        kinds = {script.kind for script in plan.scripts} | {step.kind for step in plan.steps}
        quick = kinds.isdisjoint({*TIMED_KINDS, "overstay"})
        fits = (plan.door, plan.fault and plan.fault.kind, plan.hostility) == (door, fault, hostility)
        if quick and fits and not plan.pod and suits(plan):
            return plan.seed


def sabotaged(directory, module, code):
    """A copy of the product, with `code` added to the end of one module. Returns its executable."""
    for package in ("csupervisor", "cgroup"):
        shutil.copytree(ROOT / package, directory / package)
    with (directory / "csupervisor" / module).open("a") as file:
        file.write(f"\n{code}\n")
    program = directory / "sabotaged"
    program.write_text(f"#!{sys.executable}\nfrom csupervisor.cli import main\nmain()\n")
    program.chmod(0o755)
    return program


def reaches(*kinds):
    return lambda plan: plan.steps[0].kind in kinds and not plan.any_fails(*PROLOGS, task=0)


def only_a_task_prolog_fails(plan):
    failing = {script.hook for script in plan.scripts if script.fails(0)}
    return failing == {"TaskProlog"} and plan.steps[0].kind == "exit"


def check_caught(directory, seed, check, module, code, words):
    assert (honest := soak("--seed", seed, "--jobs", 1)).returncode == 0, honest.stdout + honest.stderr
    done = soak("--seed", seed, "--jobs", 1, "--supervisor", sabotaged(directory, module, code))
    assert done.returncode == 1, done.stdout + done.stderr
    assert re.search(rf"^VIOLATION of {check}, seed {seed}: .*{words}", done.stdout, re.MULTILINE)


@pytest.mark.native
@pytest.mark.parametrize("door", [RUN, CRANED])
@pytest.mark.parametrize(
    ("promise", "suits", "module", "code", "words"),
    [
        pytest.param(
            1,
            only_a_task_prolog_fails,
            "engine/hooks.py",
            "Failure.__bool__ = lambda _: False",
            "had not succeeded",
            id="a failed prolog is ignored",
        ),
        pytest.param(
            2,
            lambda plan: reaches("exit")(plan) and plan.of(*TASK_EPILOGS),
            "engine/hooks.py",
            "_run = Runner.run\n"
            "Runner.run = lambda self, all, *a: _run(self, [s for s in all if TRAITS[s.hook].is_prolog], *a)",
            "was owed and never ran",
            id="epilogs are skipped",
        ),
        pytest.param(
            3,
            reaches("signal"),
            "rules/outcome.py",
            "natural = lambda *_, **__: SUCCESS",
            "true would be",
            id="every task succeeds",
        ),
        pytest.param(
            4,
            reaches("orphan"),
            "procs/scopes.py",
            "async def _nothing(_): return ''\nCgroupScope.destroy = _nothing",
            r"process \d+",
            id="nothing is cleared up",
        ),
        pytest.param(
            5,
            reaches("exit"),
            "procs/launch.py",
            "_drop = _drop_privileges\n_drop_privileges = lambda l, *a: _drop(l._replace(user=None), *a)",
            r"task ran with uids \[0\]",
            id="tasks stay root",
        ),
    ],
)
def test_the_soak_catches_a_broken_promise(tmp_path, door, promise, suits, module, code, words):
    check_caught(tmp_path, first_seed(door, None, suits), f"promise {promise}", module, code, words)


@pytest.mark.native
def test_the_soak_catches_a_recovery_that_forgets_the_epilog(tmp_path):
    seed = first_seed(RUN, "kill-run", lambda plan: reaches("wait")(plan) and plan.of("Epilog"))
    forget = (
        "_get = Ledger.get\nLedger.get = lambda it, key, t: None if key is Hook.EPILOG else _get(it, key, t)"
    )
    check_caught(tmp_path, seed, "promise 2", "engine/recovery.py", forget, "Epilog.0 was owed and never ran")


@pytest.mark.native
def test_the_soak_catches_a_drain_for_the_jobs_own_limits(tmp_path):
    def suits(plan):
        return [script.kind for script in plan.of("Prolog")] == ["greedy"] and not plan.any_fails("Epilog")

    seed, blame = first_seed(CRANED, None, suits, MEMORY), "_excuse = lambda *_: None"
    check_caught(tmp_path, seed, DRAINS, "rules/verdict.py", blame, "no such script really failed")


@pytest.mark.native
def test_the_soak_catches_a_drain_that_is_given_up_at_a_refusal(tmp_path):
    seed = first_seed(CRANED, None, lambda plan: 0 < plan.node_down < 0.3 and plan.any_fails("Epilog"))
    give_up = "_call = Cranectld._call\nasync def _once(*a): return await _call(*a) or True\nCranectld._call = _once"
    check_caught(tmp_path, seed, DRAINS, "craned/wire/ctld.py", give_up, "the node was not drained")
