"""Limits, OOM verdicts, containment and ssh adoption, on the machine's cgroup version."""

import os

import pytest

from .standins import MIB, PROBE, SUCCESS, V2, alive, cgroups, resources, until

pytestmark = pytest.mark.kernel

CPUS = sorted(os.sched_getaffinity(0))
HOG = "tail /dev/zero"


def limits(name):
    """(CPU quota per 65536 µs, bytes of memory)"""
    cpu, memory = cgroups.directory(name, "cpu"), cgroups.directory(name)
    if V2:
        quota, period = (cpu / "cpu.max").read_text().split()
    else:
        quota, period = ((cpu / f"cpu.cfs_{file}_us").read_text() for file in ("quota", "period"))
    assert int(period) == 65536
    return int(quota), int((memory / ("memory.max" if V2 else "memory.limit_in_bytes")).read_text())


@pytest.mark.v1_guest
def test_a_step_and_each_task_get_their_own_limits(node):
    job = node.job(res=resources(1.0)).start()
    gate = node.gate()
    tasks = {0: resources(0.5, 40 * MIB), 1: resources(0.25, 60 * MIB)}
    frame = job.crun(f"{PROBE} task$CRANE_PROCID; {gate}", res=resources(1.0, 128 * MIB), task_res_map=tasks)
    step = job.launch(frame)
    gate.reached(2)
    user = f"{step.cgroup}/user"
    assert limits(user) == (65536, 128 * MIB)
    assert [limits(f"{user}/task_{n}") for n in tasks] == [(32768, 40 * MIB), (16384, 60 * MIB)]
    for n in tasks:
        assert {node.seen[f"task{n}"].cgroup(c) for c in cgroups.V1_CONTROLLERS} == {
            f"/crane/{user}/task_{n}"
        }
    leaf = cgroups.directory(f"{user}/task_0")
    swap = leaf / ("memory.swap.max" if V2 else "memory.memsw.limit_in_bytes")
    assert not swap.exists() or int(swap.read_text()) == (0 if V2 else 40 * MIB)
    assert not V2 or (leaf / "memory.high").read_text() == "max\n"
    gate.open()
    assert step.finish() == ("Completed", 0)


def test_a_step_has_at_least_50_mib(node, job):
    gate = node.gate()
    step = job.launch(job.crun(str(gate), res=resources(memory=40 * MIB)))
    gate.reached()
    assert limits(f"{step.cgroup}/user")[1] == 50 * MIB
    gate.open()
    step.finish()


@pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")
def test_each_task_is_bound_to_its_own_cores(node, job):
    tasks = {0: resources([CPUS[1]], 0), 1: resources([CPUS[0]], 0)}
    job.run(job.crun(f"{PROBE} task$CRANE_PROCID; exit", task_res_map=tasks))
    assert [int(node.seen[f"task{n}"].status["Cpus_allowed_list"]) for n in tasks] == [CPUS[1], CPUS[0]]


def test_a_limit_that_cannot_be_set_fails_the_step(node, job):
    beyond_the_kernels_largest_quota = resources(5e8)
    frame = job.batch(f"{PROBE} task", task_res_map={0: beyond_the_kernels_largest_quota})
    assert job.run(frame) == ("Failed", 322)
    assert node.seen.names == []


@pytest.mark.native
def test_a_job_of_64_mib_and_a_tenth_of_a_cpu_runs(node):
    job = node.job(res=resources(0.1, 64 * MIB), task_prologs=[node.script("nothing", "")]).start()
    assert job.run(job.batch("true")) == ("Completed", 0)


@pytest.mark.v1_guest
def test_only_the_step_that_overran_its_memory_is_out_of_memory(node, job):
    gate = node.gate()
    innocent = job.launch(job.batch(f"{gate}; exit 1"))
    gate.reached()
    small = {0: resources(memory=32 * MIB)}
    assert job.run(job.batch(f"exec {HOG}", task_res_map=small)) == ("OutOfMemory", 265)
    gate.open()
    assert innocent.finish() == ("Failed", 1)


@pytest.mark.parametrize(("code", "status"), [(7, "OutOfMemory"), (0, "Completed")])
def test_an_oom_kill_of_a_child_counts_only_if_the_task_fails(job, code, status):
    frame = job.batch(f"{HOG}; exit {code}", task_res_map={0: resources(memory=32 * MIB)})
    assert job.run(frame) == (status, code)


def test_a_reused_job_id_starts_with_fresh_counters(node):
    for body, result in [(f"exec {HOG}", ("OutOfMemory", 265)), ("exit 1", ("Failed", 1))]:
        job = node.job(42).start()
        assert job.run(job.batch(body, task_res_map={0: resources(memory=32 * MIB)})) == result
        job.end()


@pytest.mark.v1_guest
@pytest.mark.parametrize("cancelled", [True, False], ids=["cancelled", "exits"])
def test_every_descendant_is_gone_before_the_result_is_sent(node, job, cancelled):
    gate, orphans = node.gate(), node.gate()
    orphan = node.script("orphan", f"trap '' TERM HUP; {orphans}")
    step = job.launch(job.batch(f"setsid {orphan} & ({orphan} &); {gate}"))
    orphans.reached(2)
    step.terminate() if cancelled else gate.open()
    step.wait_for("Completing")
    assert not any(map(alive, orphans.arrivals))
    assert step.finish() == (("Cancelled", 265) if cancelled else ("Completed", 0))


def test_a_task_that_keeps_forking_is_killed_whole(node, job):
    runner = node.script("runner", 'setsid "$0" &')
    step = job.launch(job.batch(f"{runner}; {runner}; {PROBE} task; sleep 300"))
    assert alive(node.seen["task"].pid)
    step.terminate()
    assert step.finish() == ("Cancelled", 265)


@pytest.mark.v1_guest
def test_no_hook_or_task_inherits_the_supervisors_oom_score(node):
    # A raised score stands in for the immunity that only a more privileged root may grant.
    node.craned.program = node.script(
        "adjusted", f'echo 500 >/proc/self/oom_score_adj; exec {node.craned.program} "$@"'
    )
    names = ["prologs", "task_prologs", "task_epilogs", "epilogs"]
    job = node.job(**{name: [node.probed(name)] for name in names}).start()
    job.run(job.batch(f"{PROBE} task; exit"))
    job.end()
    assert [node.seen[name].oom_score_adj for name in [*names, "task"]] == [0] * 5


@pytest.mark.v1_guest
def test_logins_are_adopted_under_the_jobs_limits_and_end_with_it(node):
    job = node.job(res=resources([CPUS[-1]], 200 * MIB)).start()
    gate = node.gate()
    logins = [node.bystander("bash", "-c", f"{gate}; setsid sleep 300 & sleep 300") for _ in range(2)]
    assert [job.extern.adopt(login.pid) for login in logins] == [SUCCESS, SUCCESS]
    for login in logins:
        assert {cgroups.of_process(login.pid, c) for c in cgroups.V1_CONTROLLERS} == {
            "/crane/job_42/step_0/user"
        }
        assert os.sched_getaffinity(login.pid) == {CPUS[-1]}
    assert limits("job_42/step_0/user") == (65536, 200 * MIB)
    gate.open()
    until(lambda: len(cgroups.processes("job_42/step_0/user")) >= 4, "the logins' children")
    assert job.end() == ("Completed", 0)
    assert not any(alive(login.pid) for login in logins)


@pytest.mark.kernel
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_a_program_cannot_bind_itself_to_a_core_of_another_step(node):
    first, second = sorted(os.sched_getaffinity(0))[:2]
    job = node.job(res=resources([first, second])).start()
    frame = job.crun(
        f"taskset -c {first},{second} grep allowed_list /proc/self/status", res=resources([second])
    )
    assert job.run(frame) == ("Completed", 0)
    assert node.crun(frame).stdout[0].split()[1] == b"%d" % second
    assert V2 or not cgroups.directory(f"{job.cgroup}/step_1", "cpuset").exists()
