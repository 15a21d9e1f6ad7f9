"""`run` and `alloc` on real cgroups: who is placed where, limits, usage and removal."""

import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.harness import NO_CGROUPS, until

from .local import MIB, V2, Tree, becoming, cgroups_of, hog, local_site

pytestmark = pytest.mark.kernel

HOOKS = "CrunProlog CranectldProlog Prolog TaskProlog TaskEpilog CrunEpilog Epilog CranectldEpilog".split()  # noqa: SIM905
OPTIONAL_FILES = ("memory.memsw.", "memory.swap.max", "memory.peak", "memory.max_usage", "cgroup.kill")


@pytest.fixture
def site():
    with local_site() as site:
        yield site


def where(name):
    return f'echo "$(</proc/self/cgroup)" >"$site/{name}.cgroup"'


def places(site):
    return {path.stem: cgroups_of(path.read_text()) for path in site.directory.glob("*.cgroup")}


def ours():
    return cgroups_of(Path("/proc/self/cgroup").read_text())


@pytest.mark.parametrize(
    ("flags", "inside"),
    [
        ("", {}),
        ("Contain", {"Prolog": "step_0/user"}),
        ("RunInJob", {"Prolog": "step_0/system", "Epilog": "step_0/system"}),
    ],
)
def test_each_hook_runs_in_its_own_place_and_nothing_is_left(site, flags, inside):
    site.hooks(
        **{
            hook: f'{where(hook)}; [ -d "$CRANE_JOB_CGROUP" ] && note {hook} $CRANE_JOB_CGROUP; :'
            for hook in HOOKS
        }
    )
    site.configure(PrologFlags=flags)
    done = site.run(where("task"), "--job-id", 7)
    assert (done.status, done.messages) == (0, [])
    inside = inside | dict.fromkeys(["TaskProlog", "task", "TaskEpilog"], "step_1/user/task_0")
    expected = {name: {f"{site.tree.path}/crane/job_7/{path}"} for name, path in inside.items()}
    assert places(site) == dict.fromkeys(HOOKS, ours()) | expected
    told = ["Prolog", "TaskProlog", "TaskEpilog", "Epilog"]
    assert site.notes == [f"{hook} {site.tree.directory()}/crane/job_7" for hook in told]
    assert site.tree.below() == []


def test_by_default_a_job_goes_beneath_its_caller_and_leaves_that_cgroup_as_it_was(site):
    site.wrapper = site.tree.entering()
    done = site.run(where("task$CRANE_PROCID"), "--job-id", 7, "-n2", "--mem", "100M")
    assert (done.status, done.messages) == (0, [])
    user = f"{site.tree.path}/crane/job_7/step_1/user"
    assert places(site) == {f"task{rank}": {f"{user}/task_{rank}"} for rank in range(2)}
    assert site.tree.below() == []
    assert subprocess.run([*site.wrapper, "true"]).returncode == 0


@pytest.mark.skipif(not V2, reason="needs cgroup v2")
def test_a_shared_v2_cgroup_gives_containment_and_refuses_a_limit(site):
    site.wrapper = site.tree.entering()
    site.hooks(CrunProlog="note hook")
    with subprocess.Popen([*site.wrapper, "sh", "-c", "echo; read x"], stdin=-1, stdout=-1) as neighbour:
        neighbour.stdout.readline()
        refused = site.run("true", "--mem", "100M")
        assert (refused.status, site.notes) == (125, [])
        assert refused.said("--mem cannot be enforced")
        assert site.run("(linger orphan &); seen orphan").status == 0
    assert (site.survivors(), site.tree.below()) == ([], [])


@pytest.mark.skipif(not V2, reason="needs cgroup v2")
def test_a_run_that_has_just_recovered_a_job_can_still_take_its_own_cgroup(site):
    site.hooks(Epilog="note Epilog")
    killed = site.start_job("linger task")
    site.process("task")
    killed.kill()
    with closing(Tree()) as own:
        site.wrapper = own.entering()
        assert site.run("true", "--mem", "100M").status == 0
    assert site.notes == ["Epilog", "Epilog"]


def test_the_commands_of_an_allocation_stay_outside_and_its_steps_go_inside(site):
    task = site.script(where("task"))
    site.alloc(f"{where('command')}; csupervisor run -- {task}", "--job-id", 7)
    assert places(site) == {"command": ours(), "task": {f"{site.tree.path}/crane/job_7/step_1/user/task_0"}}
    assert site.tree.below() == []


@pytest.mark.native
def test_the_cgroup_root_may_be_given_as_a_directory(site):
    site.call("run", "--cgroup-root", site.tree.directory(), "--job-id", 7, "--", site.script(where("task")))
    assert places(site) == {"task": {f"{site.tree.path}/crane/job_7/step_1/user/task_0"}}


@pytest.mark.native
def test_a_cgroup_root_that_is_no_cgroup_is_refused(site):
    done = site.call("run", "--cgroup-root", site.directory, "--", "true")
    assert done.status == 125
    assert done.said("--cgroup-root", site.directory)
    assert not (site.directory / "crane").exists()


def test_the_cpu_quota_throttles_each_task(site):
    job = site.start_job(
        "mark task$CRANE_PROCID; until [ -e gate ]; do :; done", "-n2", "-c.125", "--job-id=7"
    )
    top = site.tree.directory("cpu") / "crane/job_7"
    leaves = [top / f"step_1/user/task_{rank}" for rank in range(2)]
    for rank, leaf in enumerate(leaves):
        site.process(f"task{rank}")
        until(lambda leaf=leaf: "nr_throttled 0\n" not in (leaf / "cpu.stat").read_text(), "throttling")
    names = ["cpu.max"] if V2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    quotas = [" ".join((path / name).read_text().strip() for name in names) for path in [top, *leaves]]
    site.open_gate("gate")
    assert (job.wait().status, quotas) == (0, ["16384 65536", "8192 65536", "8192 65536"])


def test_a_task_that_overruns_its_memory_is_named_and_its_epilogs_run(site):
    site.hooks(
        TaskEpilog="note $CRANE_PROCID $CRANE_TASK_EXIT_CODE", Epilog="note peak $CRANE_JOB_MAX_MEMORY"
    )
    task = f"((CRANE_PROCID)) && {{ seen sibling; exec {hog(200)}; }}; mark sibling; await gate; exit 1"
    job = site.start_job(task, "-n2", "--mem", "60M")
    site.wait_for_note("1 137")
    site.open_gate("gate")
    done = job.wait()
    assert (done.status, site.notes[:2]) == (137, ["1 137", "0 1"])
    assert [line.split(":")[1] for line in done.messages if "out of memory" in line] == [" task 1"]
    assert 50 * MIB < int(site.notes[2].split()[1]) <= 61 * MIB


def test_an_oom_kill_is_not_blamed_on_another_step(site):
    quiet, greedy = (
        site.script("mark quiet; await gate; exit 1"),
        site.script(f"seen quiet; {hog(200)}; exit 2"),
    )
    steps = f"csupervisor run -- {quiet} 2>quiet.err & csupervisor run -- {greedy} 2>greedy.err; note $?"
    site.alloc(f"{steps}; touch gate; wait $!; note $?", "--mem", "60M")
    assert site.notes == ["2", "1"]
    assert "out of memory" in (site.directory / "greedy.err").read_text()
    assert (site.directory / "quiet.err").read_text() == ""


@pytest.mark.native
@pytest.mark.parametrize(("code", "status"), [(0, "Completed"), (1, "OutOfMemory")])
def test_an_oom_kill_is_the_verdict_only_of_a_task_that_fails(site, code, status):
    assert site.run(f"{hog(200)}; exit {code}", "--mem", "60M").status == code
    assert site.show()["status"] == status


@pytest.mark.parametrize("hook", ["Prolog", pytest.param("TaskProlog", marks=pytest.mark.native)])
def test_a_hook_inside_the_job_is_held_to_its_memory(site, hook):
    site.hooks(**{hook: f"exec {hog(200)}"})
    site.configure(PrologFlags="Contain")
    done = site.run("note task", "--mem", "60M")
    assert (done.status, site.notes) == (125, [])
    assert done.said(hook, "out of memory")


@pytest.mark.native
def test_a_tiny_memory_limit_is_raised_to_craneds_floor(site):
    name = "memory.max" if V2 else "memory.limit_in_bytes"
    site.hooks(Prolog=f"note $(<$CRANE_JOB_CGROUP/{name})")
    assert (site.run(hog(20), "--mem", "1K").status, site.notes) == (0, [str(50 * MIB)])


@pytest.mark.native
@pytest.mark.parametrize("flag", ["--mem 200M", "-c 2"])
def test_a_step_cannot_ask_for_more_than_its_allocation(site, flag):
    done = site.alloc(f"csupervisor run {flag} -- touch ran", "--mem", "100M", "-c1")
    assert (done.status, (site.directory / "ran").exists()) == (125, False)
    assert done.said("the allocation holds")


def test_usage_is_the_jobs_own_and_starts_afresh_when_an_id_is_used_again(site):
    site.hooks(Epilog="note $CRANE_JOB_CPU_SECONDS $CRANE_JOB_MAX_MEMORY")
    burn = "until read -ra stat </proc/$$/stat && ((stat[13] + stat[14] >= 100)); do :; done"
    assert site.run(f"{hog(70)}; {hog(300)}; {burn}; exit 1", "--job-id=7", "--mem=100M").said(
        "out of memory"
    )
    assert site.run("exit 1", "--job-id=7", "--mem=100M").messages == []
    (first_cpu, first_memory), (second_cpu, second_memory) = (map(float, note.split()) for note in site.notes)
    assert 0 < second_cpu < 0.9 <= first_cpu < 60
    assert 0 < second_memory < 30 * MIB < 70 * MIB <= first_memory


@pytest.mark.native
def test_an_id_whose_cgroup_exists_is_taken_and_that_cgroup_is_left_alone(site):
    (site.tree.directory() / "crane/job_4000000001").mkdir(parents=True)
    assert site.run("true", "--job-id", 4000000001).said("taken")
    assert site.run("echo $CRANE_JOB_ID").stdout == "4000000002\n"
    assert site.tree.below() == ["crane", "crane/job_4000000001"]


@pytest.mark.native
def test_jobs_of_different_state_directories_share_a_cgroup_root(site):
    jobs = [site.start_job("true", "--state-dir", f"state{n}", "--mem", "60M") for n in range(12)]
    assert [job.wait()[::2] for job in jobs] == [(0, "")] * 12
    assert site.tree.below() == []


def test_cgroups_that_a_task_made_and_froze_go_with_it(site):
    inner = site.tree.directory("freezer") / "crane/job_7/step_1/user/task_0/inner"
    freeze = f"echo 1 >{inner}/cgroup.freeze" if V2 else f"echo FROZEN >{inner}/freezer.state"
    task = f"linger frozen & seen frozen; mkdir {inner} && echo $! >{inner}/cgroup.procs && {freeze}"
    assert site.run(task, "--job-id", 7)[::2] == (0, "")
    assert (site.survivors(), site.tree.below()) == ([], [])


def test_a_kernel_without_the_optional_files_runs_the_job(site):
    hide = f"""
import os, sys
def audit(event, arguments):
    if event == "open" and str(arguments[0]).rpartition("/")[2].startswith({OPTIONAL_FILES}):
        os.mknod("{site.directory}/asked-%d" % int.from_bytes(os.urandom(4)))
        raise FileNotFoundError(2, "No such file or directory")
del sys.argv[0]
sys.addaudithook(audit)
from csupervisor.cli import main
main()
"""
    site.wrapper = [sys.executable, "-c", hide]
    site.hooks(Epilog="note ${CRANE_JOB_MAX_MEMORY-unknown}")
    done = site.run("(linger orphan &); seen orphan", "--mem", "100M", "--cgroup-root", site.tree.path)
    assert (done.status, done.messages) == (0, [])
    assert (site.notes, site.survivors(), site.tree.below()) == (["unknown"], [], [])
    assert list(site.directory.glob("asked-*"))


@pytest.mark.native
@pytest.mark.skipif(V2, reason="only v1's freezer can hold a process against SIGKILL")
def test_a_cgroup_that_will_not_empty_drains_the_node_and_names_the_survivor(site):
    site.hooks(Epilog="note epilog")
    with closing(Tree(["freezer"])) as ice:
        state = ice.directory("freezer") / "freezer.state"
        job = site.start_job("linger stuck & await gate")
        stuck = site.process("stuck")
        until(lambda: Path(f"/proc/{stuck.pid}/comm").read_text() == "sleep\n")
        try:
            state.with_name("cgroup.procs").write_text(str(stuck.pid))
            state.write_text("FROZEN")
            until(lambda: state.read_text() == "FROZEN\n")
            site.open_gate("gate")
            assert (job.wait().status, site.notes) == (0, ["epilog"])
        finally:
            state.write_text("THAWED")
            stuck.kill()
    assert f"pid {stuck.pid} (sleep, state " in site.node()["reason"]
    assert len(site.node()["reasons"]) == 1


def test_recovery_empties_and_removes_the_cgroups_and_runs_epilogs_where_they_belong(site):
    site.hooks(TaskEpilog=where("TaskEpilog"), Epilog=f"{where('Epilog')}; note $CRANE_JOB_MAX_MEMORY")
    site.configure(PrologFlags="RunInJob")
    job = site.start_job(
        f"{hog(30)}; ulimit -S -x hard; (linger orphan &); seen orphan; linger task", "--job-id=7"
    )
    site.process("task")
    job.kill()
    assert site.call("recover").status == 0
    top = f"{site.tree.path}/crane/job_7"
    assert places(site) == {"TaskEpilog": {f"{top}/step_1/user/task_0"}, "Epilog": {f"{top}/step_0/system"}}
    assert int(site.notes[0]) >= 30 * MIB
    assert (site.survivors(), site.tree.below()) == ([], [])


def test_recovery_leaves_nothing_in_the_callers_own_cgroup(site):
    site.wrapper = site.tree.entering()
    job = site.start_job("linger task")
    site.process("task")
    job.kill()
    wrapper, site.wrapper = site.wrapper, []
    assert site.call("recover").status == 0
    assert site.tree.below() == []
    assert subprocess.run([*wrapper, "true"]).returncode == 0


def test_recovery_spares_a_later_job_that_has_the_dead_ones_name(site):
    site.hooks(Epilog="note $CRANE_JOB_NAME")
    dead = site.start_job("linger dead", "--job-id=7", "-Jdead")
    site.process("dead")
    dead.kill()
    site.tree.close()
    for directory in site.tree.directories:
        directory.mkdir()
    live = site.start_job("mark live; await gate", "--job-id=7", "-Jlive", "--state-dir=other")
    site.process("live")
    assert site.call("recover").status == 0
    site.open_gate("gate")
    assert (live.wait().status, site.notes) == (0, ["dead", "live"])


def test_a_user_gets_limits_in_a_cgroup_that_is_delegated_to_them(site, users_can_run_it):
    for directory in site.tree.directories:
        for path in [directory, *directory.glob("cgroup.*"), *directory.glob("tasks")]:
            os.chown(path, 1000, 1000)
    site.wrapper = [*site.tree.entering(), *becoming("alice")]
    done = site.run(f"exec {hog(200)}", "--mem", "60M")
    assert (done.status, site.tree.below()) == (137, [])
    assert done.said("out of memory")
    assert not done.said(NO_CGROUPS)
