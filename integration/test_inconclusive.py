"""A hook that fails for its job's limits never drains the node. One that fails by itself still does."""

import os
import re
from contextlib import closing

import pytest

from .doors import TIMEOUT, through, where
from .local import MIB, Tree, hog
from .standins import HOME, PROBE, V2, cgroups, until

pytestmark = [pytest.mark.kernel, pytest.mark.lengthy]

DRAINS = "#CHOOK --on-failure drain"
TIMED = f"#CHOOK --timeout {TIMEOUT} --on-failure drain"
SIDE = f"case {where()} in */job_42/*) side=inside ;; *) side=outside ;; esac"
GREEDY_CHILD = "head -c 200M /dev/zero | tail"
SPIN = "while :; do :; done"
SLIVER = 0.05  # of a CPU


@pytest.mark.parametrize(
    ("hook", "greed"),
    [("Prolog", GREEDY_CHILD), ("TaskProlog", f"exec {hog(200)}"), ("task_prolog", GREEDY_CHILD)],
    ids=["Prolog", "TaskProlog", "task_prolog"],
)
def test_a_prolog_that_does_not_fit_in_the_jobs_memory_fails_the_job_and_says_why(door, hook, greed):
    door.hooks(**{hook: f"{DRAINS}\nnote prolog; {greed}"}, Epilog="note epilog")
    ended = door.play("note task", memory=64)
    assert (door.notes, door.drains) == (["prolog", "epilog"], [])
    assert ended.status in ("Failed", "OutOfMemory")
    (line,) = ended.lines
    assert f"{hook}.sh" in line and "memory" in line


@pytest.mark.parametrize("hook", ["Prolog", "TaskProlog"])
def test_a_prolog_that_is_throttled_into_its_timeout_fails_the_job_and_says_why(door, hook):
    door.hooks(**{hook: f"{TIMED}\n{SPIN}"})
    ended = door.play("note task", cpus=SLIVER)
    assert (ended.status, door.notes, door.drains) == ("Failed", [], [])
    (line,) = ended.lines
    assert f"{hook}.sh" in line and "throttled" in line


@pytest.mark.parametrize("code", [0, 3])
def test_an_epilog_that_does_not_fit_in_the_jobs_memory_runs_again_outside_and_that_result_counts(door, code):
    door.hooks(Epilog=f"{SIDE}; {hog(100)} || exit; note $side $UID; exit {code}")
    assert door.play(memory=64).status == "Completed"
    assert door.notes == ["outside 0"]
    assert ["exited 3" in reason for reason in door.drains] == [True] * bool(code)


def test_an_epilog_that_is_throttled_into_its_timeout_runs_again_outside(door):
    """Under craned it may be carried out first."""
    spin_while_inside = "while [[ $(</proc/$$/cgroup) == */crane/* ]]; do :; done"
    door.hooks(Epilog=f"{TIMED}\n{spin_while_inside}; note finished")
    assert door.play(cpus=SLIVER).status == "Completed"
    assert (door.notes, door.drains) == (["finished"], [])


def test_a_file_that_fills_the_jobs_memory_sinks_neither_epilog(door):
    """The home directory is a tmpfs, as /dev/shm is. The task outweighs a front that could not be shielded."""
    door.hooks(
        TaskEpilog=f"{DRAINS}\n{hog(8)} && note task epilog",
        Epilog=f"{hog(8)} && rm {HOME}/filler && note epilog",
    )
    ended = door.play(f"exec dd if=/dev/zero of={HOME}/filler bs=4M count=25", memory=64)
    assert (ended.status, door.notes, door.drains) == ("OutOfMemory", ["task epilog", "epilog"], [])
    assert not os.path.exists(f"{HOME}/filler")


def test_the_sites_task_epilog_runs_again_as_the_user_with_64_mib_of_its_own(door):
    limit = "$place/memory.max" if V2 else "memory/$place/memory.limit_in_bytes"
    door.hooks(
        TaskProlog="echo export KEPT=kept",
        TaskEpilog=f"{DRAINS}\n{SIDE}; place={where()}; {hog(40)} || exit\n"
        f"note $side $UID $(id -G) $PWD $KEPT $CRANE_TASK_EXIT_CODE $(</sys/fs/cgroup/{limit})",
    )
    assert door.play(f"head -c 30M /dev/zero >{HOME}/filler; exit 3", memory=64).status == "Failed"
    os.unlink(f"{HOME}/filler")
    assert (door.notes, door.drains) == ([f"outside 1000 1000 2000 {HOME} kept 3 {64 * MIB}"], [])


@pytest.mark.skipif(V2, reason="on v2 devices are ruled by craned's BPF map")
@through("batch")
def test_a_task_epilog_that_runs_again_has_only_the_jobs_devices(door):
    door.hooks(TaskEpilog=f"{SIDE}; {hog(40)} || exit; note $side $(head -c1 /dev/full | wc -c)")
    door.start(f"head -c 30M /dev/zero >{HOME}/filler; mark task; await gate", memory=64)
    door.site.process("task")
    (door.cgroup("devices") / "devices.deny").write_text("c 1:7 rwm")
    door.site.open_gate("gate")
    assert (door.finish().status, door.notes) == ("Completed", ["outside 0"])


def test_a_task_epilog_gets_no_third_run_and_no_more_than_its_64_mib(door):
    door.hooks(TaskEpilog=f"{SIDE}; note $side; {hog(100)} && note fitted")
    assert door.play(memory=64).status == "Completed"
    assert (door.notes, door.drains) == (["inside", "outside"], [])


def test_a_users_own_task_epilog_never_leaves_the_jobs_limits(door):
    door.hooks(task_epilog=f"{DRAINS}\n{SIDE}; note $side; exec {hog(100)}", TaskEpilog="note site")
    assert door.play(memory=64).status == "Completed"
    assert (door.notes, door.drains) == (["inside", "site"], [])


def test_an_epilog_that_craned_sweeps_away_runs_again(node):
    gate = node.gate()
    job = node.job(epilogs=[node.script("held", f"{gate}; {PROBE} finished; exit")]).start()
    job.extern.shut_down()
    gate.reached()
    job.drop()
    gate.open()
    assert (node.leftovers(), node.seen.names, node.cranectld.drains) == ([], ["finished"], [])


def test_a_prolog_that_craned_sweeps_away_drains_nothing(node):
    gate = node.gate()
    job = node.job(prologs=[node.script("held", gate)], epilogs=[node.probed("Epilog")]).start(wait=False)
    gate.reached()
    job.drop()
    assert (node.leftovers(), node.seen.names, node.cranectld.drains) == ([], ["Epilog"], [])


@through("run", "crun")
def test_with_too_few_pids_each_epilog_runs_when_there_is_room(door):
    """The limit is on all that the supervisor starts, as a unit's TasksMax is."""
    door.hooks(TaskEpilog=f"{DRAINS}\nnote $CRANE_PROCID", Epilog="note Epilog")
    with closing(Tree(["pids"])) as tree:
        if V2 and door.local:
            limit = door.site.tree.directory() / "pids.max"
            door.wrapper = ["sh", "-c", f'echo 5 >{limit}; exec "$@"', "sh"]
        else:
            (tree.directory("pids") / "pids.max").write_text("8" if not door.local else "5")
            door.wrapper = tree.entering()
            door.env["CSUPERVISOR_WARM"] = "0"
        ended = door.play("exec sleep 1", tasks=8)
    assert (sorted(door.notes), door.drains) == ([*"01234567", "Epilog"], [])
    assert "exited 126" not in ended.stderr


@through("run", "crun")
def test_with_too_few_descriptors_each_epilog_runs_when_there_is_room(door):
    door.wrapper = ["prlimit", "--nofile=48"]
    door.hooks(TaskEpilog=f"{DRAINS}\nsleep 0.2; note $CRANE_PROCID", Epilog="note Epilog")
    ended = door.play("exec sleep 1", tasks=24)
    assert (sorted(door.notes), door.drains) == (sorted([*map(str, range(24)), "Epilog"]), [])
    assert "exited 126" not in ended.stderr
    assert ended.status == "Completed" or re.search("open files|descriptors", ended.stderr)


def test_a_task_that_has_taken_all_of_its_jobs_pids_costs_no_epilog(node):
    hooks = {name: [node.probed(name)] for name in ("task_epilogs", "epilogs")}
    job = node.job(pids_max=12, **hooks).start()
    step = job.launch(job.batch("while :; do sleep 300 & done"))
    current = cgroups.directory(job.cgroup, "pids") / "pids.current"
    until(lambda: int(current.read_text()) >= 12, "the pids to run out")
    step.terminate()
    step.finish()
    job.end()
    assert (node.leftovers(), node.seen.names, node.cranectld.drains) == ([], list(hooks), [])


@pytest.mark.parametrize(
    ("hook", "body", "verdict"),
    [
        ("Prolog", "exit 137", "exited 137"),
        ("Prolog", "exec sleep 200", "timed out"),
        ("Epilog", "kill -KILL $$", "SIGKILL"),
        ("Epilog", "exec sleep 200", "timed out"),
    ],
)
def test_a_script_that_fails_by_itself_drains_however_small_the_job(door, hook, body, verdict):
    door.hooks(**{hook: f"{TIMED}\n{body}"})
    door.play(memory=64, cpus=0.5)
    (reason,) = door.drains
    assert f"{hook}.sh" in reason and verdict in reason


def test_an_oom_kill_of_the_task_does_not_excuse_the_epilog(door):
    door.hooks(Epilog="note epilog; exit 3")
    assert door.play(f"exec {hog(100)}", memory=64).status == "OutOfMemory"
    (reason,) = door.drains
    assert "exited 3" in reason and door.notes == ["epilog"]


def test_a_prolog_that_cannot_be_executed_drains(door):
    door.hooks(Prolog="true")
    (door.site.directory / "Prolog.sh").chmod(0o644)
    assert (door.play("note task").status, door.notes, len(door.drains)) == ("Failed", [], 1)
