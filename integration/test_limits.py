"""The site's Limits."""

import resource

import pytest

from .doors import ALL, through
from .standins import HOME, V2
from .standins.node import CONFIG

ULIMITS = "$(ulimit -Sn) $(ulimit -Hn) $(ulimit -Hc) $(ulimit -s)"
# It starts children until it is refused, and says how many it has. dash gives up at the first refusal.
FILL = "sh -c 'n=0; while [ $n -lt 40 ]; do sleep 200 & n=$((n + 1)); echo $n; done' >count 2>/dev/null"


@through(*ALL)
def test_they_reach_tasks_and_task_hooks_and_not_roots_hooks(door):
    door.settings(Limits="{nofile: 333, core: 0, stack: 12M}")
    door.hooks(**dict.fromkeys(["TaskProlog", "task_epilog"], f"note {ULIMITS}"), Epilog="note $(ulimit -n)")
    assert door.play(f"note {ULIMITS}").status == "Completed"
    assert door.notes[:3] == ["333 333 0 12288"] * 3 and door.notes[3] != "333"


@pytest.mark.kernel
def test_one_may_be_higher_than_the_callers_where_root_can_raise_it(door):
    hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    try:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (-1, -1))
        resource.setrlimit(resource.RLIMIT_MEMLOCK, hard)
    except ValueError:
        pytest.skip("root lacks CAP_SYS_RESOURCE here")
    door.wrapper = ["prlimit", "--memlock=65536:65536"]
    door.settings(Limits="{memlock: unlimited}")
    assert (door.play("note $(ulimit -l)").status, door.notes) == ("Completed", ["unlimited"])


def test_a_recovered_task_epilog_has_them(door):
    door.settings(Limits="{nofile: 333}")
    door.hooks(TaskEpilog="note $(ulimit -n)")
    door.start("linger task")
    door.site.process("task")
    door.process.kill() if door.local else door.step.kill_worker()
    assert door.command("recover") == 0
    door.site.wait_for_note("333")


@pytest.mark.kernel
def test_pids_bounds_the_job_which_still_has_its_epilogs(door):
    door.settings(Limits="{pids: 20}")
    door.hooks(
        TaskEpilog="exec sh -ec '/bin/true; echo task epilog' >>\"$site/notes\"", Epilog="note $(echo epilog)"
    )
    if not V2:
        (pids := door.site.tree.directory("pids")).mkdir()
        door.site.tree.directories.append(pids)
    door.play(f"{FILL}; while read -r n; do last=$n; done <count; note $last")
    assert 10 < int(door.notes[0]) < 20
    assert (door.notes[-2:], door.drains) == (["task epilog", "epilog"], [])


@pytest.mark.kernel
def test_pids_is_for_all_of_a_jobs_steps_together(node):
    CONFIG.write_text("ControlMachine: ctld\nCsupervisor: {Limits: {pids: 30}}")
    job, gate = node.job().start(), node.gate()
    job.launch(job.batch(f"for n in {{1..15}}; do sleep 200 & done; {gate}"))
    gate.reached()
    job.run(job.crun(FILL))
    with open(f"{HOME}/count") as counts:
        assert 3 < len(counts.readlines()) < 15
    gate.open()
