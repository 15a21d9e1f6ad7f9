"""Steps with many tasks: each gets its own result and epilog, and the state directory stays small."""

from pathlib import Path

import psutil
import pytest

from .doors import through
from .standins import MIB, SLOWDOWN, until

pytestmark = through("run", "crun")
WIDTH = 60 // SLOWDOWN


def stored(door):
    return sum(path.stat().st_size for path in door.state.rglob("*") if path.is_file())


def test_a_cancelled_wide_step_runs_each_tasks_epilog_once(door):
    door.hooks(
        TaskProlog="echo export OWN=$CRANE_PROCID",
        TaskEpilog="note $OWN $CRANE_PROCID $((CRANE_TASK_EXIT_CODE > 128))",
    )
    door.start("linger task$CRANE_PROCID", tasks=WIDTH)
    for task in range(WIDTH):
        door.site.process(f"task{task}")
    door.cancel()
    assert door.finish().status == "Cancelled"
    assert sorted(door.notes) == sorted(f"{task} {task} 1" for task in range(WIDTH))
    assert (door.site.survivors(), door.drains) == ([], [])


def test_no_more_is_stored_than_the_task_prologs_printed(door):
    """Even in bytes that JSON would escape. Besides that there is the record, and what any step stores."""
    tasks, each = 4, 100_000
    export = f"printf 'export V%s=' $n; head -c {each} /dev/zero | tr '\\0' '\\377'; echo"
    door.hooks(TaskProlog=f"for n in 1 2 3 4 5; do {export}; done", TaskEpilog="note $(printenv V5 | wc -c)")
    door.start("note started; await gate", tasks=tasks)
    until(lambda: len(door.notes) == tasks, "the tasks")
    size = stored(door)
    door.site.open_gate("gate")
    assert (door.finish().status, door.notes[tasks:]) == ("Completed", [str(each + 1)] * tasks)
    assert size <= tasks * 5 * each + 100_000
    assert stored(door) <= 100_000


@pytest.mark.native
def test_what_many_task_prologs_have_printed_is_not_held_in_memory(door):
    tasks = 64
    door.hooks(TaskProlog="head -c 1M /dev/zero; linger prolog$CRANE_PROCID")
    door.start(tasks=tasks, memory=1024)
    for task in range(tasks):
        door.site.process(f"prolog{task}")
    held = psutil.Process(door.process.pid if door.local else door.step.worker_pid).memory_info().rss
    door.cancel()
    assert (door.finish().status, held < 64 * MIB) == ("Cancelled", True)


@pytest.mark.native
def test_what_task_prologs_printed_takes_no_room_once_it_has_been_read(door):
    tasks = 24
    door.hooks(TaskProlog="head -c 1M /dev/zero | tr '\\0' '#'")
    door.start("linger task$CRANE_PROCID", tasks=tasks, memory=1024)
    for task in range(tasks):
        door.site.process(f"task{task}")
    worker = door.process.pid if door.local else door.step.worker_pid
    (spool,) = (fd for fd in Path(f"/proc/{worker}/fd").iterdir() if fd.readlink().match("/var/tmp/#*"))
    written, held = spool.stat().st_size, spool.stat().st_blocks * 512
    door.cancel()
    assert (door.finish().status, written > 16 * MIB, held < MIB) == ("Cancelled", True, True)
