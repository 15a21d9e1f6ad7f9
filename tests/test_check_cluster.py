"""What `csupervisor check` finds that would fail only in a cluster."""

import os

import pytest

from .harness import CSUPERVISOR
from .test_check_findings import findings, only

HOST = os.uname().nodename.partition(".")[0]
SLURM_NAMES = "EnableSlurmCompatibleEnv: true"


def script(site, body, first="#!/bin/bash"):
    return site.write("p.sh", f"{first}\n{body}\n", 0o755)


@pytest.mark.parametrize(
    ("content", "mode", "words"),
    [
        (None, 0, "is missing"),
        ("#!/bin/sh\n", 0o644, "Permission denied"),
        ("#!/no/venv/bin/python\n", 0o755, "No such file"),
        ("#!/bin/sh\necho No module named yaml >&2; exit 1\n", 0o755, "exited 1: No module named yaml"),
        ("#!/bin/sh\n", 0o777, "was not tried"),
    ],
)
def test_a_supervisor_that_does_not_run(site, content, mode, words):
    path = site.write("supervisor", content, mode) if content else site.directory / "absent"
    *place, text = only(site, top=f"Supervisor:\n  Path: {path}")
    assert place == ["error", "config.yaml", 2] and words in text


def test_a_supervisor_that_runs_gives_no_finding(site):
    path = site.write("supervisor", f'#!/bin/sh\nexec {CSUPERVISOR} "$@"\n', 0o755)
    assert findings(site, top=f"Supervisor:\n  Path: {path}") == []


def test_a_host_that_is_no_compute_node_may_lack_the_supervisor_and_the_cores(site):
    top = f"Supervisor: {{Path: /absent}}\nNodes: [{{name: 'not-{HOST}', cpu: 100000}}]"
    assert only(site, top=top)[:3] == ("warning", "config.yaml", 1)


def test_more_cores_than_the_node_has(site):
    top = f"Nodes:\n- {{name: 'x[1-99]', cpu: 100000}}\n- name: y[1,3],{HOST}\n  cpu: %d"
    assert findings(site, top=top % os.cpu_count()) == []
    *place, text = only(site, top=top % (os.cpu_count() + 1))
    assert place == ["warning", "config.yaml", 4] and f"write cpu: {os.cpu_count()}" in text


def test_a_list_of_nodes_that_cannot_be_read_is_named(site):
    assert "'cn[1-' is not a list" in only(site, top="Nodes: [{name: 'cn[1-', cpu: 1}]")[3]


@pytest.mark.parametrize(
    ("first", "body", "line"),
    [
        ("#!/bin/bash", "true\nfi", 3),
        ("#!/usr/bin/env bash", "if true; then\n  echo", 4),
        ("#!/bin/sh -e", "true\ntrue\n)", 4),
    ],
)
def test_a_syntax_error_is_found_on_its_line(site, first, body, line):
    *place, text = only(site, Epilog=script(site, body, first))
    assert place == ["error", "p.sh", line] and "syntax error" in text


def test_parsing_runs_nothing_and_knows_its_languages(site):
    ran = site.directory / "ran"
    site.env["BASH_ENV"] = str(site.write("rc", f"touch {ran}"))
    site.configure(Epilog=site.write("e.py", "#!/usr/bin/perl\nprint(1 x 3);\n", 0o755))
    assert findings(site, Prolog=script(site, f"touch {ran} $(touch {ran})\nshopt -s extglob\nls !(a)")) == []
    assert not ran.exists()


@pytest.mark.parametrize("line", ["n=$(squeue -h | wc -l)", "/usr/bin/scontrol update", "true && sacct -j 1"])
def test_calls_to_slurm(site, line):
    *place, text = only(site, Epilog=script(site, f"# squeue is gone\necho no sacct here\n{line}"))
    assert place == ["warning", "p.sh", 4] and "Slurm's" in text


@pytest.mark.parametrize(
    ("hook", "variable", "top", "flags", "fix"),
    [
        ("Prolog", "SLURM_JOB_ID", "", "", "set EnableSlurmCompatibleEnv"),
        ("Prolog", "SLURM_JOB_ID", SLURM_NAMES, "", None),
        ("Epilog", "SLURM_JOB_USER", SLURM_NAMES, "", "csupervisor-epilog"),
        ("Epilog", "SLURM_JOB_USER", SLURM_NAMES, "RunInJob", None),
        ("Epilog", "SLURM_UID", SLURM_NAMES, "RunInJob", "use CRANE_JOB_UID"),
        ("Epilog", "SLURM_PROCID", SLURM_NAMES, "RunInJob", "do without"),
        ("TaskProlog", "SLURM_PROCID", SLURM_NAMES, "", None),
        ("TaskProlog", "SLURM_JOB_ACCOUNT", SLURM_NAMES, "", "use CRANE_JOB_ACCOUNT"),
        ("CranectldProlog", "SLURM_JOB_ID", SLURM_NAMES, "", "cranectld"),
    ],
)
def test_a_slurm_variable_that_the_script_will_not_get(site, hook, variable, top, flags, fix):
    body = f'echo "${variable}"\necho ${{{variable}}}'
    found = findings(site, top=top, PrologFlags=flags, **{hook: script(site, body)})
    assert [(f["line"], variable in f["message"], fix in f["fix"]) for f in found] == [
        (2, True, True)
    ] * bool(fix)


def test_a_variable_with_a_default_or_of_the_scripts_own_is_no_finding(site):
    body = "echo ${SLURM_JOB_ID:-$CRANE_JOB_ID} # $SLURM_UID\nSLURM_BIN=/opt\necho $SLURM_BIN \\$SLURM_UID"
    assert findings(site, Prolog=script(site, body)) == []


def test_every_slurm_variable_that_a_hook_gets_passes(site):
    site.hooks(Epilog="keep Epilog", TaskProlog="keep TaskProlog")
    site.configure(top=SLURM_NAMES, PrologFlags="RunInJob")
    site.run()
    for hook in ("Epilog", "TaskProlog"):
        names = [name for name in site.environment(hook) if name.startswith("SLURM")]
        assert len(names) > 5
        site.script("\n".join(f"echo ${name}" for name in names), f"{hook}.sh")
    assert findings(site, top=SLURM_NAMES) == []


def test_a_companions_script_has_what_run_in_job_gives(site):
    site.write("epilog.d/50", "#!/bin/sh\necho $SLURM_JOB_USER $SLURM_NTASKS $SLURM_UID\n", 0o755)
    companion = site.write("csupervisor-epilog", "#!/bin/sh\n", 0o755)
    assert only(site, top=SLURM_NAMES, Epilog=companion)[3].count("SLURM_UID") == 1
