"""What root's hooks are told and may do, as `run` and `alloc` rehearse it and `check` shows it."""

import os

import pytest

from .harness import CSUPERVISOR

COMPANIONS = {"Prolog": f"{CSUPERVISOR}-prolog", "Epilog": f"{CSUPERVISOR}-epilog"}
GRES = '[{name: gpu, type: a100, EnvInjector: nvidia, DeviceFileRegex: "/absent/nvidia[10,2,3]"}]'
NODES = f"EnableSlurmCompatibleEnv: true\nNodes:\n- {{name: '{os.uname().nodename}', gres: {GRES}}}"
COUNT = 'note "$CRANE_SCRIPT_CONTEXT $CRANE_USER_OTHER_JOBS $CRANE_NODE_OTHER_JOBS"'


def test_a_companion_stands_for_its_directory_as_it_is_when_its_turn_comes(site):
    site.configure(**COMPANIONS)
    passed_over = [".z", "a~", "a.rpmnew", "a.dpkg-old", "a.disabled", "a.bak2", "lib/a"]
    for name in ["9", "Z", "a", *passed_over]:
        site.script(f"note prolog {name}", f"prolog.d/{name}")
    site.script("note removed", "epilog.d/old")
    site.script("note added", "new")
    assert site.run("rm epilog.d/old; mv new epilog.d").messages == []
    assert site.notes == ["prolog a", "prolog Z", "prolog 9", "added"]


def test_a_killed_job_is_owed_what_its_epilog_directory_holds(lone_site):
    site = lone_site
    site.configure(**COMPANIONS)
    site.script(COUNT, "epilog.d/count")
    job = site.start_job("linger task")
    site.process("task")
    job.kill()
    assert (site.call("recover").status, site.notes) == (0, ["Epilog 0 0"])


def test_an_absent_directory_is_empty_and_one_that_cannot_be_listed_fails(site):
    site.configure(**COMPANIONS)
    assert site.run().status == 0
    site.write("prolog.d", "")
    assert site.run().status == 125 and "prolog.d failed" in site.node()["reason"]


def test_check_sees_through_the_companions_and_adds_up_their_timeouts(site):
    site.configure(**COMPANIONS, PrologTimeout=50)
    site.script("#CHOOK --timeout 30 --outside-job\ntrue", "prolog.d/b")
    site.script("#CHOOK --timeout 21\ntrue", "prolog.d/a")
    site.script("true", "epilog.d/only")
    checked = site.call("check", "--json").json()
    rows = [(os.path.basename(row["script"]), row["run_by"], row["timeout"]) for row in checked["hooks"]]
    assert rows == [("b", "csupervisor", 30), ("a", "csupervisor", 21), ("only", "csupervisor", 60)]
    (finding,) = checked["findings"]
    assert finding["message"] == "craned waits 50 s for the whole Prolog, but its scripts may take 51 s"
    site.configure(PrologFlags="RunInJob")
    checked = site.call("check", "--json").json()
    assert ([row["cgroup"] for row in checked["hooks"]], checked["findings"]) == (
        ["outside", "job", "job"],
        [],
    )


def test_a_companion_under_the_wrong_key_is_refused(site):
    site.configure(Epilog=COMPANIONS["Prolog"])
    done = site.run()
    assert done.status == 125 and done.said("csupervisor-prolog is for Prolog only")


def test_hooks_are_told_the_jobs_shape(site):
    site.hooks(**{key: f"keep {key}" for key in ("CranectldProlog", "Prolog", "TaskProlog", "Epilog")})
    site.configure(NODES)
    comment = "$(reboot) 'a'\n中"
    flags = ["--gres", "gpu:2", "--array", 0, "--qos", "high", "--comment", comment, "--job-id", 4100000012]
    assert site.run("keep task", *flags, "-o", "%A_%a.out").status == 0
    shape = {
        "CRANE_GPUS": "2",
        "CRANE_ARRAY_TASK_ID": "0",
        "SLURM_ARRAY_TASK_ID": "0",
        "CRANE_JOB_QOS": "high",
    }
    facts = {"CRANE_JOB_DEVICES": "/absent/nvidia2,/absent/nvidia10", "CRANE_JOB_COMMENT": comment}
    facts |= {"CRANE_JOB_GPUS": "2,10", "SLURM_JOB_GPUS": "2,10"}
    for key in ("Prolog", "TaskProlog", "Epilog"):
        assert site.environment(key).items() >= (shape | facts).items()
    seeing = [
        key
        for key in ("CranectldProlog", "Prolog", "Epilog", "task")
        if "CUDA_VISIBLE_DEVICES" in site.environment(key)
    ]
    assert seeing == ["task"] and site.environment("task")["CUDA_VISIBLE_DEVICES"] == "0,1"
    assert (site.directory / "4100000012_0.out").exists()
    site.run()
    assert not facts.keys() & site.environment("Prolog").keys()


def test_a_rehearsal_takes_no_gpu_that_another_job_holds(site):
    site.hooks(Prolog='note "$CRANE_JOB_GPUS"')
    site.configure(NODES)
    holder = site.start_job("await go", "--gres", "gpu:a100:2")
    site.wait_for_note("2,10")
    assert site.run("true", "--gres", "gpu:1").status == 0
    done = site.run("true", "--gres", "gpu:2")
    assert done.status == 125 and done.said("--gres gpu:2", "3 of those, with 1 free")
    site.open_gate("go")
    assert (holder.wait().status, site.notes) == (0, ["2,10", "3"])


def test_gpus_are_pretended_on_a_node_with_none_and_reach_an_allocations_steps(site):
    site.hooks(TaskProlog='note "$CRANE_JOB_GPUS $CUDA_VISIBLE_DEVICES"')
    done = site.alloc("csupervisor run -- true; csupervisor run --array 0 -- true", "--gres", "gpu:2")
    assert (site.notes, done.stderr.count("are pretended")) == (["0,1 0,1"], 1)
    assert done.status == 125 and done.said("--array 0 differs")


@pytest.mark.parametrize(
    "flag", ["--gres=gpu", "--gres=npu:1", "--gres=gpu:0", "--gres=gpu:1025", "--array=1-3"]
)
def test_a_bad_shape_is_refused_by_its_flag(site, flag):
    done = site.run("true", flag)
    assert done.status == 2 and done.said(flag.partition("=")[0])


def test_a_job_gets_nothing_that_describes_the_one_that_submitted_it(site):
    site.configure("EnableSlurmCompatibleEnv: true")
    stale = ["CRANE_ARRAY_TASK_ID", "SLURM_ARRAY_JOB_ID", "CUDA_VISIBLE_DEVICES", "CRANE_JOB_GPUS"]
    env = dict.fromkeys([*stale, "CRANE_JOB_ID", "CRANE_GPUS", "SLURM_STEP_ID", "CRANE_MINE"], "7")
    site.run("keep task", env=env)
    site.alloc("keep command", env=env)
    for name in ("task", "command"):
        assert not site.environment(name).keys() & set(stale) and site.environment(name)["CRANE_MINE"] == "7"
    assert site.environment("task")["SLURM_STEP_ID"] == "1"
    assert site.run("echo $CUDA_VISIBLE_DEVICES", env={"CUDA_VISIBLE_DEVICES": 3}).stdout == "3\n"


def test_a_job_that_a_rank_submits_gets_nothing_of_that_mpi_step(site):
    site.configure("EnableSlurmCompatibleEnv: true")
    own = {"PMIX_MCA_gds": "hash", "OMPI_MCA_btl": "self,tcp"}
    inner = (
        f"csupervisor run -- {site.script('keep task')}; csupervisor alloc -- {site.script('keep command')}"
    )
    assert site.run(f"keep rank; {inner}", "--mpi", "pmix", env=own).status == 0
    assert "PMI_FD" in site.environment("rank")
    for name in ("task", "command"):
        assert {
            key: value for key, value in site.environment(name).items() if "PMI" in key or "MPI" in key
        } == own
    assert not site.environment("command").keys() & {"CRANE_TIMELIMIT", "SLURM_GTIDS", "SLURM_STEP_ID"}


def test_of_jobs_that_end_together_exactly_one_sees_no_other(lone_site):
    site = lone_site
    site.hooks(Prolog=COUNT, Epilog=f"{COUNT}; await all")
    jobs = []
    for earlier in range(4):
        jobs.append(site.start_job("await go"))
        site.wait_for_note(f"Prolog {earlier} {earlier}")
    site.open_gate("go")
    site.wait_for_note("Epilog 0 0")
    site.open_gate("all")
    assert [job.wait().status for job in jobs] == [0] * 4
    assert sorted(site.notes[4:]) == [f"Epilog {n} {n}" for n in range(4)]


def test_only_a_prolog_that_asks_is_obeyed_and_before_the_task_prologs(site):
    asks = "#CHOOK --directives\necho export A=root; echo export B=root; echo unset GONE; echo print hello"
    site.script(asks, "prolog.d/b")
    site.script("echo export A=unasked; echo print unasked", "prolog.d/a")
    site.configure(**COMPANIONS)
    site.hooks(TaskProlog='echo "export B=$B+task"; echo print again', TaskEpilog="note $A")
    done = site.run('echo "$A $B ${GONE-unset}"', "-n2", "-o", "%t.out", env={"GONE": 1})
    assert (done.messages, site.notes) == ([], ["root", "root"])
    for task in "01":
        assert (site.directory / f"{task}.out").read_text() == "hello\nagain\nroot root+task unset\n"


def test_outside_job_frees_roots_script_from_the_jobs_cgroup_but_not_a_task_hook(site, has_cgroups):
    if not has_cgroups:
        pytest.skip("needs root or a delegated cgroup")
    where = "grep -q /job_$CRANE_JOB_ID/ /proc/self/cgroup && note in || note out"
    site.script(where, "prolog.d/a")
    for name in ("prolog.d/b", "epilog.d/b"):
        site.script(f"#CHOOK --outside-job\n{where}", name)
    site.configure(**COMPANIONS, PrologFlags="RunInJob")
    site.hooks(TaskProlog=f"#CHOOK --outside-job\n{where}")
    assert site.run().said("--outside-job is for root's hooks only")
    assert site.notes == ["out", "in", "in", "out"]
    assert "for root's hooks only" in site.call("check").stdout


def test_a_jobs_usage_leaves_out_a_prolog_inside_it(site, has_cgroups):
    if not has_cgroups:
        pytest.skip("needs root or a delegated cgroup")
    burn = "head -c 80M /dev/zero | tail >/dev/null; (ulimit -t 1; while :; do :; done) 2>/dev/null; true"
    site.hooks(Prolog=burn, Epilog="keep Epilog")
    site.configure(PrologFlags="RunInJob")
    assert site.run("head -c 10M /dev/zero | tail >/dev/null").status == 0
    told = site.environment("Epilog")
    assert float(told["CRANE_JOB_CPU_SECONDS"]) < 0.9
    assert 10 << 20 < int(told.get("CRANE_JOB_MAX_MEMORY", 11 << 20)) < 60 << 20  # v2 has none before 5.19


def test_a_drain_quotes_stdout_when_stderr_has_only_a_trace(site):
    site.hooks(Prolog="set -x; echo GPU 3 is lost; echo export KEY=secret; exit 1")
    site.run()
    assert site.node()["reason"].endswith("exited 1: GPU 3 is lost")


def test_a_rehearsal_shows_the_message_of_a_prolog_that_fails_with_no_drain(site):
    site.hooks(Prolog="#CHOOK --on-failure fail\necho no licence; exit 1")
    done = site.run()
    assert (done.status, site.node()["state"]) == (125, "IDLE") and "    no licence\n" in done.stderr


def test_a_rehearsal_names_what_craned_would_not_give_a_script(site):
    site.hooks(Prolog='#CHOOK --timeout 9\n: "$CRANE_JOB_ID $CRANE_JOB_GPUS"', Epilog=': "$CRANE_JOB_ID"')
    done = site.run()
    assert done.said("craned runs Prolog", "without #CHOOK, CRANE_JOB_GPUS;") and not done.said("runs Epilog")
    assert done.said("run as you") == bool(os.geteuid())
    assert site.run("true", "-v").said("craned runs Epilog", "without csupervisor's variables")
    site.configure(PrologFlags="RunInJob")
    assert not site.run("true", "-v").said("craned runs")
