import json

from cgroup import Usage
from csupervisor.rules.outcome import SUCCESS, Result, Status
from csupervisor.rules.report import Asked, JobEnd, Used, as_json, report
from csupervisor.rules.spec import JobSpec, User

MIB = 1 << 20


def test_each_figure_is_named_for_what_it_is():
    used = Used(Usage(900.0, 768 * MIB), 256 * MIB)
    assert report(7, SUCCESS, 900, Asked(3600, 4, 1024 * MIB), used).decode().splitlines() == [
        "csupervisor: job 7 ended Completed, exit 0",
        "csupervisor:   time: 00:15:00 of 01:00:00 (25%)",
        "csupervisor:   CPU: 900.0 s, an efficiency of 25% for 4 CPUs",
        "csupervisor:   memory: asked for 1 GiB; largest process 256 MiB (25%), peak with page cache 768 MiB (75%)",
    ]


def test_what_is_not_known_is_not_given_as_zero():
    lines = report(
        7, Result(Status.Cancelled, 265, 137, "preempted"), 0, Asked(), Used(), node="cn1"
    ).decode()
    assert lines.splitlines() == [
        "csupervisor: job 7 ended Cancelled, exit 137 (preempted)",
        "csupervisor:   time: 00:00:00, with no limit",
        "csupervisor:   CPU on cn1: not known",
        "csupervisor:   memory on cn1: no limit; use not known",
    ]


def test_a_jobs_line_is_json_of_one_short_line_whatever_its_name():
    job = JobSpec(7, '"\n😀\udcff' * 5000, User("mei", 1000, 1000, ()), "/", {})
    line = as_json(job, JobEnd(exit_status=0, reason="😀" * 5000))
    assert line.isascii() and line.isprintable() and len(line) < 4000
    assert (json.loads(line)["status"], json.loads(line)["exit_code"]) == ("Unknown", None)
