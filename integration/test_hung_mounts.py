"""A script or a config on a file system that does not answer is timed out, and craned is still answered."""

import shutil
from functools import partial
from pathlib import Path

import pytest

from .doors import through
from .hung_mount import HungMount
from .standins import CSUPERVISOR, PROBE, SLOWDOWN, until
from .standins.chains import Chain
from .standins.node import CONFIG

pytestmark = pytest.mark.native
TASK = f"{PROBE} task; true"


@pytest.fixture
def mount():
    (directory := Path("/run/hung")).mkdir()
    with HungMount(directory) as mount:
        yield mount
    shutil.rmtree(directory)


def move_to(mount, path):
    """Leaves a link in its place."""
    shutil.move(path, mount.behind / path.name)
    path.symlink_to(mount.path / path.name)


def with_a_script_on(mount, door, hook):
    """Every script then has 1 s."""
    door.hooks(**{hook: "note hook"})
    move_to(mount, door.site.directory / f"{hook}.sh")
    if door.local:
        door.site.configure(PrologEpilogTimeout=SLOWDOWN)
    else:
        door.node.job = partial(door.node.job, hook_settings={"prolog_epilog_timeout": SLOWDOWN})


@pytest.mark.parametrize("hook", ["Prolog", "TaskProlog"])
def test_a_sites_prolog_that_cannot_be_read_times_out_and_drains(door, mount, hook):
    with_a_script_on(mount, door, hook)
    mount.hang()
    assert (door.play("note task").status, door.notes) == ("Failed", [])
    (reason,) = door.drains
    assert f"{hook}.sh" in reason and "timed out" in reason


def test_private_directories_leave_such_a_task_prolog_to_its_own_timeout(door, mount):
    door.settings(PrivateDirs="/dev/shm")
    with_a_script_on(mount, door, "TaskProlog")
    mount.hang()
    assert door.play().status == "Failed" and "timed out" in door.drains[0]


@pytest.mark.parametrize("hook", ["TaskEpilog", "Epilog"])
def test_a_sites_epilog_whose_mount_hangs_under_the_job_times_out_and_drains(door, mount, hook):
    with_a_script_on(mount, door, hook)
    door.start("mark task; await gate")
    door.site.process("task")
    mount.hang()
    door.site.open_gate("gate")
    assert (door.finish().status, door.notes) == ("Completed", [])
    (reason,) = door.drains
    assert f"{hook}.sh" in reason and "timed out" in reason


@pytest.mark.parametrize(("hook", "status"), [("task_prolog", "Failed"), ("task_epilog", "Completed")])
def test_a_users_own_script_that_cannot_be_read_times_out_and_drains_nothing(door, mount, hook, status):
    with_a_script_on(mount, door, hook)
    mount.hang()
    assert (door.play().status, door.notes, door.drains) == (status, [], [])


def test_craned_is_answered_while_a_prolog_cannot_be_read_and_it_runs_once_it_can(node, mount):
    move_to(mount, Path(script := node.probed("Prolog")))
    mount.hang()
    job = node.job(prologs=[script]).start(wait=False)
    until(lambda: mount.asked, "a look at the script")
    assert job.extern.status() == "Configuring"
    mount.answer()
    job.extern.wait_for("Running")
    assert (node.seen.names, node.cranectld.drains) == (["Prolog"], [])


def test_a_companions_directory_that_cannot_be_listed_times_out_and_drains(node, mount):
    with CONFIG.open("a") as config:
        config.write(f"JobLifecycleHook:\n  Prolog: {CSUPERVISOR}-prolog\n  PrologTimeout: {SLOWDOWN}\n")
    move_to(mount, Path(node.script("prolog.d/50", "")).parent)
    mount.hang()
    job = node.job().start()
    chain = Chain(job, f"{CSUPERVISOR}-prolog")
    until(lambda: mount.asked, "a look at the directory")
    assert job.extern.check().ok
    assert (job.run(job.batch(TASK)), node.seen.names) == (("Failed", 329), [])
    (reason,) = until(lambda: node.cranectld.drains, "a drain")
    assert "prolog.d" in reason and "timed out" in reason
    chain.succeeded()


@through("run")
@pytest.mark.parametrize("named", ["prolog.d/*", "csupervisor-prolog"])
def test_a_directory_of_prologs_that_run_cannot_list_times_out_and_drains(door, mount, named):
    site = door.site
    move_to(mount, site.script("note Prolog", "prolog.d/50").parent)
    site.configure(Prolog=named, PrologTimeout=SLOWDOWN)
    mount.hang()
    assert (site.run("note task").status, site.notes) == (125, [])
    (reason,) = door.drains
    assert "prolog.d" in reason and "timed out" in reason


def test_a_config_that_does_not_answer_refuses_jobs_through_both_doors_and_drains(node, mount):
    """One test, so that the two waits are one."""
    move_to(mount, CONFIG)
    mount.hang()
    with (node.scratch / "stderr").open("w+") as stderr:
        run = node.bystander(CSUPERVISOR, "run", "--", node.probed("run"), env=node.craned.env, stderr=stderr)
        job = node.job().start(wait=False)
        assert job.extern.check().ok
        until(lambda: run.poll() is not None, "the end of run")
    assert (run.returncode, str(CONFIG) in Path(stderr.name).read_text()) == (125, True)
    until(lambda: job.extern.reports or "config.yaml" in job.extern.log.read_text(), "the refusal")
    mount.answer()
    (reason,) = until(lambda: node.cranectld.drains, "a drain")
    until(lambda: job.extern.reports or node.cranectld.statuses, "the extern step's verdict")
    if job.extern.sequence == ["Running"]:
        assert job.run(job.batch(TASK))[0] == "Failed"
    assert (str(CONFIG) in reason, node.seen.names) == (True, [])


def test_craned_is_answered_while_a_drain_waits_for_the_config(node, mount):
    move_to(mount, CONFIG)
    gate = node.gate()
    job = node.job(prologs=[node.script("bad", f"{gate}; exit 3")]).start(wait=False)
    gate.reached()
    mount.hang()
    gate.open()
    until(lambda: mount.asked or node.cranectld.drains, "a look at the config")
    assert job.extern.check().ok
    mount.answer()
    until(lambda: node.cranectld.statuses, "the job's failure")
    assert (len(node.cranectld.drains), job.end()) == (1, ("Failed", 329))


def test_a_glob_of_a_hook_that_this_node_never_runs_is_not_listed(node, mount):
    with CONFIG.open("a") as config:
        config.write(f"JobLifecycleHook:\n  CranectldProlog: {mount.path}/*\n")
    mount.hang()
    job = node.job().start()
    assert (job.run(job.batch("true")), node.cranectld.drains) == (("Completed", 0), [])


@through("run")
def test_a_link_to_a_hung_mount_costs_only_its_own_epilog(door, mount):
    site = door.site
    site.script("note sound", "epilog.d/10")
    move_to(mount, site.script("note hung", "epilog.d/20"))
    site.configure(Epilog="csupervisor-epilog", EpilogTimeout=SLOWDOWN)
    mount.hang()
    assert (site.run().status, site.notes, "epilog.d/20" in door.drains[0]) == (0, ["sound"], True)


def test_a_task_epilog_runs_although_the_jobs_directory_hangs(door, mount):
    door.hooks(TaskEpilog="#CHOOK --timeout 1 --on-failure drain\nnote $PWD")
    (mount.behind / "work").mkdir(0o755)
    door.start("mark task; await gate", cwd=str(mount.path / "work"))
    door.site.process("task")
    mount.hang()
    door.site.process("task").kill()
    assert (door.finish().status, door.notes, door.drains) == ("Failed", ["/"], [])


@pytest.mark.parametrize("hung", ["epilog.d", "epilog.d/50"])
def test_the_companion_returns_only_with_the_drain_of_an_epilog_that_cannot_be_read(node, mount, hung):
    with CONFIG.open("a") as config:
        config.write(f"JobLifecycleHook:\n  Epilog: {CSUPERVISOR}-epilog\n  EpilogTimeout: 4\n")
    node.script("epilog.d/50", "true")
    move_to(mount, CONFIG.parent / hung)
    job = node.job().start()
    mount.hang()
    assert (Chain.epilog(job, f"{CSUPERVISOR}-epilog").succeeded(), len(node.cranectld.drains)) == (True, 1)
    job.end()
