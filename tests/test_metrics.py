"""`csupervisor metrics`, read by Prometheus's own parser, and what goes to syslog."""

import fcntl
import signal
import socket
from contextlib import suppress

import pytest

from .prometheus import scrape


def metrics(site):
    done = site.call("metrics")
    assert done.status == 0
    return scrape(done.stdout)


def test_a_new_node_has_zeros(site):
    value = metrics(site)
    names = ["drains_total", "owed_drains", "owed_epilogs", "jobs_running", "damaged_files"]
    assert [value(name) for name in names] + [value("jobs_total", status="Failed")] == [0] * 6


def test_runs_failures_times_jobs_and_drains_are_counted(site):
    odd = site.script("sleep 0.11", 'p\\ro"l}o{g 检查.sh')
    site.configure(Prolog=odd)
    site.hooks(TaskEpilog="[ $CRANE_PROCID = 0 ]", Epilog="[ $CRANE_JOB_EXIT_CODE = 0 ]")
    site.run("true", "-n3")
    site.run("exit 3")
    value = metrics(site)
    prolog = {"hook": "Prolog", "script": str(odd)}
    task = {"hook": "TaskEpilog", "script": f"{site.directory}/TaskEpilog.sh"}
    assert [value(f"hook_{name}_total", **by) for by in (prolog, task) for name in ("runs", "failures")] == [
        2,
        0,
        4,
        2,
    ]
    buckets = [
        value("hook_duration_seconds_bucket", **prolog, le=le) for le in ("0.1", "60.0", "300.0", "+Inf")
    ]
    assert buckets == [0, 2, 2, 2] and value("hook_duration_seconds_count", **prolog) == 2
    assert 0.22 <= value("hook_duration_seconds_sum", **prolog) < 120
    assert [value("jobs_total", status=status) for status in ("Completed", "Failed", "Cancelled")] == [
        1,
        1,
        0,
    ]
    assert value("drains_total") == 1


def test_users_own_scripts_share_one_label(site):
    for name in ("secret-a.sh", "secret-b.sh"):
        script = site.script("true", name)
        site.run("true", "--task-prolog", script, "--epilog", script)
    assert [
        metrics(site)("hook_runs_total", hook=hook, script="user") for hook in ("--task-prolog", "CrunEpilog")
    ] == [2, 2]
    assert "secret" not in site.call("metrics").stdout


def test_a_cancelled_prolog_is_no_failure(site):
    site.hooks(Prolog="linger prolog")
    job = site.start_job()
    site.process("prolog")
    assert metrics(site)("jobs_running") == 1
    job.signal(signal.SIGTERM)
    job.wait()
    by = {"hook": "Prolog", "script": f"{site.directory}/Prolog.sh"}
    assert [metrics(site)(f"hook_{name}_total", **by) for name in ("runs", "failures")] == [1, 0]


def test_jobs_side_by_side_lose_no_count_and_wait_for_no_lock(site):
    site.run()
    with open(site.state / "counters/0.lock") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert [job.wait().status for job in [site.start_job() for _ in range(6)]] == [0] * 6
    assert metrics(site)("jobs_total", status="Completed") == 7


def test_a_killed_jobs_epilogs_are_owed_until_recovery(site):
    site.hooks(TaskEpilog="true", Epilog="true")
    job = site.start_job("linger task")
    site.process("task")
    before = metrics(site)("owed_epilogs")
    job.kill()
    killed = metrics(site)("owed_epilogs")
    site.call("recover")
    value = metrics(site)
    assert (before, killed, value("owed_epilogs"), value("jobs_total", status="Failed")) == (0, 2, 0, 1)


def test_a_damaged_counter_file_is_named_and_kept_and_counting_goes_on(site):
    site.run()
    damaged = site.write("state/counters/0.lines", '{"format": 1, "drains": NaN}')
    assert site.run().messages == []
    value = metrics(site)
    assert (value("jobs_total", status="Completed"), value("damaged_files")) == (1, 1)
    assert site.call("metrics").said(damaged, "'drains'") and "NaN" in damaged.read_text()


@pytest.mark.parametrize("torn", [b"\0" * 300, b"\0" * 9000, b'\0\0\0: 2}, "drains": 0}', b'\n{"form'])
def test_a_line_that_a_power_cut_has_torn_costs_no_earlier_count(site, torn):
    site.run()
    with open(site.state / "counters/0.lines", "ab") as file:
        file.write(torn)
    assert metrics(site)("jobs_total", status="Completed") == 1
    site.run()
    assert metrics(site)("jobs_total", status="Completed") == 2


@pytest.fixture
def syslog(site):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as listener:
        site.env["CSUPERVISOR_SYSLOG"] = str(site.directory / "log")
        listener.bind(site.env["CSUPERVISOR_SYSLOG"])
        yield listener


def received(listener):
    lines = []
    with suppress(BlockingIOError):
        while True:
            lines.append(listener.recv(65536).decode())
    return lines


def test_syslog_hears_of_failed_root_hooks_drains_and_the_jobs_end_and_of_nothing_else(site, syslog):
    site.hooks(
        Prolog="#CHOOK --on-failure warn\nexit 2",
        TaskEpilog="exit 1",
        Epilog=r"printf 'disk\033]0;\n' >&2; exit 3",
    )
    job = site.start_job("exit 1", "--job-id", 90007)
    job.wait()
    epilog = rf"Epilog {site.directory}/Epilog.sh failed for job 90007: exited 3: disk\x1b]0;"
    *troubles, end = received(syslog)
    assert end.startswith(f'<30>csupervisor[{job.pid}]: {{"event": "job_end", "job_id": 90007, ')
    assert troubles == [
        f"<28>csupervisor[{job.pid}]: Prolog {site.directory}/Prolog.sh failed for job 90007: exited 2",
        f"<28>csupervisor[{job.pid}]: {epilog}",
        f"<27>csupervisor[{job.pid}]: draining the node: {epilog}",
    ]


def test_a_syslog_that_does_not_read_holds_up_no_job(site, syslog):
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as filler,
        suppress(BlockingIOError),
    ):
        while True:
            filler.sendto(b"x", site.env["CSUPERVISOR_SYSLOG"])
    site.hooks(Epilog="exit 1")
    assert (site.run().status, site.node()["state"]) == (0, "DRAIN")
