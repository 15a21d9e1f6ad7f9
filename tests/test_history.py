"""What is kept of past jobs: its order, its bounds, and the filters of `show --list`."""

import json
import os
import pwd
import shutil
import sys
import time
from datetime import datetime

import pytest

from csupervisor.engine.context import open_state
from csupervisor.store import schema
from csupervisor.store.index import OPEN_LINES, Index
from csupervisor.store.records import BLOCK, KEPT_BYTES, KEPT_JOBS, Record, prune

from .harness import until

US = pwd.getpwuid(os.geteuid()).pw_name
# csupervisor, with a wall clock that is behind by the seconds in the site's file `behind`.
WITH_A_CLOCK = """
import os, sys, time
real, file = time.time, os.environ["HOME"] + "/behind"
time.time = lambda: real() - float(open(file).read() or 0)
time.time_ns = lambda: int(time.time() * 1e9)
del sys.argv[1]
from csupervisor.cli import main
main()
"""


def plant(site, ids, size=None, first_order=0, **fields):
    """Ends a job for each id as a supervisor does, without the time that running it would take."""
    state = open_state(str(site.state), {})
    jobs, index = state.child("jobs"), Index(state)
    for job_id in ids:
        record = Record(job_id, "old", "nobody", 1000.0, "", "Completed", 0, 0, "", 1001.0, drained=False)
        record, file = record._replace(**fields), f"{first_order + job_id:020}-{job_id}-job.json"
        jobs.write(file, record)
        if size:
            os.truncate(site.state / "jobs" / file, size)
        index.add(file, True, size or BLOCK, record.summary())
        if size and index.is_full():
            prune(state)


def listed(site, *flags, field="job_id"):
    return [job[field] for job in site.show("--list", *flags)]


def only_record(site):
    (path,) = site.state.glob("jobs/*.json")
    return path


def test_ten_thousand_jobs_are_kept_and_only_our_own_files_go(site):
    others = [
        site.write(f"state/jobs/{name}", "mine") for name in ("a.sh", "1-2-3.json", f"{0:020}-1-job.json")
    ]
    site.hooks(Prolog="true")
    long = site.start_job("note up; await go", "--job-id", 90001)
    site.wait_for_note("up")
    until(lambda: list(site.state.glob("jobs/*-90001-job.json")))
    site.run("true", "--job-id", 90000)
    last = KEPT_JOBS + OPEN_LINES
    plant(site, range(1, last + 1), first_order=time.time_ns())
    site.open_gate("go")
    assert long.wait().status == 0

    kept = listed(site, "--limit", 20000)
    assert kept == [90001, *range(OPEN_LINES + 1, last + 1)]
    assert listed(site) == kept[-50:]
    assert (site.call("show", kept[1] - 1).status, site.call("show", kept[1]).status) == (1, 0)
    assert [path.read_text() for path in others] == ["mine"] * 3
    assert 'csupervisor_jobs_total{status="Completed"} 2\n' in site.call("metrics").stdout


def test_large_records_are_kept_only_up_to_the_bound(site):
    size = 2 << 20
    plant(site, range(1, 601), size=size)  # sparse files
    sizes = {int(path.name[:20]): path.stat().st_size for path in site.state.glob("jobs/*")}
    assert KEPT_BYTES - 8 * (size + BLOCK) < sum(sizes.values()) <= KEPT_BYTES
    assert sorted(sizes) == list(range(min(sizes), 601))


def test_filters_combine_and_the_limit_takes_the_newest(site):
    plant(site, [1, 2])
    plant(site, [3], status="Cancelled")
    site.run("exit 1", "--job-id", 90004)
    site.run("true", "--job-id", 90005)
    site.hooks(Epilog="exit 1")
    site.run("true", "--job-id", 90006)
    assert listed(site, "--failed") == [3, 90004, 90006]
    assert listed(site, "--user", "nobody") == [1, 2, 3]
    assert listed(site, "--failed", "--user", US, "--limit", 1) == [90006]
    assert listed(site, "--since", "1h") == listed(site, "--since", "2001-01-01") == [90004, 90005, 90006]
    assert listed(site, "--since", site.show(90005)["started"]) == [90005, 90006]
    assert listed(site, "--user", "someone-else") == []
    assert listed(site, field="drained") == [False] * 5 + [True]
    *_, five, six = site.call("show", "--list").stdout.splitlines()
    assert "drained" not in five and "Completed" in six and six.endswith("drained the node")


@pytest.mark.parametrize("words", ["--failed", "7 --limit 1", "--list --since soon", "--list --limit 0"])
def test_a_wrong_filter_is_named(site, words):
    done = site.call("show", *words.split())
    assert done.status == 2 and done.said([word for word in words.split() if word[0] == "-"][-1])


def test_records_that_the_index_lacks_are_listed_and_entered_once(site):
    site.hooks(Epilog="exit 1")
    site.run()
    released = json.loads(only_record(site).read_text())
    del released["drained"], released["booted"]
    only_record(site).write_text(json.dumps(released))
    index = site.state / "index/open.lines"
    index.write_bytes(index.read_bytes().replace(b"Completed", b"Cancelled"))
    for _ in range(2):
        assert [(job["status"], job["drained"]) for job in site.show("--list")] == [("Completed", True)]
        assert index.read_bytes().count(b"Completed") == 1


def test_a_clock_set_back_between_jobs_repeats_no_id_and_changes_no_order(site):
    site.wrapper = [sys.executable, "-c", WITH_A_CLOCK]
    for name, hours in [("a", 0), ("b", 8), ("c", 8), ("d", 16)]:
        site.write("behind", str(hours * 3600))
        site.run("true", "-J", name)
        if name == "b":
            for path in site.state.glob("last-*.json"):
                path.write_text("")  # as a power cut may leave it
    assert listed(site) == sorted(set(listed(site)))
    assert (listed(site, field="name"), site.show()["name"]) == (list("abcd"), "d")
    assert datetime.fromisoformat(site.show()["started"]).timestamp() < time.time() - 15 * 3600


def test_a_clock_set_back_within_a_job_changes_no_order_or_duration(site):
    site.wrapper = [sys.executable, "-c", WITH_A_CLOCK]
    site.write("behind", "0")
    site.hooks(Prolog="true", Epilog="note $CRANE_JOB_EXIT_CODE")
    site.run("echo 28800 >$site/behind; sleep 0.1; exit 3")
    job = site.show()
    assert ([hook["hook"] for hook in job["hooks"]], site.notes) == (["Prolog", "Epilog"], ["3"])
    assert 0.1 <= job["seconds"] < 600


def test_a_clock_set_back_between_a_jobs_steps_changes_no_order_or_duration(site):
    site.hooks(Prolog="true")
    site.run("sleep 0.1")
    path = only_record(site)
    extern = json.loads(path.read_text())
    step = {**extern, "entries": [{**extern["entries"].pop(), "hook": "TaskProlog"}]}
    for holder, key in [
        (step, "started"),
        (step, "ended"),
        (step, "booted"),
        (step["entries"][0], "started"),
    ]:
        holder[key] -= 28800
    path.unlink()
    for part, record in enumerate([extern, step]):
        site.write(f"state/jobs/{part:020}-7-{part}.json", json.dumps(record))
    job = site.show(7)
    assert [hook["hook"] for hook in job["hooks"]] == ["Prolog", "TaskProlog"]
    assert 0.1 <= job["seconds"] == listed(site, field="seconds")[0] < 600


@pytest.mark.parametrize("value", ["NaN", "Infinity", "-Infinity", "1e300", "-1e12", "9" * 400, '"soon"'])
def test_a_time_that_is_no_time_is_named(site, value):
    plant(site, [1])
    path = only_record(site)
    path.write_text(path.read_text().replace("1000.0", value))
    shutil.rmtree(site.state / "index")
    for words, status in [(["show"], 1), (["show", "--list"], 0)]:
        done = site.call(*words)
        assert done.status == status and done.said(path, "damaged", "'started'")


@pytest.mark.parametrize(
    ("kind", "data"),
    [(int, 1 << 64), (int, True), (tuple[int, int], [1]), (dict[str, float], {"a": float("nan")})],
)
def test_no_stored_value_is_taken_outside_its_type(kind, data):
    with pytest.raises(ValueError, match=r"range|type"):
        schema.load(kind, data)


def test_a_result_that_could_not_be_stored_is_not_blamed_on_a_kill(site):
    site.hooks(Epilog="cd $site/state/jobs; until mkdir $(echo *.json).tmp; do sleep 0.02; done")
    done = site.run()
    assert done.status == 0 and done.said("cannot write")
    job = site.show()
    assert (job["status"], job["exit_code"]) == ("Unknown", None)
    assert "not stored" in job["reason"] and "killed" not in site.call("show").stdout
    assert listed(site, field="status") == ["Completed"]
