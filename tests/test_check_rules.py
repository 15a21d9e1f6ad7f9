"""What `check` says of `#CHOOK` rules, of files that are passed over, and of the mode to pick."""

import pytest

from .harness import CSUPERVISOR
from .test_check_findings import GOOD, findings, only

COMPANIONS = {"Prolog": f"{CSUPERVISOR}-prolog", "Epilog": f"{CSUPERVISOR}-epilog"}


@pytest.fixture(autouse=True)
def sound_scripts(site):
    for name in ("prolog.d/50-make.sh", "epilog.d/10-log.sh"):
        site.write(name, GOOD, 0o755)


def with_rule(site, name, rule):
    return site.write(name, f"#!/bin/sh\n#CHOOK --timeout 1\n#CHOOK {rule}\ntrue\n", 0o755)


@pytest.mark.parametrize(
    ("name", "rule", "words"),
    [
        *(
            ("prolog.d/x", f"--retries {n}", "from 0 to 100")
            for n in ("", "-1", "1.5", "many", "101", "9" * 5000, "²")
        ),
        ("prolog.d/x", "--on-failure warn,requeue", "is not warn, fail, drain, requeue or drain,requeue"),
        ("prolog.d/x", "--on-failure drain requeue", "'drain requeue' is not"),
        ("prolog.d/x", "--undoes 50-make.sh", "only in an Epilog"),
        ("epilog.d/x", "--on-failure requeue", "only in a Prolog"),
        ("epilog.d/x", "--undoes", "file name"),
        ("epilog.d/x", "--undoes /etc/crane/prolog.d/50-make.sh", "without its directory"),
        ("epilog.d/x", "--undoes 50-make", "did you mean 50-make.sh?"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_rule_is_an_error_on_its_own_line(site, name, rule, words):
    with_rule(site, name, rule)
    *place, text = only(site, **COMPANIONS, PrologFlags="RunInJob")
    assert (place, words in text) == (["error", name, 3], True), text


def test_a_task_prolog_cannot_requeue(site):
    assert only(site, TaskProlog=with_rule(site, "t.sh", "--on-failure requeue"))[:3] == ("error", "t.sh", 3)


@pytest.mark.parametrize(
    "effects",
    ["drain,requeue", "requeue,drain", "drain, requeue", "'drain,requeue'", "drain --on-failure requeue"],
)
def test_good_rules_are_listed_however_they_are_typed(site, effects):
    with_rule(site, "prolog.d/a=b.sh", f"--on-failure {effects} --retries=2")
    with_rule(site, "epilog.d/x", '--undoes "a=b.sh"')
    assert findings(site, **COMPANIONS, PrologFlags="RunInJob") == []
    prolog, _, epilog, _ = site.call("check", "--json").json()["hooks"]
    assert (prolog["on_failure"], prolog["retries"], epilog["undoes"]) == ("drain,requeue", 2, ["a=b.sh"])


def test_one_health_check_may_be_both_a_prolog_and_an_epilog(site):
    script = with_rule(site, "health.sh", "--on-failure drain,requeue")
    assert findings(site, Prolog=script, Epilog=script, PrologFlags="RunInJob") == []


def test_retries_count_against_craneds_timeout(site):
    with_rule(site, "prolog.d/50-make.sh", "--retries 3")
    assert findings(site, **COMPANIONS, PrologTimeout=8) == []
    assert "may take 7.5 s" in only(site, PrologTimeout=7)[3]


@pytest.mark.parametrize("prolog", [COMPANIONS["Prolog"], "prolog.d/*"])
def test_a_readme_is_passed_over_with_one_warning(site, prolog):
    site.write("prolog.d/README", "These run before each job; see `scontrol show job`.\r\n")
    *place, text = only(site, Prolog=prolog, PrologFlags="RunInJob")
    assert (place, "passed over" in text) == (["warning", "prolog.d/README", None], True)
    assert len(site.call("check", "--json").json()["hooks"]) == 1


def test_a_readme_that_craned_would_run_is_an_error(site):
    site.write("prolog.d/README", GOOD)
    assert only(site, Prolog="prolog.d/*")[:2] == ("error", "prolog.d/README")


@pytest.mark.parametrize("reading", ["$CUDA_VISIBLE_DEVICES", '"${CUDA_VISIBLE_DEVICES:-}"'])
def test_a_prolog_outside_the_job_that_reads_its_visible_devices_is_told_what_to_read(site, reading):
    site.write("prolog.d/50-make.sh", f"#!/bin/sh\necho {reading}\n", 0o755)
    *place, text = only(site, **COMPANIONS)
    assert (place, "CRANE_JOB_GPUS" in text) == (["warning", "prolog.d/50-make.sh", 2], True)
    assert findings(site, PrologFlags="RunInJob") == []


def test_a_script_that_sets_its_visible_devices_may_read_them(site):
    body = "#!/bin/sh\nexport CUDA_VISIBLE_DEVICES=$CRANE_JOB_GPUS\necho $CUDA_VISIBLE_DEVICES\n"
    site.write("epilog.d/10-log.sh", body, 0o755)
    assert findings(site, **COMPANIONS) == []


def test_with_neither_mode_every_advice_is_the_companions(site):
    script = site.write("p.sh", "#!/bin/sh\n#CHOOK --timeout 5\necho $SLURM_JOB_USER\n", 0o755)
    advice = [finding["fix"] for finding in findings(site, Prolog=script)]
    advice += [line for line in site.run().stderr.splitlines() if "in the cluster craned runs" in line]
    assert [("csupervisor-prolog" in line, "RunInJob" in line) for line in advice] == [(True, False)] * 3
