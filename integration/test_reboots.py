"""What is owed outlasts a reboot and a power cut, and only a job that owes something waits for the disk."""

import math
import re
from pathlib import Path

import pytest

from .doors import JOB, through, where
from .local import MIB
from .mishaps import STATE, boot_again, halt, halt_node, stored_files
from .standins import V2, processes, until

SYNCS = "fsync,fdatasync,sync,syncfs,sync_file_range"
LONG_UP = ["unshare", "--time", "--monotonic=10000000"]  # a boot that has lasted longer than this one


def trace(door):
    """Returns the file in which strace lists each sync and rename, by any process of the supervisor's."""
    log = door.site.write("strace.log", "")
    door.wrapper = ["strace", "-DD", "-fqqy", "-esignal=none", f"-etrace={SYNCS},/^rename", f"-Ao{log}"]
    door.env["CSUPERVISOR_WARM"] = "0"
    return log


def tracers_end():
    until(lambda: not any(processes.title(pid).startswith("strace ") for pid in processes.pids()), "strace")


def syncs(log):
    tracers_end()
    return [line for line in log.read_text().splitlines() if re.search(r"sync\w*\(", line)]


def synced_files(log):
    tracers_end()
    synced = set()
    for line in log.read_text().splitlines():
        if found := re.search(r"f(?:data)?sync\(\d+<(.*?)>", line):
            synced.add(Path(found[1]))
        elif " rename" in line and "= -1" not in line:
            old, new = (Path(*pair) for pair in re.findall(r'(?:<([^>]*)>, )?"([^"]*)"', line))
            synced = synced - {old} | {new} if old in synced else synced - {new}
    return synced


def lose_what_was_not_synced(state, synced, before):
    """A file comes back empty, unless it was only added to since `before`, when all was on the disk."""
    for path in set(stored_files(state)) - synced:
        inode, content = before.get(path, (None, b""))
        is_the_same = inode == path.stat().st_ino and path.read_bytes().startswith(content)
        path.write_bytes(content if is_the_same else b"")


@pytest.mark.native
@through("run", "batch", "crun")
def test_a_job_that_owes_nothing_never_waits_for_the_disk(door):
    log = trace(door)
    door.hooks(Prolog="true", TaskProlog="echo export A=b")
    assert (door.play().status, syncs(log)) == ("Completed", [])


@pytest.mark.native
@pytest.mark.parametrize("hook", ["task_epilog", "TaskEpilog", "Epilog"])
def test_an_epilog_that_is_owed_is_on_the_disk_before_the_task_starts(door, hook):
    log = trace(door)
    door.hooks(**{hook: "true"})
    door.start("linger task")
    door.site.process("task")
    halt(door)
    owed = [path for path in synced_files(log) if path.is_file() and path.is_relative_to(door.state)]
    assert door.command("recover") == 0
    assert owed


@pytest.mark.native
def test_after_a_power_cut_every_epilog_runs_and_earlier_jobs_are_still_known(door):
    site, state = door.site, door.state
    assert site.run("exit 3", "--job-id=41", "--state-dir", state).status == 3
    before = {path: (path.stat().st_ino, path.read_bytes()) for path in stored_files(state)}
    log = trace(door)
    epilogs = ["task_epilog", "TaskEpilog", "CrunEpilog", "Epilog", "CranectldEpilog"]
    epilogs = [hook for hook in epilogs if door.local or not hook.startswith("Cr")]
    door.hooks(**{hook: f"note {hook} $SCRATCH" for hook in epilogs})
    door.hooks(Prolog="true", TaskProlog="echo export SCRATCH=/scratch")
    door.start("linger task")
    site.process("task")
    until(lambda: site.show(JOB, "--state-dir", state)["tasks"], "the task's record")
    halt(door)
    lose_what_was_not_synced(state, synced_files(log), before)
    boot_again(state)

    first, second = (site.call("recover", "--state-dir", state) for _ in range(2))
    assert [note.split()[0] for note in site.notes] == epilogs, first.stderr
    assert (second.status, list(state.glob("owed/*"))) == (0, [])
    assert site.notes[:2] == ["task_epilog /scratch", "TaskEpilog /scratch"]
    assert site.show(41, "--state-dir", state)["exit_code"] == 3
    metrics = site.call("metrics", "--state-dir", state).stdout
    assert 'csupervisor_jobs_total{status="Failed"} 2\n' in metrics
    assert "csupervisor_damaged_files 0\n" in metrics
    assert site.run("true", "--state-dir", state).status == 0
    if not door.local:  # no sync is spent on the script, so it waits for the next job
        door.node.job(JOB + 1).start().end()
        assert door.node.leftovers() == []


def test_the_first_job_after_a_power_cut_removes_the_scripts_that_no_ledger_names(node):
    gate = node.gate()
    lost = node.job(41).start()
    script = lost.launch(lost.batch(str(gate))).script
    gate.reached()
    halt_node(node)
    for path in (*STATE.glob("owed/*"), *Path("/tmp/crane").iterdir()):
        path.unlink()
    (other := script.with_name("notes.sh")).touch()

    live = node.job(43).start()
    step = live.launch(live.batch(str(gate)))
    gate.reached(2)
    node.job(44).start().end()
    until(lambda: not script.exists(), "the script to go")
    processes.wait_until_idle()
    assert set(script.parent.iterdir()) == {step.script, other}
    other.unlink()
    gate.open()
    step.finish()
    live.end()
    assert node.leftovers() == []


@pytest.mark.kernel
@pytest.mark.lengthy
def test_task_epilogs_that_are_recovered_after_a_reboot_have_64_mib(door):
    limit = f"{where()}/memory.max" if V2 else f"memory/{where()}/memory.limit_in_bytes"
    door.hooks(**dict.fromkeys(["task_epilog", "TaskEpilog"], f"note $UID $(cat /sys/fs/cgroup/{limit})"))
    door.start("linger task")
    door.site.process("task")
    halt(door)
    boot_again(door.state)
    assert (door.command("recover"), door.notes) == (0, [f"1000 {64 * MIB}"] * 2)


def test_drains_that_are_owed_from_two_boots_are_sent_in_their_order(node):
    program = node.craned.program
    node.craned.env["CSUPERVISOR_WARM"] = "0"
    node.craned.register(math.inf)
    for count, (word, wrapper) in enumerate([("first", LONG_UP), ("second", [])], 1):
        node.craned.program = node.script("wrapped", f'exec {" ".join(wrapper)} {program} "$@"')
        node.job(prologs=[node.script(word, "exit 1")]).start(wait=False)
        until(lambda count=count: len(list(STATE.glob("drains/*.json"))) == count, "the drain's file")
        halt_node(node)
        boot_again(STATE)
    node.craned.register()
    assert node.command("recover").returncode == 0
    assert [reason.split()[1] for reason in node.cranectld.drains] == [
        "/etc/crane/first",
        "/etc/crane/second",
    ]


@through("run")
def test_the_local_nodes_reasons_from_two_boots_keep_their_order(door):
    site = door.site
    door.hooks(Epilog="exit 1")
    door.start("linger task")
    site.process("task")
    site.wrapper = LONG_UP
    site.run("true", "--job-id=41", f"--cgroup-root={site.tree.path}")
    site.wrapper = []
    halt(door)
    boot_again(door.state)
    door.command("recover")
    assert [re.search(r"job (\d+)", reason)[1] for reason in door.drains] == ["41", str(JOB)]
