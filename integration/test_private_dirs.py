"""PrivateDirs: what a job sees, what stays on the node, and that the rest goes."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from .doors import ALL, JOB, through
from .local import becoming
from .mishaps import boot_again, halt, tmpfs
from .standins import HOME, processes, until
from .standins.node import CONFIG

LOOK = "$(echo $(ls -A /tmp) / $(ls -A /dev/shm) / $(ipcs -m | grep -c alice))"
WRITE = "touch /tmp/t /dev/shm/s; ipcmk -M 4096 >/dev/null"


@pytest.fixture
def base():
    yield (path := Path(tempfile.mkdtemp(dir="/var/tmp")))
    shutil.rmtree(path)


@pytest.fixture
def on_node():
    """A directory of alice's in the node's /tmp. Its name also begins those of files that go after the test."""
    os.chown(path := tempfile.mkdtemp(dir="/tmp"), 1000, 1000)
    yield Path(path)
    subprocess.run(f"rm -rf {path}*", shell=True, check=True)


@pytest.fixture
def private(door, base):
    door.settings(PrivateDirs="/tmp, /dev/shm", PrivateBase=base)
    yield door
    until(lambda: not any(base.iterdir()) and not holders(), "the job's directories to go")


def holders():
    return [pid for pid in processes.pids() if "] private directories" in processes.title(pid)]


def alices_job(node, base, **hooks):
    CONFIG.write_text(
        f"ControlMachine: ctld\nCsupervisor: {{PrivateDirs: '/tmp,/dev/shm', PrivateBase: {base}}}"
    )
    return node.job(**hooks).start()


def output(job):
    return Path(HOME, f"Crane-{job.id}.out").read_text()


@through(*ALL)
def test_a_task_and_its_hooks_share_what_the_node_does_not_see(private):
    private.hooks(TaskProlog=f"note {LOOK}; {WRITE}", task_epilog=f"note {LOOK}")
    private.start(f"note {LOOK} $(stat -c %a /tmp /dev/shm); await go")
    private.site.wait_for_note("t / s / 1 1777 1777")
    assert not (os.path.exists("/tmp/t") or os.path.exists("/dev/shm/s"))
    assert "alice" not in subprocess.getoutput("ipcs -m")
    private.site.open_gate("go")
    ended = private.finish()
    assert (ended.status, ended.lines) == ("Completed", [])
    assert private.notes == ["/ / 0", "t / s / 1 1777 1777", "t / s / 1"]


@pytest.mark.kernel
def test_a_jobs_steps_share_them_and_another_job_of_the_same_user_does_not(node, base):
    gate, first, second = node.gate(), alices_job(node, base), alices_job(node, base)
    first.launch(first.batch(f"{WRITE}; {gate}"))
    gate.reached()
    frame = first.crun(f"echo {LOOK}; ls {base}/*/tmp")
    assert (first.run(frame), node.crun(frame).stdout[0]) == (("Failed", 2), b"t / s / 1\n")
    assert (second.run(second.batch(f"echo {LOOK}")), output(second)) == (("Completed", 0), "/ / 0\n")
    gate.open()


def test_the_steps_of_an_allocation_share_them_and_its_command_does_not(door, base):
    door.site.configure(f"Csupervisor: {{PrivateDirs: /tmp, PrivateBase: {base}}}")
    done = door.site.alloc(
        "csupervisor run -- touch /tmp/mine; csupervisor run -- ls /tmp; test ! -e /tmp/mine"
    )
    assert (done.status, done.stdout, list(base.iterdir())) == (0, "mine\n", [])


def test_roots_hooks_are_told_where_it_is_and_what_the_prolog_mounts_reaches_the_job(private):
    mount = 'mkdir "$CRANE_JOB_TMP/data" && mount -t tmpfs none "$CRANE_JOB_TMP/data" && touch "$CRANE_JOB_TMP/data/x"'
    private.hooks(
        Prolog=mount, Epilog='note $(ls "$CRANE_JOB_PRIVATE_ROOT/tmp"); umount "$CRANE_JOB_TMP/data"'
    )
    assert private.play("note $(ls /tmp/data) ${CRANE_JOB_TMP-unset}; touch /tmp/left").status == "Completed"
    assert private.notes == ["x unset", "data left"]


def test_a_work_directory_beneath_tmp_is_the_nodes_also_through_a_link(private, on_node):
    (work := on_node / "a/b").mkdir(parents=True)
    os.chown(work, 1000, 1000)
    Path(link := f"{on_node}-link").symlink_to(work)
    ended = private.play("echo kept >result; note $(ls /tmp)", cwd=link)
    assert (ended.status, ended.lines, (work / "result").read_text()) == ("Completed", [], "kept\n")
    assert private.notes == [f"{on_node.name} {on_node.name}-link"]


def test_a_user_whose_work_directory_is_tmp_itself_is_told(private):
    (line,) = private.play(cwd="/tmp").lines
    assert "the work directory /tmp is private to this job; what is written there is deleted" in line


@pytest.mark.parametrize("name", ["{}.out", "{}/out"])
def test_an_output_file_in_tmp_stays_on_the_node(node, base, on_node, name):
    job, path = alices_job(node, base), name.format(on_node)
    assert job.run(job.batch(f"echo one; wc -l <{path}", stdout=path)) == ("Completed", 0)
    job.end()
    assert (Path(path).read_text(), os.stat(path).st_uid) == ("one\n1\n", 1000)


def test_a_step_that_the_job_submits_writes_to_the_jobs_own_tmp(node, base, on_node):
    job, gate, path = alices_job(node, base), node.gate(), f"{on_node}.%t"
    Path(f"{on_node}.0").write_text("root's")
    primary = job.launch(job.batch(f"{gate}; cat {on_node}.0"))
    env = {"CRANE_JOB_ID": str(job.id), "CRANE_STEP_ID": "1"}
    assert job.run(job.crun("echo inner", stdout=path, env=env)) == ("Completed", 0)
    gate.open()
    assert (primary.finish(), output(job)) == (("Completed", 0), "inner\n")
    assert Path(f"{on_node}.0").read_text() == "root's"


def test_a_link_that_the_job_has_planted_is_never_mounted_on(node, base, on_node):
    job, gate = alices_job(node, base), node.gate()
    job.launch(job.batch(f"ln -s /etc {on_node}; {gate}"))
    gate.reached()
    frame = job.crun("ls /etc/passwd", cwd=str(on_node))
    assert (job.run(frame), node.crun(frame).stdout[0]) == (("Completed", 0), b"/etc/passwd\n")
    gate.open()


def test_removal_stays_in_the_jobs_tree_whatever_is_in_it(door, base, on_node):
    (on_node / "precious").touch()
    (outside := Path(tempfile.mkdtemp(dir=base))).joinpath("precious").touch()  # on the same file system
    door.settings(PrivateDirs="/tmp", PrivateBase=base)
    door.hooks(Prolog=f'mkdir "$CRANE_JOB_TMP/bound" && mount --bind {outside} "$CRANE_JOB_TMP/bound"')
    deep = "mkdir -p $(printf 'd/%.0s' {1..1500})"
    body = f"cd /tmp; ln -s {outside} link; ln -s / top; mkdir shut; touch shut/x; chmod 0 shut; {deep}"
    assert door.play(body, cwd=str(on_node)).status == "Completed"
    (tmp,) = base.glob("csupervisor-job-*/tmp")
    until(lambda: os.listdir(tmp) == ["bound"] and not processes_in_removal(), "all else to go")
    assert ((outside / "precious").exists(), (on_node / "precious").exists()) == (True, True)
    subprocess.run(["umount", tmp / "bound"], check=True)
    assert door.command("recover") == 0
    until(
        lambda: not (tmp.parent.exists() or os.listdir(door.state / "removals")), "the removal to be resumed"
    )


def processes_in_removal():
    return [pid for pid in processes.pids() if "rm -rf" in processes.title(pid)]


def test_a_job_does_not_wait_for_a_slow_removal(private, base):
    private.hooks(Epilog='touch "$CRANE_JOB_TMP/x"')
    slow = private.site.script(f'[[ $* != *{base}* ]] || await removed; exec /var/tmp/real-rm "$@"')
    shutil.copy("/bin/rm", "/var/tmp/real-rm")
    subprocess.run(["mount", "--bind", slow, "/bin/rm"], check=True)
    try:
        if private.local:
            assert private.play().status == "Completed"
        else:
            private.start()
            private.step.finish()
            private.job.end()
            later = private.node.job(43).start()
            assert later.run(later.batch("true")) == ("Completed", 0)
            later.end()
        assert list(base.glob(f"csupervisor-job-{JOB}.*/tmp/x"))
    finally:
        private.site.open_gate("removed")
        subprocess.run(["umount", "--lazy", "/bin/rm"], check=True)


def kill_the_tasks_supervisor(door):
    door.process.kill() if door.local else door.step.kill_worker()


@pytest.mark.kernel
def test_a_recovered_task_epilog_has_the_same_ones(private):
    private.hooks(TaskEpilog=f"note {LOOK}")
    private.start(f"{WRITE}; linger task")
    private.site.process("task")
    kill_the_tasks_supervisor(private)
    assert private.command("recover") == 0
    private.site.wait_for_note("t / s / 1")
    private.local or private.job.end()


@pytest.mark.native
@pytest.mark.parametrize("lost", [False, True], ids=["kept", "emptied at boot"])
def test_after_a_reboot_a_task_epilog_never_has_the_nodes_tmp(private, base, lost):
    private.hooks(TaskEpilog=f"note {LOOK}")
    private.start(f"{WRITE}; linger task")
    private.site.process("task")
    halt(private)
    for pid in holders():
        processes.end(pid)
    for root in base.iterdir() if lost else ():
        shutil.rmtree(root)
    boot_again(private.state)
    assert (private.command("recover"), private.notes) == (0, ["/ / 0" if lost else "t / / 0"])


def test_no_step_starts_once_the_namespaces_are_lost(node, base):
    job = alices_job(node, base)
    processes.end(*holders())
    assert job.run(job.batch("echo ran")) == ("Failed", 323)
    assert "its namespaces are gone" in output(job) and node.cranectld.drains == []


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (
            {"PrivateDirs": "/tmp", "PrivateBase": "/no/such"},
            "PrivateBase: cannot use /no/such: No such file",
        ),
        ({"PrivateDirs": "/tmp", "PrivateBase": HOME}, "belongs to uid 1000"),
        ({"PrivateDirs": "/tmp, /no/such"}, "PrivateDirs: /no/such is not a directory"),
        ({"PrivateDirs": "tmp"}, "config.yaml:"),
        ({"Limits": "{nofile: unlimited}"}, "cannot raise nofile to unlimited: the kernel allows"),
    ],
)
def test_a_setting_that_cannot_be_honoured_refuses_the_job_and_tells_its_user(door, settings, words):
    door.settings(**settings)
    door.hooks(Prolog="note prolog", TaskProlog="note task prolog")
    if door.local:
        door.start("note task")
        done = door.process.wait()
        assert (done.status, done.said(words), door.notes, door.drains) == (125, True, [], [])
    else:
        ended = door.play("note task")
        assert (ended.status, words in ended.stderr, door.notes) == ("Failed", True, [])
        assert door.step.sequence[-1] == "Completing(Failed, 328)" and words in door.drains[0]


@through("run")
def test_a_user_can_rehearse_them_without_root(door, users_can_run_it, on_node):
    site = door.site
    if subprocess.run([*becoming("alice"), "unshare", "--user", "true"]).returncode:
        pytest.skip("this machine gives users no namespaces")
    site.configure("Csupervisor: {PrivateDirs: '/tmp,/dev/shm'}", TaskProlog=site.script(WRITE))
    site.wrapper = becoming("alice")
    body = f"note $UID {LOOK}; mkdir -p /tmp/a/b; touch /tmp/a/b/c; chmod 0 /tmp/a/b /tmp/a; touch kept"
    done = site.run(body, "-D", on_node)
    assert (done.status, site.notes) == (0, [f"1000 t {on_node.name} / s / 1"])
    until(lambda: not list(Path("/tmp").glob("csupervisor-job-*")), "its directories to go")
    assert (on_node / "kept").exists()


def test_a_step_that_cannot_hear_of_them_does_not_start_without_them(node, base):
    job = alices_job(node, base)
    os.unlink(f"/run/csupervisor/job_{job.id}.sock")
    assert (job.run(job.batch("echo ran")), "ran" in output(job).split()) == (("Failed", 329), False)


@through("run")
@pytest.mark.parametrize("flag", ["-D", "-o"])
def test_a_name_that_the_node_has_replaced_between_two_steps_means_the_new_file(door, base, on_node, flag):
    door.site.configure(f"Csupervisor: {{PrivateDirs: /tmp, PrivateBase: {base}}}")
    path, inside = f"{on_node}.x", "/result" if flag == "-D" else ""
    make, write = (f"mkdir {path};", ">result") if inside else ("", "")
    step = f"{make} csupervisor run {flag} {path} -- sh -c 'echo %d {write}'"
    assert door.site.alloc(f"{step % 1}; mv {path} {path}.1; {step % 2}").status == 0
    assert [Path(name + inside).read_text() for name in (f"{path}.1", path)] == ["1\n", "2\n"]


def test_output_is_kept_in_a_directory_that_a_task_prolog_makes_and_through_two_links(node, base, on_node):
    prolog = node.script("p", f"mkdir -p {on_node}.new/deep")
    job = alices_job(node, base, task_prologs=[prolog])
    Path(HOME, "err").symlink_to(f"{on_node}.link")
    Path(f"{on_node}.link").symlink_to(f"{HOME}/real")
    frame = job.batch("echo out; echo err >&2", stdout=f"{on_node}.new/deep/out", stderr=f"{HOME}/err")
    assert job.run(frame) == ("Completed", 0)
    assert (Path(f"{on_node}.new/deep/out").read_text(), Path(HOME, "real").read_text()) == ("out\n", "err\n")


def test_a_step_is_told_if_it_works_in_the_jobs_own_tmp_and_refused_if_nobody_would_read_that(node, base):
    job = alices_job(node, base, prologs=[node.script("p", 'mkdir -m 777 "$CRANE_JOB_TMP/w"')])
    Path(HOME, "scratch").symlink_to("/tmp")
    gate = node.gate()
    job.launch(job.batch(gate))
    for cwd in (f"{HOME}/scratch", "/tmp/w"):
        frame = job.crun("true", cwd=cwd)
        assert job.run(frame) == ("Completed", 0)
        assert f"the work directory {cwd} is private".encode() in node.crun(frame).stderr
    assert job.run(job.crun("true", stdout="/tmp/w/o%t", stderr="/tmp/w/o%t")) == ("Failed", 323)
    gate.open()


def test_a_job_that_fills_the_base_drains_nothing_and_the_next_goes_back_to_the_queue(node, base):
    node.craned.env["CSUPERVISOR_REQUEUE_SECONDS"] = "0"
    with tmpfs(base, "nr_inodes=50,mode=755"):
        first, gate = alices_job(node, base), node.gate()
        first.launch(first.batch(f"cd /tmp; touch $(seq 50); {gate}"))
        gate.reached()
        second = alices_job(node, base)
        assert (second.run(second.batch("true")), node.cranectld.drains) == (("Failed", 328), [])
        assert "No space left on device" in output(second)
        gate.open()
        for job in (first, second):
            job.end()
        assert (node.leftovers(), list(base.iterdir())) == ([], [])
