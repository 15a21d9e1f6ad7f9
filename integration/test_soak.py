"""A short soak, and proof that it notices each of its checks being broken."""

import itertools
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from .soak.draw import draw
from .soak.plan import (
    CRANED,
    FLAKY,
    FULL,
    HOARD,
    HUNG_SCRIPT,
    MEMORY,
    PIDS,
    PROLOGS,
    REMOVED,
    REPLACED,
    RUN,
    TASK_EPILOGS,
    TIMED_KINDS,
)
from .standins import V2

ROOT = Path(__file__).parents[1]
DRAINS = "the rule of drains"


def soak(*arguments):
    argv = [sys.executable, "-m", "integration.soak", *map(str, arguments)]
    return subprocess.run(argv, cwd=ROOT, capture_output=True, text=True, timeout=600)


def test_a_short_soak_breaks_no_promise(users_can_run_it):
    done = soak("--seed", 0, "--jobs", 60, "--seconds", 20)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"^[1-9]\d* jobs in \d+ s; 0 had a violation$", done.stdout, re.MULTILINE)


def first_seed(door, fault, suits, hostility=None, trouble=None, neighbours=False):
    """Of a quick job that suits."""
    for plan in map(draw, itertools.count()):
        kinds = {script.kind for script in plan.scripts} | {step.kind for step in plan.steps}
        quick = kinds.isdisjoint({*TIMED_KINDS, "overstay"})
        fits = (plan.door, plan.fault and plan.fault.kind, plan.hostility) == (door, fault, hostility)
        fits &= (plan.trouble and plan.trouble.kind, bool(plan.neighbours)) == (trouble, neighbours)
        if quick and fits and not plan.pod and suits(plan):
            return plan.seed


def sabotaged(directory, module, code):
    """A copy of the product, with `code` added to the end of one module. Returns its executable."""
    for package in ("csupervisor", "cgroup"):
        shutil.copytree(ROOT / package, directory / package)
    with (directory / "csupervisor" / module).open("a") as file:
        file.write(f"\n{code}\n")
    (directory / "bin").mkdir()
    program = directory / "bin" / "csupervisor"  # the config knows a companion by its name
    start = f"import sys\nsys.path.insert(0, {str(directory)!r})\nfrom csupervisor.cli import main\nmain()"
    program.write_text(f"#!{sys.executable}\n{start}\n")
    program.chmod(0o755)
    for name in ("csupervisor-prolog", "csupervisor-epilog"):  # these only ask the extern step
        program.with_name(name).symlink_to(Path(sys.executable).with_name(name))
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
            "engine/epilogs.py",
            "async def _nothing(_): pass\nTaskHooks.run_epilogs = _nothing",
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
    forget = "Epilog.reopen = lambda self, _: setattr(self, 'scripts', ())"
    check_caught(tmp_path, seed, "promise 2", "engine/recovery.py", forget, "Epilog.0 was owed and never ran")


@pytest.mark.native
def test_the_soak_catches_a_drain_for_the_jobs_own_limits(tmp_path):
    def suits(plan):
        kinds = [script.kind for script in plan.of("Prolog")]
        return plan.flags and kinds == ["greedy"] and not plan.any_fails("Epilog")

    seed, blame = first_seed(CRANED, None, suits, MEMORY), "_interference = lambda *_: None"
    check_caught(tmp_path, seed, DRAINS, "rules/verdict.py", blame, "no such script really failed")


@pytest.mark.native
def test_the_soak_catches_a_drain_that_is_given_up_at_a_refusal(tmp_path):
    seed = first_seed(CRANED, None, lambda plan: 0 < plan.node_down < 0.3 and plan.any_fails("Epilog"))
    give_up = "_call = Cranectld._call\nasync def _once(*a): return await _call(*a) or True\nCranectld._call = _once"
    check_caught(tmp_path, seed, DRAINS, "craned/wire/ctld.py", give_up, "the node was not drained")


def nothing_else_fails(plan):
    return not any(script.fails(0) for script in plan.scripts if script != plan.troubled_script)


def changes_in_the_script_before(plan):
    moment, script = plan.trouble.moment, plan.troubled_script
    in_time = moment.name == f"{script.hook}.{script.index + 1}" and moment.delay < 0.01
    return in_time and script.hook == "Epilog" and nothing_else_fails(plan)


def has_a_lasting_neighbour(plan):
    lasting = any(not (other.arrives or other.leaves) for other in plan.neighbours)
    return lasting and plan.of("Epilog") and nothing_else_fails(plan)


@pytest.mark.native
@pytest.mark.parametrize(
    ("check", "wanted", "module", "code", "words"),
    [
        pytest.param(
            DRAINS,
            {"suits": lambda plan: plan.chained and any(s.kind == "slow" for s in plan.of("Epilog"))},
            "craned/extern/companions.py",
            "_answer = Companions.answer\n"
            "async def _hurry(*a): await first(asyncio.ensure_future(_answer(*a)), timeout=0.001)\n"
            "Companions.answer = _hurry",
            "released while its Epilog was still to run",
            id="the companion does not wait",
        ),
        pytest.param(
            "the rule of counts",
            {"suits": has_a_lasting_neighbour, "neighbours": True},
            "engine/neighbours.py",
            "_other_users = lambda *_: []",
            "CRANE_NODE_OTHER_JOBS=0",
            id="no other job is counted",
        ),
        pytest.param(
            DRAINS,
            {
                "suits": lambda plan: plan.troubled_script.hook == "TaskProlog" and nothing_else_fails(plan),
                "trouble": HUNG_SCRIPT,
            },
            "rules/verdict.py",
            "unread = lambda script, _: policy(script, Header())",
            "the node was not drained",
            id="a hung script drains nothing",
        ),
        pytest.param(
            "promise 2",
            {
                "suits": lambda plan: plan.of("task-epilog") and plan.of("task-epilog")[0].kind != "ok",
                "trouble": HOARD,
            },
            "rules/verdict.py",
            "beside_leftovers = lambda _, verdict: verdict",
            "cut short and not run again",
            id="an epilog has no run without the leftovers",
        ),
        pytest.param(
            "promise 3",
            {
                "suits": lambda plan: (
                    not plan.trouble.moment
                    and nothing_else_fails(plan)
                    and reaches("exit")(plan)
                    and plan.of("Epilog")
                ),
                "trouble": FULL,
            },
            "store/ledger.py",
            "from contextlib import nullcontext\nLedger.if_possible = lambda _: nullcontext()\n"
            "from .overflow import Overflowing\nOverflowing._make_room = lambda *_: False",
            "true would be",
            id="a full disk fails the job",
        ),
        pytest.param(
            DRAINS,
            {"suits": changes_in_the_script_before, "trouble": REMOVED},
            "config/companions.py",
            "_list = _listing\n_listing = lambda *a: [one._replace(may_go=False) for one in _list(*a)]",
            "no such script really failed",
            id="a removed script drains",
        ),
        pytest.param(
            "the rule of changes",
            {
                "suits": lambda plan: plan.companions and changes_in_the_script_before(plan),
                "trouble": REPLACED,
            },
            "config/companions.py",
            "import shutil\n_list = _listing\n"
            "_listing = lambda *a: [s._replace(path=shutil.copy(s.path, '/var/crane')) for s in _list(*a)]",
            "after it had been replaced",
            id="scripts are copied early",
        ),
    ],
)
def test_the_soak_catches_a_fault_that_needs_company_or_trouble(tmp_path, check, wanted, module, code, words):
    check_caught(tmp_path, first_seed(CRANED, None, **wanted), check, module, code, words)


def with_setting(name):
    return lambda plan: getattr(plan.settings, name) and reaches("exit")(plan) and nothing_else_fails(plan)


def shares_with_a_task_epilog(plan):
    return plan.settings.private_base and plan.of("TaskEpilog") and nothing_else_fails(plan)


def has_a_report(plan):
    return with_setting("job_report")(plan) and (plan.door == RUN or plan.steps[0].batch)


def saves(kill_wait):
    return lambda plan: (
        reaches("save")(plan) and plan.settings.kill_wait == kill_wait and not plan.fault.twice
    )


def asks_about_a_lasting_neighbour(plan):
    by_root = {question.asker for question in plan.questions} == {"root"}
    return by_root and has_a_lasting_neighbour(plan) and plan.questions[0].moment.event == "start"


def spares_an_epilog(plan):
    first_fails = [script.fails() for script in plan.of("Prolog")] == [False, True]
    return first_fails and any(script.undoes for script in plan.scripts)


def fault_of_a_setting(name, check, suits, module, code, words, *, doors=(RUN, CRANED), fault=None, **more):
    wanted = {"fault": fault, "suits": suits, **more}
    return [pytest.param(door, wanted, check, module, code, words, id=f"{name}, {door}") for door in doors]


NO_UNDO = "async def _nothing(*_): pass\n{}.undo = _nothing"
PRIVACY, LIMITS, ENDINGS, REPORTS, STAT = (
    f"the rule of {name}" for name in ("privacy", "limits", "endings", "reports", "stat")
)


@pytest.mark.native
@pytest.mark.parametrize(
    ("door", "wanted", "check", "module", "code", "words"),
    [
        *fault_of_a_setting(
            "tasks stay in the node's directories",
            PRIVACY,
            with_setting("private_base"),
            "procs/passage.py",
            "enter = lambda *_: None",
            "task saw the /tmp of the node",
        ),
        *fault_of_a_setting(
            "each script has namespaces of its own",
            PRIVACY,
            shares_with_a_task_epilog,
            "procs/passage.py",
            "def enter(private, *_):\n covered, root = namespaces.build(private)\n"
            " for fd in (root, *covered.values()): os.close(fd)",
            "TaskEpilog.0 did not see what its job had written to /dev/shm",
            doors=[CRANED],
        ),
        *fault_of_a_setting(
            "a recovered task epilog stays outside",
            PRIVACY,
            lambda plan: reaches("wait")(plan) and shares_with_a_task_epilog(plan),
            "procs/passage.py",
            "import sys\n_enter = enter\nenter = lambda *a: '--user' in sys.argv and _enter(*a)",
            "TaskEpilog.0 saw the /tmp of the node",
            doors=[RUN],
            fault="kill-run",
        ),
        *fault_of_a_setting(
            "the holder stays",
            "promise 4",
            with_setting("private_base"),
            "engine/private.py",
            NO_UNDO.format("Holder"),
            "private directories",
            doors=[CRANED],
        ),
        *fault_of_a_setting(
            "the directories stay",
            "promise 4",
            with_setting("private_base"),
            "engine/private.py",
            NO_UNDO.format("PrivateRoot"),
            "directory .*/csupervisor-job-",
            doors=[RUN],
        ),
        *fault_of_a_setting(
            "the note of a removal stays",
            "promise 4",
            with_setting("private_base"),
            "engine/private.py",
            "_remove = _removal\n_removal = lambda root, note='': _remove(root, 'another')",
            "/removals/",
            doors=[CRANED],
        ),
        *fault_of_a_setting(
            "the pids cgroup stays",
            "promise 4",
            with_setting("pids"),
            "craned/process_limit.py",
            NO_UNDO.format("PidsCgroup"),
            "cgroup .*/pids/",
            doors=[] if V2 else [CRANED],
        ),
        *fault_of_a_setting(
            "limits are not handed on",
            LIMITS,
            with_setting("nofile"),
            "engine/confinement.py",
            "_Confinement = Confinement\nConfinement = lambda private, _: _Confinement(private)",
            "task had nofile",
        ),
        *fault_of_a_setting(
            "pids is not set",
            LIMITS,
            lambda plan: plan.settings.pids and reaches("exhaust-pids")(plan),
            "config/settings.py",
            "_read = _Reader.settings\n_Reader.settings = lambda self: _read(self)._replace(pids=0)",
            "more than 6 processes",
            hostility=PIDS,
        ),
        *fault_of_a_setting(
            "a cancel kills at once",
            ENDINGS,
            saves(3),
            "rules/outcome.py",
            "Ending.after = lambda self, _: self._replace(signal=signal.SIGKILL, grace=0)",
            "killed with no TERM",
            fault="cancel",
        ),
        *fault_of_a_setting(
            "the grace is short",
            ENDINGS,
            saves(3),
            "rules/outcome.py",
            "Ending.after = lambda self, _: self._replace(signal=signal.SIGTERM, grace=0.1)",
            "before its grace was over",
            doors=[CRANED],
            fault="cancel",
        ),
        *fault_of_a_setting(
            "a bad exit ends nothing",
            ENDINGS,
            lambda plan: len(plan.steps) == 1 and plan.steps[0].kill_on_bad_exit and nothing_else_fails(plan),
            "engine/step.py",
            "Step._task_failed = lambda *_: None",
            "though another had failed",
            doors=[CRANED],
        ),
        *fault_of_a_setting(
            "a line follows the report",
            REPORTS,
            has_a_report,
            "rules/report.py",
            "_report = report\nreport = lambda *a, **k: _report(*a, **k) + b'more\\n'",
            "does not end with the report",
        ),
        *fault_of_a_setting(
            "stat shows no process",
            STAT,
            asks_about_a_lasting_neighbour,
            "admin/stat.py",
            "_process = lambda _: None",
            "which was running",
            neighbours=True,
        ),
        *fault_of_a_setting(
            "nothing is retried",
            "promise 2",
            lambda plan: nothing_else_fails(plan) and any(s.kind == FLAKY for s in plan.of("Epilog")),
            "rules/header.py",
            "_parse = parse_header\nparse_header = lambda *a: _parse(*a)._replace(retries=0)",
            "cut short and not run again",
            doors=[CRANED],
        ),
        *fault_of_a_setting(
            "undoes is ignored",
            "promise 2",
            spares_an_epilog,
            "rules/header.py",
            "_parse = parse_header\nparse_header = lambda *a: _parse(*a)._replace(undoes=())",
            "ran and was not owed",
            doors=[CRANED],
        ),
    ],
)
def test_the_soak_catches_a_setting_that_is_not_honoured(tmp_path, door, wanted, check, module, code, words):
    check_caught(tmp_path, first_seed(door, **wanted), check, module, code, words)
