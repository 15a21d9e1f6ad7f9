"""What a task leaves behind costs no epilog, drains no node, and is gone with its step."""

import os
import shutil
import socket
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from tests.harness import PATIENCE

from .doors import TIMEOUT, through
from .hung_mount import HungMount
from .local import Tree
from .mishaps import empty
from .standins import BOB, CSUPERVISOR, HOME, V2, cgroups, processes, until

TASKS_MAX = 40
# Where nothing refuses it, it stops by itself. It then waits for the lock, which takes no process.
FORKS = f"""
use Fcntl ':flock';
for (1 .. {2 * TASKS_MAX}) {{ defined(my $pid = fork) or last; $pid or sleep(200), exit }}
open(my $gate, '+>>', $ARGV[0]) or die; syswrite($gate, "$$\\n"); flock($gate, LOCK_SH);
"""
STALLED_DAEMON = """
import os, select, socket, sys
with socket.socket(socket.AF_UNIX) as client:
    client.connect(sys.argv[1])
    (device,) = socket.recv_fds(client, 1, 1)[1]
if os.fork() == 0:
    while select.select([device], [], []):
        os.read(device, 1 << 17)
"""
# It leaves a process whose request the mount's daemon has taken.
STUCK = "ls {} </dev/null &>/dev/null & until grep -q request_wait /proc/$!/wchan; do sleep 0.05; done"


@contextmanager
def stalled_daemon(site):
    """Yields a mount, a command that starts its daemon, and a function that hands the mount over to that."""
    with HungMount(site.directory / "mount") as mount, socket.socket(socket.AF_UNIX) as server:
        server.bind(address := str(site.directory / "socket"))
        os.chmod(address, 0o666)
        server.listen()
        server.settimeout(PATIENCE)

        def hand_over():
            with server.accept()[0] as connection:
                socket.send_fds(connection, [b"."], [mount.device])
            mount.leave()

        yield (
            mount,
            f"/usr/bin/python3 {site.write('daemon.py', STALLED_DAEMON)} {address} &>/dev/null",
            hand_over,
        )


def leave_a_stuck_process(job, mount):
    step = job.launch(job.crun(STUCK.format(mount.path)))
    assert step.finish() == ("Completed", 0)
    until(lambda: step.leftovers, "craned to find the cgroups that the process keeps busy").clear()


def forks_until_refused(site, gate):
    return f"exec perl {site.write('forks.pl', FORKS)} {gate.path}"


def forking_once(site, word):
    """Unlike bash, this gives up at the first fork that is refused."""
    line = f'(fork // exit 1) or exit; wait; open(F, ">>", "{site.directory}/notes"); print F "{word}\\n"'
    return f"exec perl {site.write(f'{word}.pl', line)}"


@pytest.fixture
def unit(door):
    """A cgroup that stands for craned's unit, or for the login of `run`'s caller, with a TasksMax."""
    with closing(Tree(["pids"])) as tree:
        directory = door.site.tree.directory() if V2 and door.local else tree.directory("pids")
        (directory / "pids.max").write_text(str(TASKS_MAX))
        door.wrapper = [] if V2 and door.local else tree.entering()
        door.env["CSUPERVISOR_WARM"] = "0"
        yield
        empty(lambda: cgroups.subtree("", tree.path[1:]))  # of what a failed test has left


@pytest.mark.kernel
@pytest.mark.lengthy
def test_a_task_that_forks_until_it_is_refused_still_gets_its_epilogs(door, unit, node):
    site, gate = door.site, node.gate()
    door.hooks(**{hook: forking_once(site, hook) for hook in ("task_epilog", "TaskEpilog", "Epilog")})
    gate.open()
    assert door.play(forks_until_refused(site, gate)).status == "Completed"
    assert (door.notes, door.drains) == (["task_epilog", "TaskEpilog", "Epilog"], [])


@through("batch")
def test_a_task_that_holds_all_the_processes_it_can_holds_up_no_other_job(door, unit, node):
    site, begin, gate = door.site, node.gate(), node.gate()
    door.start(f"{begin}; {forks_until_refused(site, gate)}")
    other = node.job(43, uid=BOB, epilogs=[str(site.script(forking_once(site, "Epilog")))]).start()
    begin.open()
    gate.reached()
    other.end()
    until(lambda: door.notes, "the other job's Epilog")
    last = node.job(44, uid=BOB).start()
    assert last.run(last.batch("/bin/true; exit", cwd="/tmp", stdout="/dev/null")) == ("Completed", 0)
    last.end()
    gate.open()
    assert (door.finish().status, door.notes, door.drains) == ("Completed", ["Epilog"], [])


@through("run")
def test_an_epilog_that_another_run_has_left_no_process_runs_when_there_is_room(door, unit, node):
    site, gate, held = door.site, node.gate(), node.gate()
    epilog = site.script(forking_once(site, "Epilog"))
    config = site.write("other.yaml", f"JobLifecycleHook:\n  Epilog: {epilog}\n")
    site.wrapper = door.wrapper
    flags = ["-C", config, f"--cgroup-root={site.tree.path}"]
    other = site.start(
        "run", *flags, "--", site.script(f"echo $$ >>{held.path}; exec flock -Fs {held.path} true")
    )
    held.reached()
    door.start(forks_until_refused(site, gate))
    gate.reached()
    held.open()
    processes.wait_until_idle()
    gate.open()
    assert (other.wait().status, door.finish().status) == (0, "Completed")
    assert (door.notes, door.drains) == (["Epilog"], [])


@pytest.mark.native
def test_a_stalled_mount_that_a_task_leaves_for_its_own_epilog_drains_nothing(door):
    site = door.site
    with stalled_daemon(site) as (mount, daemon, hand_over):
        lists = f"#CHOOK --timeout {TIMEOUT / 2:.0f}\nexec ls {mount.path}"
        door.hooks(task_epilog=lists, TaskEpilog="note TaskEpilog", Epilog="note Epilog")
        door.start(f"{daemon}; await gate")
        hand_over()
        site.open_gate("gate")
        assert (door.finish().status, door.notes, door.drains) == ("Completed", ["TaskEpilog", "Epilog"], [])


@pytest.mark.native
@through("batch")
@pytest.mark.parametrize("stuck_on", ["that mount", "one of the node's"])
def test_a_process_that_is_stuck_beside_another_steps_fuse_daemon_is_judged_at_the_jobs_end(door, stuck_on):
    site, is_healthy = door.site, stuck_on == "that mount"
    with stalled_daemon(site) as (mount, daemon, hand_over), HungMount(site.directory / "node") as nodes:
        door.start(f"{daemon}; await gate")
        hand_over()
        nodes.hang(killable=False)
        leave_a_stuck_process(door.job, mount if is_healthy else nodes)
        assert door.drains == []
        site.open_gate("gate")
        door.step.finish()
        door.job.end()
        if not is_healthy:
            (reason,) = until(lambda: door.drains, "the drain")
            assert "left behind" in reason and "(ls, state" in reason
            nodes.answer()
        found = [] if is_healthy else [f"process {reason.split('pid ')[1].split()[0]} in job_42"]  # by craned
        assert (door.node.leftovers(), len(door.drains)) == (found, len(found))


@pytest.mark.native
@through("batch")
def test_a_stuck_process_drains_the_node_at_its_steps_end_if_its_job_has_no_fuse_daemon(door):
    with HungMount(door.site.directory / "node") as mount:
        door.start("await gate")
        mount.hang(killable=False)
        leave_a_stuck_process(door.job, mount)
        (reason,) = door.drains
    door.site.open_gate("gate")
    assert door.finish().status == "Completed" and "(ls, state" in reason


@pytest.mark.native
@through("run")
def test_a_process_that_is_stuck_on_another_steps_fuse_daemon_drains_no_local_node(door):
    site = door.site
    with stalled_daemon(site) as (mount, daemon, hand_over):
        serves, stuck = site.script(f"{daemon}; await over"), site.script(STUCK.format(mount.path))
        steps = f"{CSUPERVISOR} run -- {serves} & await gate; {CSUPERVISOR} run -- {stuck}"
        alloc = site.start("alloc", f"--cgroup-root={site.tree.path}", "--", site.script(steps))
        hand_over()
        site.open_gate("gate")
        assert (alloc.wait().status, door.drains, site.tree.below()) == (0, [], [])


@pytest.mark.native
@pytest.mark.parametrize("kill", ["kill", "kill_worker", "kill_both"])
def test_the_cookie_file_of_an_x11_step_goes_although_its_supervisor_is_killed(node, job, kill):
    gate, x11 = node.gate(), {"target": "login1", "port": 6010, "cookie": "0" * 32}
    step = job.launch(job.crun(str(gate), meta={"x11": True, "x11_meta": x11}))
    gate.reached()
    (cookie,) = Path(HOME).glob(".crane/xauth/.Xauthority-*")
    getattr(step, kill)()
    job.end()
    assert (node.leftovers(), cookie.exists()) == ([], False)


@pytest.mark.native
@through("run", "crun")
@pytest.mark.parametrize("ending", ["by itself", "with its supervisor killed"])
def test_a_ranks_scratch_directory_goes_although_it_holds_directories_that_are_shut(door, ending):
    site = door.site
    shut = "mkdir -p a/b c && touch a/b/f a/f c/f && chmod 500 a/b a && chmod 0 c"
    rank = f'cd "$PMIX_SERVER_TMPDIR" && {shut} && note $PWD; mark rank; await gate'
    if door.local:
        run = site.start_job(rank, "--user=alice", "--mpi=pmix")
    else:
        job = door.node.job().start()
        step = job.launch(job.crun(str(site.script(rank)), meta={"mpi": "pmix"}))
    site.process("rank")
    (scratch,) = map(Path, site.notes)
    assert scratch.match("/dev/shm/csupervisor.*")
    try:
        if ending == "by itself":
            site.open_gate("gate")
            assert run.wait().status == 0 if door.local else step.finish() == ("Completed", 0)
        elif door.local:
            run.kill()
            assert door.command("recover") == 0
        else:
            step.kill_worker()
        if not door.local:
            job.end()
            assert door.node.leftovers() == []
        assert not scratch.exists()
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
