"""Nodes that are not set up as ours are: their locale, their cores, their user database and their swap."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from .doors import TIMEOUT, through
from .standins import HOME, MIB, PROBE, SUCCESS, V2, cgroups, pb, resources, until
from .standins.waiting import stalled

CPUS = sorted(os.sched_getaffinity(0))
GBK = r"\xb4\xc5\xc5\xcc"


@pytest.fixture(scope="module")
def gbk_locale(tmp_path_factory):
    directory = tmp_path_factory.mktemp("locales")
    subprocess.run(
        ["localedef", "-c", "-f", "GBK", "-i", "POSIX", directory / "zh_CN.GBK"], capture_output=True
    )
    env = {"LOCPATH": str(directory), "LANG": "zh_CN.GBK"}
    if subprocess.run(["locale", "charmap"], env=env, capture_output=True).stdout != b"GBK\n":
        pytest.skip("needs the package `locales`")
    return env


@pytest.fixture(params=[pytest.param("GBK", marks=pytest.mark.native), "ASCII"])
def locale(request):
    return (
        request.getfixturevalue("gbk_locale")
        if request.param == "GBK"
        else {"LC_ALL": "POSIX", "PYTHONUTF8": "0"}
    )


@pytest.mark.parametrize("hook", ["Prolog", "Epilog"])
def test_a_hook_that_fails_in_any_bytes_drains_in_any_locale(door, locale, hook):
    door.env |= locale
    door.hooks(**{hook: rf"printf '{GBK} 磁盘 😀 full\n' >&2; exit 3"})
    door.play()
    (reason,) = door.drains
    assert "exited 3" in reason and "磁盘 😀 full" in reason


def test_a_task_prologs_bytes_reach_the_task_unchanged_in_any_locale(door, locale):
    door.env |= locale
    door.hooks(TaskProlog=rf"printf 'export A={GBK}\xff磁😀\nprint {GBK}\n'")
    ended = door.play('printf %s "$A"')
    assert (ended.status, ended.stderr) == ("Completed", "")
    assert os.fsencode(ended.stdout) == b"\xb4\xc5\xc5\xcc\n\xb4\xc5\xc5\xcc\xff" + "磁😀".encode()


def test_a_frames_paths_and_variables_are_utf_8_in_any_locale(node, locale):
    node.craned.env |= locale
    job = node.job(name="作业😀", task_prologs=[node.script("前😀", "")]).start()
    frame = job.batch('echo "$A $CRANE_JOB_NAME"', stdout="%x.out", env={"A": "值😀"})
    assert job.run(frame) == ("Completed", 0)
    assert Path(HOME, "作业😀.out").read_text() == "值😀 作业😀\n"


@pytest.mark.parametrize("declared", [[*CPUS, 4000], [4000, 4001]], ids=["some-exist", "none-exists"])
@pytest.mark.kernel
@pytest.mark.lengthy
def test_a_job_with_cores_that_do_not_exist_runs_unpinned_and_the_log_says_so(node, declared):
    too_many = resources(declared)
    too_many.cpu_count = 1  # v1 refuses a quota above the test node's own
    job = node.job(res=too_many, prologs=[node.probed("Prolog")], task_epilogs=[node.probed("TaskEpilog")])
    assert job.start().run(job.batch(f"{PROBE} task; exit")) == ("Completed", 0)
    assert node.seen.names == ["Prolog", "task", "TaskEpilog"]
    assert node.seen["task"].status["Cpus_allowed"] in Path("/proc/self/status").read_text()
    assert "unpinned" in job.steps[1].log.read_text()


def start_until_it_asks(job, frame, is_asked):
    """The look-up may come before Starting, or only after ExecuteStep."""
    step = job.start_step(frame, wait=False)
    until(lambda: is_asked() or step.reports, "a look-up or a report")
    if step.sequence == ["Starting"]:
        assert step.execute() == SUCCESS
    until(is_asked, "a look-up")
    return step


@pytest.mark.parametrize("database", ["/etc/group", "/etc/passwd"])
def test_calls_are_answered_while_the_user_database_is_slow(node, database):
    node.craned.env["HOME"] = "/root"  # or Python looks it up as it starts
    job = node.job(prologs=[node.probed("Prolog")]).allocate()
    with stalled(database) as is_asked:
        assert start_until_it_asks(job, job.daemon(), is_asked).check().ok
    job.extern.wait_for("Running")
    with stalled(database) as is_asked:
        step = start_until_it_asks(job, job.batch("id -G", gid=[2000]), is_asked)
        assert step.check().ok and step.change_time(limit=1800)
    step.wait_for("Starting")
    step.executed_at or step.execute()
    assert (step.finish(), Path(HOME, "Crane-42.out").read_text()) == (("Completed", 0), "2000 1000\n")


def test_a_step_can_be_cancelled_while_the_user_database_is_slow(node, job):
    with stalled("/etc/group") as is_asked:
        step = start_until_it_asks(job, job.batch(f"{PROBE} task", gid=[2000]), is_asked)
        assert step.terminate()
    assert (step.finish()[0], node.seen.names) == ("Cancelled", [])


def test_a_pty_step_asks_the_user_database_nothing_once_it_knows_its_user(node, job):
    """The worker would be the one to wait, and craned's calls with it."""
    gate = node.gate()
    streams = {"stdin": "0", "stdout": "0", "stderr": "none"}
    step = job.launch(job.crun("true", task_prolog=node.script("held", gate), meta={"pty": True}, **streams))
    gate.reached()
    with stalled("/etc/group") as is_asked:
        gate.open()
        until(lambda: is_asked() or len(step.reports) == 2, "a look-up or the result")
        assert not is_asked()
    assert step.finish() == ("Completed", 0)


def test_pruning_does_not_keep_craned_waiting_for_the_exit(node, job):
    (index := Path("/var/lib/csupervisor/index/open.lines")).parent.mkdir(0o700, exist_ok=True)
    index.touch(0o600)
    with stalled(index) as is_asked:
        assert job.run(job.batch("true")) == ("Completed", 0)
        until(is_asked, "the pruning")


@pytest.mark.parametrize("swap", [0, 32 * MIB])
@pytest.mark.kernel
@pytest.mark.lengthy
def test_a_step_may_swap_what_craned_allows_beyond_its_memory(node, job, swap):
    gate = node.gate()
    allowed = pb.Resources(cpu_count=1, memory_bytes=64 * MIB, memory_sw_bytes=64 * MIB + swap)
    step = job.launch(job.batch(gate, res=allowed))
    gate.reached()
    name = "memory.swap.max" if V2 else "memory.memsw.limit_in_bytes"
    files = [cgroups.directory(f"{step.cgroup}/{leaf}") / name for leaf in ("user", "user/task_0")]
    limits = {int(file.read_text()) for file in files if file.exists()}
    gate.open()
    step.finish()
    if not limits:
        pytest.skip("this kernel does not account for swap")
    assert limits == {swap if V2 else 64 * MIB + swap}


def test_the_epilog_gets_the_exit_code_with_no_help_from_the_clock_or_the_records(node):
    """Records are in order of the time of day, which here goes back 8 h between two runs of a job."""
    jobs, ahead = Path("/var/lib/csupervisor/jobs"), time.time() + 8 * 3600
    for code in (3, 4):
        job = node.job(42, epilogs=[node.probed("Epilog")]).start()
        job.run(job.batch(f"exit {code}", start_time={"seconds": int(ahead if code == 3 else time.time())}))
        shutil.rmtree(jobs)
        job.end()
        assert node.leftovers() == []
    assert [seen.env["CRANE_JOB_EXIT_CODE"] for seen in node.seen.all("Epilog")] == ["3", "4"]


@through("batch")
@pytest.mark.parametrize("hook", ["TaskProlog", "Epilog"])
def test_a_hooks_orphan_ends_at_its_timeout_under_a_hard_limit_on_locks(door, hook):
    """The task looks for a prolog's. An Epilog is outside the job by then, where no cgroup is its alone."""
    door.wrapper = ["prlimit", "--locks=1000"]
    header = f"#CHOOK --timeout {TIMEOUT} --on-failure warn"
    door.hooks(**{hook: f"{header}\n(setsid {door.site.script('linger orphan')} &); sleep 200"})
    assert (
        door.play("read -r pid _ <$site/orphan.stat && [ -e /proc/$pid ] && note alive; :").status
        == "Completed"
    )
    assert (door.site.process("orphan").alive, door.notes) == (False, [])
