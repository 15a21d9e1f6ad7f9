"""GPU jobs through both doors, with device nodes that the kernel really guards."""

import json
import os
import stat
from pathlib import Path

import pytest

from .doors import where
from .mishaps import STATE, boot_again, halt_node
from .standins import BOB, HOME, MIB, V2, cgroups, resources, until
from .standins.node import CONFIG
from .test_craned_devices import deny  # noqa: F401

pytestmark = pytest.mark.kernel

NUMBERS = {2: (1, 5), 10: (1, 8), 3: (1, 7)}  # those of /dev/zero, random and full
LOOK = 'for n in 2 3 10; do (: </run/gpus/nvidia$n) 2>/dev/null && printf "$n "; done; echo "[$CUDA_VISIBLE_DEVICES]"'


@pytest.fixture(autouse=True)
def device_nodes():
    os.makedirs("/run/gpus", exist_ok=True)
    for number, device in NUMBERS.items():
        if not os.path.exists(path := f"/run/gpus/nvidia{number}"):
            os.mknod(path, stat.S_IFCHR, os.makedev(*device))
            os.chmod(path, 0o666)


def with_gpus(*numbers):
    res = resources()
    slots = res.gres.name_type_map["gpu"].type_slots_map["a100"].slots
    slots.extend(f"/run/gpus/nvidia{number}" for number in numbers)
    return res


def looker(node, name, rules=""):
    return node.script(name, f"#CHOOK {rules}\necho {name} $({LOOK}) >>{node.scratch}/looks")


def looks(node):
    return (node.scratch / "looks").read_text().splitlines()


def start_looks(node):
    (node.scratch / "looks").touch()
    (node.scratch / "looks").chmod(0o666)
    return [looker(node, "z-outside", "--outside-job"), looker(node, "inside")]


def test_under_craned_a_script_sees_the_jobs_gpus_or_all_and_never_a_wrong_count(node, request):
    prologs = start_looks(node)
    env = {"CRANE_JOB_ID": "42", "CUDA_VISIBLE_DEVICES": "0,1"}
    job = node.job(res=with_gpus(10, 2), prologs=prologs, epilogs=prologs[:1], init={"env": env}).allocate()
    if V2:
        request.getfixturevalue("deny")(cgroups.directory(job.cgroup).stat().st_ino, NUMBERS[3])
    else:
        (cgroups.directory(job.cgroup, "devices") / "devices.deny").write_text("c 1:7 rwm")
    job.start_step(job.daemon())
    assert job.run(job.batch(looker(node, "task"))) == ("Completed", 0)
    assert "no rules" not in job.steps[1].log.read_text()
    job.end()
    assert node.leftovers() == []
    assert looks(node) == [
        "z-outside 2 3 10 []",
        "inside 2 10 [0,1]",
        "task 2 10 [0,1]",
        "z-outside 2 3 10 []",
    ]


def configure_three_gpus(more=""):
    gres = '[{name: gpu, type: a100, EnvInjector: nvidia, DeviceFileRegex: "/run/gpus/nvidia[2,10,3]"}]'
    CONFIG.write_text(f"ControlMachine: ctld\nNodes: [{{name: node1, gres: {gres}}}]\n{more}")


def late_looker(node):
    """It also notes its memory limit."""
    limit = f"$(cat /sys/fs/cgroup/memory/{where()}/memory.limit_in_bytes)"
    return node.script("late", f"echo $({LOOK}) {limit} >>{node.scratch}/looks")


only_v1 = pytest.mark.skipif(V2, reason="on v2 the job's rules are copied, and so outlast its cgroup")


@only_v1
@pytest.mark.parametrize("loss", ["craned removes it", "a reboot"])
@pytest.mark.parametrize(("own", "seen"), [((), "2 10 [0,1]"), ((10,), "10 [0]")], ids=["all", "a part"])
def test_a_task_epilog_has_only_its_steps_gpus_after_the_jobs_cgroup_has_gone(node, loss, own, seen):
    configure_three_gpus()
    start_looks(node)
    gate, env = node.gate(), {"CRANE_JOB_ID": "42", "CUDA_VISIBLE_DEVICES": "0,1"}
    epilogs = [node.script("z-early", str(gate)), late_looker(node)]
    job = node.job(res=with_gpus(10, 2), task_epilogs=epilogs, init={"env": env}).start()
    job.launch(job.batch("true", res=with_gpus(*own)))
    gate.reached()
    if loss == "a reboot":
        halt_node(node)
        boot_again(STATE)
        gate.open()
        assert node.command("recover").returncode == 0
    else:
        job.drop()
        gate.open()
    until(lambda: looks(node), "the epilog")
    assert (node.leftovers(), looks(node)) == ([], [f"{seen} {64 * MIB}"])


@only_v1
def test_a_task_epilog_that_has_lost_the_jobs_device_rules_runs_with_no_count_if_nodes_has_a_fault(node):
    start_looks(node)
    gate, env = node.gate(), {"CRANE_JOB_ID": "42", "CUDA_VISIBLE_DEVICES": "0,1"}
    epilogs = [node.script("z-early", str(gate)), late_looker(node)]
    job = node.job(res=with_gpus(10, 2), task_epilogs=epilogs, init={"env": env}).start()
    step = job.launch(job.batch("true"))
    gate.reached()
    CONFIG.write_text('Nodes: [{name: "node[1"}]')
    job.drop()
    gate.open()
    until(lambda: looks(node), "the epilog")
    assert (node.leftovers(), looks(node)) == ([], [f"2 3 10 [] {64 * MIB}"])
    assert "can reach other jobs' devices" in step.log.read_text()


@only_v1
def test_a_rehearsals_task_epilog_has_only_its_gpus_after_a_reboot(node):
    start_looks(node)
    configure_three_gpus(f"JobLifecycleHook: {{TaskEpilog: {late_looker(node)}}}")
    gate = node.gate()
    argv = [node.craned.program, "run", "--gres", "gpu:2", "--", node.script("task", str(gate))]
    run = node.bystander(*argv, env=node.craned.env)
    gate.reached()
    run.kill()
    run.wait()
    halt_node(node)
    boot_again(STATE)
    assert node.command("recover").returncode == 0
    assert (node.leftovers(), looks(node)) == ([], [f"2 10 [0,1] {64 * MIB}"])


def test_a_rehearsal_keeps_its_job_from_the_nodes_other_gpus(node):
    prologs = ",".join(start_looks(node))
    configure_three_gpus(f"JobLifecycleHook: {{PrologFlags: RunInJob, Prolog: '{prologs}'}}")
    done = node.command("run", "--gres", "gpu:2", "--user", "alice", "-D", "/", "--", looker(node, "task"))
    assert (done.returncode, done.stderr) == (0, "")
    assert looks(node) == ["z-outside 2 3 10 []", "inside 2 10 [0,1]", "task 2 10 [0,1]"]


@pytest.mark.parametrize(
    ("gres", "asked", "reached"),
    [
        ('{name: gpu, DeviceFileList: ["@2", "@10,@3"]}', "gpu:1", "2 "),
        ('{name: gpu, DeviceFileList: ["@2,@3", "@10,@3"]}', "gpu:1", "2 3 "),
        ('{name: gpu, DeviceFileRegex: "@2"}, {name: npu, DeviceFileRegex: "@10"}', "gpu:1", "2 3 "),
        ('{name: gpu, DeviceFileList: ["@2", "@10,@3"]}', "", ""),
    ],
    ids=["second file", "shared file", "other gres", "none asked for"],
)
def test_a_rehearsal_is_denied_every_file_of_every_device_that_is_not_its_own(node, gres, asked, reached):
    CONFIG.write_text(f"Nodes: [{{name: node1, gres: [{gres.replace('@', '/run/gpus/nvidia')}]}}]")
    done = node.command("run", *(["--gres", asked] if asked else []), "--", "bash", "-c", LOOK)
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{reached}[]\n", "")


def test_a_fault_in_nodes_refuses_only_a_rehearsal_that_asks_for_gpus(node):
    CONFIG.write_text('Nodes: [{name: "node[1"}]')
    plain, with_gpu = (node.command("run", *asked, "--", "true") for asked in ([], ["--gres", "gpu:1"]))
    assert (plain.returncode, with_gpu.returncode) == (0, 125)
    assert "kept from none of the node's GPUs" in plain.stderr and "is not a list" in with_gpu.stderr


def test_a_rehearsal_never_pretends_a_gpu_that_a_job_of_the_cluster_has(node):
    res = resources()
    res.gres.name_type_map["gpu"].type_slots_map["a100"].slots.append("/dev/nvidia1")
    node.job(res=res).start()
    assert node.command("run", "--gres", "gpu:1", "--", "true").returncode == 0
    done = node.command("run", "--gres", "gpu:2", "--", "true")
    assert done.returncode == 125 and "cannot pretend /dev/nvidia1" in done.stderr


def test_hooks_are_told_the_whole_jobs_devices_its_comment_and_its_neighbours(node):
    node.job(uid=BOB, epilogs=["/bin/true"]).start()
    node.job().start()  # with no hook at all
    comment = "$(reboot) 'a'\n中"
    hooks = {"prologs": [node.probed("Prolog")], "task_prologs": [node.probed("TaskProlog")]}
    job = node.job(res=with_gpus(10, 2), init={"enable_slurm_compatible_env": True}, **hooks)
    job.start(job.daemon(extra_attr=json.dumps({"comment": comment})))
    assert job.run(job.batch("true", res=with_gpus(2))) == ("Completed", 0)
    facts = {"CRANE_JOB_DEVICES": "/run/gpus/nvidia2,/run/gpus/nvidia10", "CRANE_JOB_COMMENT": comment}
    facts |= {"CRANE_JOB_GPUS": "2,10", "SLURM_JOB_GPUS": "2,10"}
    assert node.seen["TaskProlog"].env.items() >= facts.items()
    assert (
        node.seen["Prolog"].env.items()
        >= (facts | {"CRANE_USER_OTHER_JOBS": "1", "CRANE_NODE_OTHER_JOBS": "2"}).items()
    )
    assert ("no rules" in job.extern.log.read_text()) == V2


@pytest.mark.native
@pytest.mark.parametrize(
    ("extra_attr", "told"),
    [
        ("[" * 100_000, None),
        ('{"comment": 3}', None),
        (r'{"comment": "a\u0000"}', None),
        (r'{"comment": "\ud800"}', "?"),
    ],
    ids=["deep", "number", "NUL", "surrogate"],
)
def test_no_comment_can_fail_roots_hook(node, extra_attr, told):
    job = node.job(prologs=[node.probed("Prolog")])
    job.start(job.daemon(extra_attr=extra_attr))
    assert (node.seen["Prolog"].env.get("CRANE_JOB_COMMENT"), node.cranectld.calls) == (told, [])


@pytest.mark.native
def test_the_jobs_peak_leaves_out_a_prolog_inside_it(node):
    job = node.job(
        prologs=[node.script("p", "head -c 90M /dev/zero | tail")], epilogs=[node.probed("Epilog")]
    )
    job.start().run(job.batch("head -c 10M /dev/zero | tail >/dev/null"))
    job.end()
    assert 10 * MIB < int(node.seen["Epilog"].env["CRANE_JOB_MAX_MEMORY"]) < 50 * MIB


def test_a_step_has_its_own_jobs_variables_under_all_their_names_and_none_of_its_submitters(node):
    env = {
        "CRANE_JOB_ID": "42",
        "CRANE_JOB_NODELIST": "a1;a2",
        "SLURM_NODELIST": "a[1-2]",
        "CRANE_NTASKS": "4",
    }
    env |= {"CRANE_MEM_PER_NODE": "512M", "CRANE_CPUS_ON_NODE": "0.50"}
    job = node.job(init={"enable_slurm_compatible_env": True, "env": env}).start()
    stale = dict.fromkeys(["CRANE_ARRAY_TASK_ID", "SLURM_STEP_ID", "CUDA_VISIBLE_DEVICES"], "7")
    submitted = stale | {"CRANE_JOB_ID": "7", "CRANE_GPUS": "1"}
    job.run(job.batch(node.probed("batch"), env=submitted))
    job.run(
        job.crun(node.probed("crun"), env=submitted, stdin="none", stdout=f"{HOME}/out", stderr=f"{HOME}/out")
    )
    names = {"CRANE_NODELIST": "a1;a2", "SLURM_JOB_NODELIST": "a[1-2]", "SLURM_NTASKS": "4"}
    names |= {"SLURM_MEM_PER_NODE": "512", "SLURM_CPUS_ON_NODE": "1"}
    assert (
        node.seen["batch"].env.items() >= names.items() and not node.seen["batch"].env.keys() & stale.keys()
    )
    assert node.seen["crun"].env.items() >= {"SLURM_STEP_ID": "2", "SLURM_NTASKS": "1"}.items()


@pytest.mark.skipif(not V2, reason="on v1 a job's cpuset is craned's")
def test_a_v2_kernel_without_cpusets_runs_a_step_and_binds_it_by_affinity(node, monkeypatch):
    create = cgroups.create

    def create_without_cpuset(name, res, **options):
        create(name, resources(res.cpu_count, res.memory_bytes), **options)
        for ancestor in Path(name).parents:
            if not os.access(cgroups.directory(ancestor) / "step_0/user", os.F_OK):
                (cgroups.directory(ancestor) / "cgroup.subtree_control").write_text("-cpuset")

    monkeypatch.setattr(cgroups, "create", create_without_cpuset)
    job = node.job(res=resources([0])).start()
    assert job.run(job.batch(node.probed("task"))) == ("Completed", 0)
    assert node.seen["task"].status["Cpus_allowed_list"] == "0"


def configure_two_file_gpus():
    gres = '[{name: gpu, EnvInjector: nvidia, DeviceFileList: ["@2", "@10,@3"]}]'.replace(
        "@", "/run/gpus/nvidia"
    )
    CONFIG.write_text(f"ControlMachine: ctld\nNodes: [{{name: node1, gres: {gres}}}]")


@pytest.mark.parametrize(
    ("own", "seen"), [((2,), "2 [0] 2 1"), ((10,), "3 10 [0] 10 1"), ((), "2 3 10 [0,1] 2,10 2")], ids=str
)
def test_a_step_and_its_hooks_have_only_the_gpus_that_it_was_given(node, own, seen):
    configure_two_file_gpus()
    start_looks(node)
    look = node.script("look", f"echo $({LOOK}) $CRANE_STEP_GPUS $CRANE_GPUS >>{node.scratch}/looks")
    env = {"CRANE_JOB_ID": "42", "CUDA_VISIBLE_DEVICES": "0,1", "CRANE_GPUS": "2"}
    job, gate = node.job(res=with_gpus(10, 2), init={"env": env}).start(), node.gate()
    primary = job.launch(job.batch(f"{gate}; {look}"))
    assert job.run(job.crun(look, res=with_gpus(*own), task_epilog=look)) == ("Completed", 0)
    gate.open()
    primary.finish()
    assert looks(node) == [seen, seen, "2 3 10 [0,1] 2,10 2"]


def test_the_steps_of_an_allocation_share_its_gpus_out(node):
    configure_two_file_gpus()
    start_looks(node)
    gate = node.gate()
    step = f"{node.craned.program} run --gres gpu:1 -- " + node.script(
        "part", f"{looker(node, 'step')}; {gate}"
    )
    argv = [
        node.craned.program,
        "alloc",
        "--gres",
        "gpu:2",
        "--",
        "sh",
        "-c",
        f"{step} & {step} & {step}; wait",
    ]
    alloc = node.bystander(*argv, env=node.craned.env)
    gate.reached(2)

    def the_third_waits():
        (job,) = json.loads(node.command("stat", "--json").stdout)
        return job["waiting_for"] and sorted(one["gpus"] for one in job["steps"])

    assert until(the_third_waits, "the third step") == [[2], [10]]
    assert sorted(looks(node)) == ["step 2 [0]", "step 3 10 [0]"]
    gate.open()
    assert (alloc.wait(), len(looks(node))) == (0, 3)


def test_a_step_cannot_ask_for_more_gpus_than_its_allocation_holds(node):
    done = node.command(
        "alloc", "--gres", "gpu:1", "--", node.craned.program, "run", "--gres", "gpu:2", "--", "true"
    )
    assert done.returncode == 125 and "the allocation holds 1 of those" in done.stderr
