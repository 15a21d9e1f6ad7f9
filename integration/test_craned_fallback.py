"""PMIx and container steps: handed to upstream's supervisor, or failed through a status."""

import sys
from pathlib import Path

import pytest

from .standins import PROBE, cgroups, delimited
from .standins.node import CONFIG

pytestmark = pytest.mark.native

# Reads one frame as upstream does, without waiting for the end of the pipe.
UPSTREAM = """
import itertools, os, pathlib, sys
options = dict(zip(sys.argv[1::2], map(int, sys.argv[2::2])))
with open(options["--input-fd"], "rb") as pipe:
    head, size = b"", 0
    for shift in itertools.count(0, 7):
        head += pipe.read(1)
        size |= (head[-1] & 0x7F) << shift
        if head[-1] < 0x80:
            break
    pathlib.Path(f"/var/tmp/standins/upstream.{os.getpid()}").write_bytes(head + pipe.read(size))
os.write(options["--output-fd"], b"\\x02\\x08\\x01")
"""
FOREIGN = {
    "pmix": lambda job, **spec: job.crun(f"{PROBE} task", meta={"mpi": "pmix"}, **spec),
    "container": lambda job, **spec: job.batch(f"{PROBE} task", type="Container", container_meta={}, **spec),
    "pod": lambda job, **spec: job.daemon(type="Container", pod_meta={"name": "pod"}, **spec),
}


@pytest.fixture
def fallback(node):
    node.craned.env["CSUPERVISOR_FALLBACK"] = node.script(
        "upstream", UPSTREAM, header=f"#!{sys.executable} -S\n"
    )


@pytest.mark.parametrize("kind", FOREIGN)
def test_upstream_gets_the_same_pid_and_the_same_frame(node, fallback, kind):
    job = node.job().allocate() if kind == "pod" else node.job().start()
    frame = FOREIGN[kind](job, env={"LARGER_THAN_A_PIPE": "x" * 2_000_000})
    data = delimited(frame.SerializeToString())
    upstream = node.craned.spawn(frame, data=data)
    assert upstream.wait_for_exit() == 0
    assert Path(node.scratch, f"upstream.{upstream.pid}").read_bytes() == data
    assert (upstream.answer, upstream.reports) == (b"\x02\x08\x01", [])
    cgroups.destroy(job.cgroup if kind == "pod" else upstream.cgroup)


def test_other_steps_stay_with_us(node, fallback):
    job = node.job().start()
    assert job.run(job.crun("pmix=1 true")) == ("Completed", 0)
    assert list(node.scratch.glob("upstream.*")) == []


def test_with_a_fallback_that_is_missing_a_pmix_step_fails_and_crun_says_why(node):
    node.craned.env["CSUPERVISOR_FALLBACK"] = "/etc/crane/missing"
    job = node.job().start()
    frame = FOREIGN["pmix"](job)
    assert job.run(frame) == ("Failed", 331)
    crun = node.crun(frame)
    assert b"pmix" in crun.stderr.lower() and crun.exits[0][0] != 0
    assert node.seen.names == []


@pytest.mark.parametrize("kind", ["pmix", "pod"])
def test_nothing_is_handed_over_while_the_site_has_settings_that_upstream_would_drop(node, fallback, kind):
    CONFIG.write_text("ControlMachine: ctld\nCsupervisor: {Limits: {nofile: 333}}")
    if kind == "pod":
        job = node.job()
        job.start(FOREIGN[kind](job))
    else:
        job = node.job().start()
        frame = job.crun("ulimit -n", meta={"mpi": "pmix"})
        assert (job.run(frame), node.crun(frame).stdout[0]) == (("Completed", 0), b"333\n")
    assert list(node.scratch.glob("upstream.*")) == []
