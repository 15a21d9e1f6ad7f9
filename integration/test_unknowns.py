"""What cannot be known, a Prolog's result or the config, is never taken for good news."""

import pytest

from .doors import through
from .standins import CSUPERVISOR, PROBE, resources, until
from .standins.chains import Chain
from .standins.node import CONFIG

TASK = f"{PROBE} task; true"
COMPANIONS = f"JobLifecycleHook:\n  Prolog: {CSUPERVISOR}-prolog\n  Epilog: {CSUPERVISOR}-epilog\n"
TABS = {
    "before a comment": "Partitions:\n  - name: CPU\n\t# the default\n",
    "as indentation": "Partitions:\n\t- name: CPU\n",
}


def with_a_gpu():
    res = resources()
    res.gres.name_type_map["gpu"].type_slots_map["a100"].slots.append("/dev/nvidia2")
    return res


@pytest.mark.parametrize("extern", ["is in its Epilog", "has gone"])
def test_no_task_starts_after_a_failed_prolog_that_cranectld_never_heard_of(node, extern):
    node.craned.env["CSUPERVISOR_RETRY_SECONDS"] = "1"
    node.cranectld.stop()
    gate = node.gate()
    job = node.job(prologs=[node.script("bad", "exit 1")], epilogs=[node.script("held", gate)]).start()
    job.extern.shut_down()
    gate.reached()
    if extern == "has gone":
        gate.open()
        job.extern.finish()
    assert (job.run(job.batch(TASK)), node.seen.names) == (("Failed", 329), [])
    gate.open()
    node.cranectld.start()
    until(lambda: node.cranectld.drains, "the drain")


@pytest.mark.parametrize("tab", TABS)
def test_a_tab_elsewhere_in_the_config_costs_the_companions_scripts_no_variable(node, tab):
    CONFIG.write_text(f"ControlMachine: ctld\n{TABS[tab]}{COMPANIONS}")
    node.script("prolog.d/50", f"{PROBE} Prolog; exit")
    node.script("epilog.d/50", f"{PROBE} Epilog; exit")
    job = node.job(res=with_a_gpu()).start()
    assert Chain(job, f"{CSUPERVISOR}-prolog").succeeded()
    assert job.run(job.batch(TASK)) == ("Completed", 0)
    assert Chain.epilog(job, f"{CSUPERVISOR}-epilog").succeeded()
    assert (node.seen.names, node.cranectld.drains) == (["Prolog", "task", "Epilog"], [])
    assert [node.seen[hook].env.get("CRANE_JOB_GPUS") for hook in ("Prolog", "Epilog")] == ["2", "2"]


def test_a_job_is_refused_and_the_node_drains_if_the_hooks_in_the_config_cannot_be_read(node):
    CONFIG.write_text(f"ControlMachine: ctld\n{COMPANIONS}  PrologTimeout: [\n")
    node.script("prolog.d/50", "exit 0")
    job = node.job(res=with_a_gpu()).start(wait=False)
    until(lambda: job.extern.reports or node.cranectld.statuses, "the extern step's verdict")
    if job.extern.sequence == ["Running"]:
        assert job.run(job.batch(TASK))[0] == "Failed"
    (reason,) = until(lambda: node.cranectld.drains, "a drain")
    assert (str(CONFIG) in reason, node.seen.names) == (True, [])


@through("run")
@pytest.mark.parametrize("tab", TABS)
def test_with_a_tab_in_the_config_run_tells_the_prolog_its_gpus_or_refuses(door, tab):
    site = door.site
    gres = '[{name: gpu, type: a100, DeviceFileRegex: "/absent/nvidia[2]"}]'
    site.hooks(Prolog="note $CRANE_JOB_GPUS")
    site.configure(f"{TABS[tab]}Nodes: [{{name: node1, gres: {gres}}}]")
    done = site.run("note task", "--gres", "gpu:1")
    assert (done.status, site.notes) in [(0, ["2", "task"]), (125, [])]
    assert done.status == 0 or done.said(site.config)
