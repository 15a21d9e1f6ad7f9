"""The Prolog and the Epilog under RunInJob: drains, craned's 2 s limit, and a supervisor that is killed."""

import time
from pathlib import Path

import pytest

from .standins import HOME, MIB, PROBE, alive, cgroups, pb, processes, until
from .standins.node import CONFIG
from .standins.tls import Certificate

FAIL = "echo first words >&2; echo disk is full >&2; echo on stdout; exit 3"


def the_drain(node):
    (reason,) = until(lambda: node.cranectld.drains, "a drain")
    return reason


def failed_in_its_prolog(node, job):
    """Plays cranectld, which frees the extern step on hearing that it failed."""
    assert until(lambda: node.cranectld.statuses, "a status") == [(job.id, 0, "Failed", 329)]
    assert job.end() == ("Failed", 329)
    assert job.extern.sequence == ["Completing(Failed, 329)"]


@pytest.mark.v1_guest
@pytest.mark.kernel
def test_both_hooks_run_as_root_inside_the_job_and_are_told_about_it(node):
    node.craned.popen["umask"] = 0
    job = node.job(prologs=[node.probed("Prolog")], epilogs=[node.probed("Epilog")]).start()
    assert node.seen.names == ["Prolog"]
    job.run(job.batch("head -c 20M /dev/zero | tail >/dev/null; exit 3"))
    assert job.end() == ("Completed", 0)
    told = {"CRANE_JOB_USER": "alice", "CRANE_JOB_UID": "1000", "CRANE_JOB_GID": "1000", "CRANE_JOB_ID": "42"}
    told |= {"CRANE_JOB_WORK_DIR": HOME, "HOME": "/root", "USER": "root"}
    for name in ("Prolog", "Epilog"):
        hook = node.seen[name]
        assert hook.env.items() >= (told | {"CRANE_SCRIPT_CONTEXT": name}).items()
        assert Path(hook.env["CRANE_JOB_CGROUP"]) == cgroups.directory("job_42")
        assert {key for key in hook.env if not key.startswith("CRANE_")} == {"HOME", "USER"}
        assert (hook.numbers("Uid"), hook.cwd, hook.status["Umask"]) == ({0}, "/", "0022")
        assert (hook.fds, hook.stdin_is_null, int(hook.status["SigIgn"], 16)) == ({0, 1, 2}, True, 0)
    assert {node.seen["Prolog"].cgroup(c) for c in cgroups.V1_CONTROLLERS} == {"/crane/job_42/step_0/system"}
    epilog = node.seen["Epilog"].env
    assert (epilog["CRANE_PROLOG_RAN"], epilog["CRANE_JOB_EXIT_CODE"]) == ("1", "3")
    assert int(epilog["CRANE_JOB_MAX_MEMORY"]) > 20 * MIB
    # On v1 craned puts a job under cpuacct only where that is mounted together with cpu.
    if cgroups.V2 or cgroups.directory("", "cpuacct").exists():
        assert float(epilog["CRANE_JOB_CPU_SECONDS"]) > 0
    assert (node.leftovers(), node.cranectld.calls) == ([], [])


@pytest.mark.native
def test_a_quick_epilog_runs_inside_the_job_before_the_result_and_hears_no_guesses(node):
    hooks = {"prologs": [node.probed("Prolog")], "epilogs": [node.probed("Epilog")]}
    job = node.job(init={"enable_slurm_compatible_env": True}, **hooks).start()
    login = node.bystander("sleep", "300")
    job.extern.adopt(login.pid)
    job.extern.shut_down()
    job.extern.wait_for("Completing")
    assert node.seen.names == ["Prolog", "Epilog"] and not alive(login.pid)
    assert node.seen["Epilog"].cgroup() == "/crane/job_42/step_0/system"
    assert "CRANE_JOB_EXIT_CODE" not in node.seen["Epilog"].env  # no step ran here
    for name in ("Prolog", "Epilog"):
        env = node.seen[name].env
        assert (env["SLURM_SCRIPT_CONTEXT"], env["SLURM_JOB_USER"]) == (f"{name.lower()}_slurmd", "alice")
        assert "SLURM_UID" not in env
    job.extern.finish()


def test_the_job_is_configuring_until_its_prolog_has_ended(node):
    gate = node.gate()
    job = node.job(prologs=[node.script("held", gate)]).start(wait=False)
    gate.reached()
    assert (job.extern.status(), job.extern.sequence) == ("Configuring", [])
    gate.open()
    job.extern.wait_for("Running")


def test_a_failed_prolog_drains_then_fails_the_job_and_the_epilog_runs(node):
    script = node.script("check", FAIL)
    job = node.job(prologs=[script, node.probed("later")], epilogs=[node.probed("Epilog")]).start(wait=False)
    failed_in_its_prolog(node, job)
    assert [type(call) for call in node.cranectld.calls] == [pb.Drain, pb.StatusChange]
    for part in ("Prolog", script, "42", "exited 3", "disk is full"):
        assert part in the_drain(node)
    assert "first words" not in the_drain(node) and "on stdout" not in the_drain(node)
    assert (node.leftovers(), node.seen.names) == ([], ["Epilog"])


def test_a_drain_reason_is_one_short_line_of_text(node):
    script = node.script("noisy", r"printf '\033[2J\a\377\r你%05000d\n' 0 >&2; exit 1")
    job = node.job(prologs=[script], name="evil\n\x1b[31m").start(wait=False)
    failed_in_its_prolog(node, job)
    assert the_drain(node).isprintable() and len(the_drain(node)) < 1024
    assert all(line.isprintable() for line in job.extern.log.read_text().split("\n"))


def test_a_shutdown_stops_the_prolog_without_a_drain_and_the_epilog_runs(node):
    gate = node.gate()
    prolog = node.script("stubborn", f"trap '' TERM; {gate}")
    job = node.job(prologs=[prolog], epilogs=[node.probed("Epilog")]).start(wait=False)
    pid = gate.reached()
    assert job.end()[1] != 328
    assert "Running" not in job.extern.sequence and not alive(pid)
    assert (node.leftovers(), node.seen.names, node.cranectld.drains) == ([], ["Epilog"], [])


@pytest.mark.kernel
def test_a_prologs_daemon_lives_and_writes_until_the_job_ends(node):
    speak, spoke = node.gate(), node.gate()
    daemon = node.script("daemon", f"{speak}; head -c 1000000 /dev/zero && {spoke}")
    job = node.job(prologs=[node.script("prolog", f"{daemon} & exit 0")]).start()
    speak.open()
    pid = spoke.reached()
    assert job.end() == ("Completed", 0)
    assert not alive(pid)


def test_an_epilog_list_runs_to_its_end_and_the_first_failure_drains(node):
    first = node.script("first", FAIL)
    job = node.job(epilogs=[first, node.probed("second", "exit 4"), node.probed("third")]).start()
    assert job.end() == ("Completed", 0)
    assert (node.leftovers(), node.seen.names) == ([], ["second", "third"])
    for part in ("Epilog", first, "42", "exited 3", "disk is full"):
        assert part in node.cranectld.drains[0]
    assert node.cranectld.statuses == []


@pytest.mark.parametrize("hook", ["prologs", "epilogs"])
def test_a_script_marked_warn_neither_drains_nor_stops_its_list(node, hook):
    script = node.script("ruled", "#CHOOK --timeout 1 --on-failure warn\nsleep 300")
    job = node.job(**{hook: [script, node.probed("later")]}).start()
    assert job.end() == ("Completed", 0)
    assert (node.leftovers(), node.seen.names, node.cranectld.calls) == ([], ["later"], [])


def test_a_prolog_marked_fail_fails_the_job_without_a_drain(node):
    job = node.job(prologs=[node.script("ruled", "#CHOOK --on-failure fail\nexit 3")]).start(wait=False)
    failed_in_its_prolog(node, job)
    assert node.cranectld.drains == []


def test_cranectlds_address_is_read_only_when_a_drain_needs_it(node):
    CONFIG.write_text("{ broken")
    Path("/etc/crane/other.yaml").touch()
    node.craned.env["CSUPERVISOR_CONFIG"] = "/etc/crane/other.yaml"
    gate = node.gate()
    job = node.job(prologs=[node.script("held", f"{gate}; exit 1")]).start(wait=False)
    gate.reached()
    Path("/etc/crane/other.yaml").write_text("ControlMachine: node1\nCraneCtldForInternalListenPort: 10113\n")
    node.cranectld.start(port=10113)
    gate.open()
    failed_in_its_prolog(node, job)


@pytest.mark.parametrize("issued", [False, True], ids=["self-signed", "issued"])
def test_drains_use_the_clusters_certificate(node, issued):
    certificate = Certificate.make(issued=issued)
    node.cranectld.start(tls=certificate)
    job = node.job(prologs=[node.script("p", FAIL)], epilogs=[node.script("e", FAIL)], tls=certificate)
    failed_in_its_prolog(node, job.start(wait=False))
    until(lambda: len(node.cranectld.drains) == 2, "the Epilog's drain")


@pytest.mark.parametrize(
    "keys", ["ControlMachine: ctld.crane.test", "ControlMachine: nameless\nControlMachineAddr: 127.0.0.1"]
)
def test_cranectld_may_be_named_in_full_or_by_its_address(node, keys):
    CONFIG.write_text(keys)
    node.cranectld.start(tls=(certificate := Certificate.make()))
    job = node.job(prologs=[node.script("p", FAIL)], tls=certificate)
    failed_in_its_prolog(node, job.start(wait=False))


def test_a_cranectld_that_comes_back_in_time_hears_everything(node):
    node.cranectld.stop()
    job = node.job(prologs=[node.script("check", FAIL)]).start(wait=False)
    until(lambda: job.extern.log.exists() and "cranectld" in job.extern.log.read_text(), "a logged attempt")
    node.cranectld.start()
    failed_in_its_prolog(node, job)
    assert "exited 3" in the_drain(node)


@pytest.mark.parametrize("trouble", ["down", "wrong-certificate", "no-config"])
def test_without_cranectld_a_failed_prolog_still_lets_no_task_start(node, trouble):
    node.craned.env["CSUPERVISOR_RETRY_SECONDS"] = "1"
    tls = Certificate.make() if trouble == "wrong-certificate" else None
    node.cranectld.start(tls=Certificate.make()) if tls else node.cranectld.stop()
    if trouble == "no-config":
        CONFIG.unlink()
    hooks = {"prologs": [node.script("check", FAIL)], "task_prologs": [node.probed("TaskProlog")]}
    job = node.job(tls=tls, **hooks).start()
    assert job.run(job.batch(f"{PROBE} task")) == ("Failed", 329)
    assert job.run(job.batch(f"{PROBE} task")) == ("Failed", 329)
    assert (node.seen.names, node.cranectld.calls) == ([], [])
    assert "cranectld" in job.extern.log.read_text()
    assert job.end()[1] != 328
    again = node.job(42).start()
    assert again.run(again.batch("true")) == ("Completed", 0)
    CONFIG.write_text("ControlMachine: ctld\n")
    node.cranectld.start(tls=tls)
    assert "exited 3" in the_drain(node)


@pytest.mark.v1_guest
@pytest.mark.kernel
def test_a_long_epilog_is_carried_out_of_the_job_and_may_still_drain(node):
    gate = node.gate()
    script = node.probed("Epilog", f"{gate} && {PROBE} carried; {FAIL}")
    job = node.job(epilogs=[script, node.probed("next")]).start()
    job.extern.shut_down()
    job.extern.call("ShutdownSupervisor")
    assert job.extern.finish() == ("Completed", 0)
    job.end()
    assert alive(gate.reached()) and node.cranectld.drains == []
    gate.open()
    assert script in the_drain(node) and "disk is full" in the_drain(node)
    assert (node.leftovers(), node.seen.names) == ([], ["Epilog", "carried", "next"])
    assert "/crane" not in node.seen["carried"].membership + node.seen["next"].membership


def test_a_long_epilog_after_a_failed_prolog_does_not_requeue_the_job_and_keeps_its_timeout(node):
    gate = node.gate()
    hooks = {"prologs": [node.script("check", FAIL)], "epilogs": [node.script("held", gate)]}
    job = node.job(hook_settings={"epilog_timeout": 3}, **hooks).start(wait=False)
    failed_in_its_prolog(node, job)
    until(lambda: len(node.cranectld.drains) == 2, "the Epilog's drain")
    assert "Epilog" in node.cranectld.drains[1] and "timed out after 3 s" in node.cranectld.drains[1]
    assert time.monotonic() - job.extern.sent["ShutdownSupervisor"] >= 3
    assert not alive(gate.reached())


@pytest.mark.parametrize("next_id", [43, 42], ids=["another-job", "requeued"])
def test_the_next_job_waits_for_a_long_epilog(node, next_id):
    gate = node.gate()
    node.job(42, epilogs=[node.script("held", f"{gate}; {PROBE} Epilog; exit")]).start().end()
    following = node.job(next_id, prologs=[node.probed("Prolog")]).start(wait=False)
    processes.wait_until_idle()
    assert following.extern.status() == "Configuring"
    gate.open()
    following.extern.wait_for("Running")
    assert node.seen.names == ["Epilog", "Prolog"]
    assert following.run(following.batch("true")) == ("Completed", 0)


def test_the_epilog_is_run_once_when_the_extern_supervisor_is_killed(node):
    job = node.job(prologs=[node.script("nothing", "")], epilogs=[node.probed("Epilog", FAIL)]).start()
    job.extern.kill()
    job.end()
    assert "Epilog" in the_drain(node)
    assert (node.leftovers(), node.seen.names) == ([], ["Epilog"])
    assert node.seen["Epilog"].env["CRANE_JOB_USER"] == "alice"


def test_the_epilog_is_owed_from_the_moment_that_the_prolog_starts(node):
    gate = node.gate()
    job = node.job(prologs=[node.script("held", gate)], epilogs=[node.probed("Epilog")]).start(wait=False)
    gate.reached()
    job.extern.kill()
    job.end()
    assert (node.leftovers(), node.seen.names) == ([], ["Epilog"])


def test_a_running_epilog_outlives_a_killed_supervisor(node):
    gate = node.gate()
    job = node.job(epilogs=[node.script("held", f"{gate} && {PROBE} finished; exit")]).start()
    job.extern.shut_down()
    gate.reached()
    job.extern.kill()
    job.end()
    gate.open()
    assert (node.leftovers(), node.seen.names, node.cranectld.drains) == ([], ["finished"], [])


def test_the_epilog_of_a_killed_supervisor_waits_for_the_task_epilogs_of_the_steps_that_it_ends(node):
    running, gate = node.gate(), node.gate()
    held = node.script("held", f"{gate}; {PROBE} TaskEpilog; exit")
    job = node.job(epilogs=[node.probed("Epilog")], task_epilogs=[held]).start()
    step = job.launch(job.batch(running))
    running.reached()
    job.extern.kill()
    gate.reached()
    processes.wait_until_idle()
    assert node.seen.names == []
    gate.open()
    assert step.finish() == ("Failed", 328)
    job.end()
    assert (node.leftovers(), node.seen.names) == ([], ["TaskEpilog", "Epilog"])


def test_recovery_leaves_a_live_job_alone(node):
    gate = node.gate()
    job = node.job(epilogs=[node.probed("Epilog")], task_epilogs=[node.probed("TaskEpilog")]).start()
    step = job.launch(job.batch(gate))
    gate.reached()
    assert node.command("recover").returncode == 0
    assert node.seen.names == []
    gate.open()
    assert step.finish() == ("Completed", 0)
    job.end()
    assert node.command("recover").returncode == 0
    assert (node.leftovers(), node.seen.names) == ([], ["TaskEpilog", "Epilog"])


def test_an_epilogs_drain_waits_for_cranectld_without_holding_the_job(node):
    node.cranectld.stop()
    job = node.job(epilogs=[node.script("check", FAIL)]).start()
    assert job.end() == ("Completed", 0)
    node.cranectld.start()
    assert "disk is full" in the_drain(node)


def test_a_fault_in_the_part_of_the_config_that_craned_has_read_for_us_stops_no_job(node):
    CONFIG.write_text("ControlMachine: ctld\nJobLifecycleHook:\n\tProlog: [x\n")
    job = node.job(prologs=["/bin/true"]).start()
    assert (job.run(job.batch("true")), node.cranectld.drains) == (("Completed", 0), [])
