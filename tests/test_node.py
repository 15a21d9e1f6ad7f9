"""The node's stored state: drains, their reasons, and the directory that holds them."""

import stat

import pytest


def test_the_state_follows_the_jobs(site):
    assert (site.node()["state"], site.node()["reason"]) == ("IDLE", "")
    job = site.start_job("mark task; await gate")
    site.process("task")
    assert site.node()["state"] == "ALLOC"
    site.open_gate("gate")
    job.wait()
    assert site.call("node").stdout == "IDLE\n"


@pytest.mark.parametrize("command", ["run", "alloc"])
def test_a_drained_node_refuses_jobs_until_it_is_resumed(site, command):
    site.hooks(CrunProlog="note hook", Epilog="note hook")
    assert site.call("node", "drain", "--reason", "换硬盘").status == 0
    done = site.run("note task", command=command)
    assert (done.status, site.notes) == (125, [])
    assert done.said("drained", "换硬盘", "csupervisor node resume")
    assert site.call("node", "resume").status == 0
    assert site.run(command=command).status == 0


def test_a_reason_names_the_hook_script_job_verdict_and_last_line_of_stderr(site):
    site.hooks(Epilog="echo earlier >&2; echo /scratch is busy >&2; echo >&2; echo on stdout; exit 3")
    site.run()
    script, job = site.directory / "Epilog.sh", site.show()["job_id"]
    assert site.node()["reason"] == f"Epilog {script} failed for job {job}: exited 3: /scratch is busy"


def test_the_first_reason_stays_first_and_an_administrators_comes_above_all(site):
    site.hooks(Prolog="exit 1", Epilog="exit 2")
    site.run()
    assert [reason.split()[0] for reason in site.node()["reasons"]] == ["Prolog", "Epilog"]
    for reason in ("first", "second", "first"):
        site.call("node", "drain", "--reason", reason)
    assert [reason.split()[0] for reason in site.node()["reasons"]] == ["first", "second", "Prolog", "Epilog"]


def test_a_running_job_finishes_on_a_drained_node_and_does_not_replace_the_reason(site):
    site.hooks(Epilog="exit 1")
    assert site.run("csupervisor node drain --reason mine").status == 0
    assert site.node()["reason"].startswith("mine; Epilog")


def test_drains_at_the_same_moment_are_all_kept(site):
    for started in [site.start("node", "drain", "--reason", number) for number in range(6)]:
        started.wait()
    assert sorted(site.node()["reasons"]) == list("012345")


def test_a_reason_stays_one_line_of_text(site):
    site.call("node", "drain", "--reason", "a\nb\x1b[31m\udcff")
    assert site.node()["reason"].isprintable()


@pytest.mark.parametrize(
    "words", [["drain"], ["drain", "--reason", " "], ["resume", "--reason", "x"], ["up"]]
)
def test_bad_usage_changes_nothing(site, words):
    assert (site.call("node", *words).status, site.node()["state"]) == (2, "IDLE")


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("", "damaged"),
        ('{"format": 1, "reasons": [{"te', "damaged"),
        ('{"format": 1, "reasons": 7}', "damaged"),
        ("\udcff\0", "damaged"),
        ('{"format": 99, "reasons": []}', "newer"),
    ],
)
def test_an_unreadable_node_state_is_named_and_kept_and_takes_no_job(site, content, named):
    site.node()
    path = site.write("state/node.json", content.encode(errors="surrogateescape"), 0o600)
    before = path.read_bytes()
    for words, status in [(["run", "--", "true"], 125), (["node"], 1), (["node", "resume"], 1)]:
        done = site.call(*words)
        assert done.status == status
        assert done.said(path, named)
    assert path.read_bytes() == before


def test_the_state_is_private_whatever_the_umask(site):
    site.hooks(Prolog="true", TaskEpilog="true", Epilog="exit 1")
    site.configure(PrologFlags="Serial")
    site.run('cp -a "$site/state" "$site/during"', umask=0)
    for top in (site.state, site.directory / "during"):
        assert {stat.S_IMODE(path.stat().st_mode) for path in [top, *top.rglob("*")]} == {0o600, 0o700}


@pytest.mark.parametrize("name", ["state", "state/owed"])
def test_a_state_directory_that_others_can_write_is_refused(site, name):
    site.run()
    (site.directory / name).chmod(0o777)
    done = site.run("note task")
    assert (done.status, site.notes) == (125, [])
    assert done.said(site.directory / name, "chmod")


def test_a_state_directory_that_is_a_file_is_refused(site):
    site.write("state", "")
    done = site.run()
    assert done.status == 125
    assert done.said(site.state, "Not a directory")
