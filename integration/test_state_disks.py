"""Disks with no inode or no way to write, and stored files that are missing or from a later release."""

import json
import math
import os
import shutil
from contextlib import contextmanager, nullcontext, suppress
from itertools import count
from pathlib import Path

import pytest

from .doors import through
from .mishaps import STATE, full, halt, halt_node, read_only, tmpfs
from .standins import PROBE, until
from .standins.node import RUN


def owed_drain(node):
    """The file of a drain that cranectld refused, and that no process is left to send."""
    node.craned.register(math.inf)
    node.job(prologs=[node.script("bad", "echo no GPU >&2; exit 3")]).start(wait=False)
    until(lambda: node.cranectld.refused, "a refused drain")
    halt_node(node)
    node.craned.register()
    (path,) = STATE.glob("drains/*.json")
    return path


def give_every_sender_its_chance(node):
    for _ in range(2):
        job = node.job().start()
        until(lambda: node.cranectld.drains, "the drain")
        job.end()
        assert node.leftovers() == []
        node.command("recover")


def test_a_node_with_no_inode_for_a_supervisors_socket_drains(node):
    with tmpfs(Path("/tmp/crane"), "nr_inodes=1,mode=755"):
        job = node.job().allocate()
        extern = node.craned.spawn(job.daemon())
        (reason,) = until(lambda: node.cranectld.drains, "a drain")
        extern.wait_for_exit()
        job.drop()
    assert "/tmp/crane" in reason and "No space left" in reason


def test_a_node_with_no_inode_for_a_steps_script_drains(node, job):
    with tmpfs(Path("/var/crane/craned/scripts"), "nr_inodes=1,mode=755"):
        assert (job.run(job.batch(f"{PROBE} task; true"))[0], node.seen.names) == ("Failed", [])
    (reason,) = until(lambda: node.cranectld.drains, "a drain")
    assert "/var/crane/craned/scripts" in reason and "No space left" in reason


@contextmanager
def spoilt_state(node, how):
    """A state disk that one job has used, and that then takes no more."""
    with tmpfs(STATE, "size=1m,nr_inodes=200,mode=700"):
        node.job(41).start().end()
        assert node.leftovers() == []
        if how == "no inode":
            with suppress(OSError):
                for number in count():
                    (STATE / f"filler-{number}").touch()
        with {"no block": full, "no inode": nullcontext, "read-only": read_only}[how](STATE):
            yield


@pytest.mark.parametrize("how", ["no block", "no inode", "read-only"])
def test_a_job_waits_for_a_long_epilog_whatever_the_state_disk_lacks(node, how):
    gate = node.gate()
    with spoilt_state(node, how):
        node.job(42, epilogs=[node.script("held", gate)]).start().end()
        gate.reached()
        job = node.job(43).start(wait=False)
        until(lambda: job.extern.log.exists() and "waiting for the Epilog" in job.extern.log.read_text())
        assert job.extern.sequence == []
        gate.open()
        job.extern.wait_for("Running")
        job.end()
        assert node.leftovers() == []


@through("batch")
@pytest.mark.parametrize("how", ["no block", "no inode"])
def test_epilogs_that_a_full_state_disk_did_not_take_are_recovered(door, how):
    door.hooks(TaskProlog="echo export SCRATCH=/scratch", TaskEpilog="note TaskEpilog $SCRATCH")
    door.hooks(Epilog="note Epilog")
    with spoilt_state(door.node, how):
        door.start("linger task")
        door.site.process("task")
        door.step.kill_both()
        door.job.extern.kill_both()
        assert (door.command("recover"), door.notes) == (0, ["TaskEpilog /scratch", "Epilog"])
        door.job.drop()
        assert (door.node.leftovers(), list(STATE.glob("owed/*"))) == ([], [])


@through("batch")
def test_exports_from_before_and_after_the_state_disk_filled_are_recovered(door):
    site, node = door.site, door.node
    first = site.script("echo export A=a", "z-first.sh")
    second = site.script("mark prolog; await gate; printf 'export B=%05000d\\n' 0", "second.sh")
    hooks = {"task_prologs": [str(first), str(second)], "task_epilogs": [str(site.script("note $A ${#B}"))]}
    with tmpfs(STATE, "size=1m,mode=700"):
        job = node.job(**hooks).start()
        step = job.launch(job.batch(f"exec {site.script('linger task')}"))
        site.process("prolog")
        with full(STATE):
            site.open_gate("gate")
            site.process("task")
            step.kill_both()
            job.end()
            assert (node.leftovers(), door.notes) == ([], ["a 5000"])


def test_a_full_state_disk_takes_no_room_that_run_is_short_of(node):
    node.end_template()
    with tmpfs(RUN, "size=1m,mode=700"), spoilt_state(node, "no block"):
        (RUN / "filler").write_bytes(bytes(600 << 10))
        job = node.job(epilogs=[node.probed("Epilog")]).start()
        assert [path for path in RUN.glob("overflow-*/*") if path.stat().st_size] == []
        job.end()
        assert (node.leftovers(), node.seen.names) == ([], ["Epilog"])
        node.end_template()


def test_a_drain_that_cannot_be_struck_out_is_sent_once(node):
    owed_drain(node)
    with read_only(STATE):
        job = node.job().start()
        until(lambda: node.cranectld.drains, "the drain")
        job.end()
        assert (node.leftovers(), len(node.cranectld.drains)) == ([], 1)
        give_every_sender_its_chance(node)
    (reason,) = node.cranectld.drains
    assert "no GPU" in reason


def test_a_drain_that_is_owed_on_a_read_only_disk_is_shown_and_recover_sends_it_once(node):
    owed_drain(node)
    with read_only(STATE):
        assert "csupervisor_owed_drains 1\n" in node.command("metrics").stdout
        assert "no GPU" in node.command("node").stdout
        node.command("recover")
        node.command("recover")
    (reason,) = node.cranectld.drains
    assert "no GPU" in reason


def test_metrics_node_and_show_answer_from_a_read_only_disk(door):
    """One job has drained the node, and another was killed and still owes its Epilog."""
    door.hooks(Epilog="echo no GPU >&2; exit 3")
    door.start("linger task")
    door.site.process("task")
    door.site.hooks(Epilog="echo no GPU >&2; exit 3")
    door.site.run("true", "--job-id=41", "--state-dir", door.state)
    halt(door)
    with read_only(door.state):
        metrics, node, show, listed = (
            door.site.call(*words, "--state-dir", door.state)
            for words in (["metrics"], ["node"], ["show", 41], ["show", "--list"])
        )
    door.command("recover")
    assert [done.status for done in (metrics, node, show, listed)] == [0] * 4
    assert "csupervisor_drains_total 1\n" in metrics.stdout
    assert "no GPU" in node.stdout and "Epilog.sh" in show.stdout and "drained" in listed.stdout


@pytest.mark.parametrize("kind", ["of a newer format", "damaged"])
def test_a_drain_file_that_cannot_be_read_is_sent_once_and_kept(node, kind):
    path = owed_drain(node)
    content = "{" if kind == "damaged" else json.dumps(json.loads(path.read_text()) | {"format": 2})
    path.write_text(content)
    give_every_sender_its_chance(node)
    assert (len(node.cranectld.drains), path.exists() and path.read_text()) == (1, content)


@pytest.mark.native
def test_the_oldest_jobs_go_from_a_full_history_whose_index_was_removed(door):
    """The records are copies of a real job's. The index is made to know only the last 130, as if they had run since."""
    site, old, new = door.site, range(1000, 11_500), range(11_500, 11_630)

    def plant(ids):
        for job_id in ids:
            copy = json.dumps(record | {"job_id": job_id})
            (path := door.state / f"jobs/{job_id:020}-{job_id}-{part}").write_text(copy)
            os.utime(path, (job_id, job_id))  # they ended in the order in which they began

    def listed():
        return [job["job_id"] for job in site.show("--list", "--limit", 20_000, "--state-dir", door.state)]

    door.play()
    real = sorted(door.state.glob("jobs/*.json"))
    record, part = json.loads(real[0].read_text()), real[0].name.rpartition("-")[2]
    for path in real:
        path.unlink()
    shutil.rmtree(door.state / "index")
    plant(new)
    assert listed() == list(new)
    plant(old)
    assert listed() == [*old, *new]
    assert site.run("true", "--job-id=7", "--state-dir", door.state).status == 0  # whose end prunes them
    *kept, last = listed()
    assert (kept[-9_999:], last) == ([*old, *new][-9_999:], 7)
    assert kept == list(range(kept[0], new.stop)) and kept[0] > old.start


def test_a_drain_whose_worker_was_killed_as_it_stored_it_is_sent(node):
    path = owed_drain(node)
    path.rename(f"{path}.tmp")
    assert node.command("recover").returncode == 0
    assert ("no GPU" in node.cranectld.drains[0], list(path.parent.iterdir())) == (True, [])
