"""The benchmark runs and its report has the right shape. Nothing here depends on how long anything took."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.native

ROOT = Path(__file__).parent.parent
CSUPERVISOR = str(Path(sys.executable).with_name("csupervisor"))


def bench(*arguments):
    small = ["--rounds", "1", "--tasks", "2", "--jobs", "3", "--idle-seconds", "1"]
    argv = [sys.executable, "-m", "benchmarks", *small, *arguments]
    return subprocess.run(argv, cwd=ROOT, capture_output=True, text=True, timeout=300)


def test_one_round_fills_every_row_and_takes_slurm_in_where_it_is_installed():
    from benchmarks import slurm

    result = bench("--json")
    assert result.returncode == 0, result.stderr + result.stdout
    report = json.loads(result.stdout)
    rows = {(row["section"], row["figure"]): row for row in report["rows"]}

    assert list(report["subjects"]) == ["ours", "slurm"][: 1 + slurm.installed()]
    assert {"Hardware", "System", "Ours", "Slurm"} <= report["machine"].keys()
    assert [key for key, row in rows.items() if len(row["samples"].get("ours", ())) != 1] == []
    assert rows["burst", "wrong"]["targets"] == {"0": True}
    assert [met is None for met in rows["job", "cpu"]["targets"].values()] == [False, True]  # no baseline
    (floor,) = report["sections"]["job"]["floors"]["cpu"]
    assert rows["job", "cpu"]["floors"]["ours"] == rows["job", "cpu"]["values"]["ours"] / floor
    with_slurm = {section for (section, _), row in rows.items() if "slurm" in row["values"]}
    assert with_slurm >= {"step", "idle", "run", "wide"} if slurm.installed() else not with_slurm


def test_cpu_time_includes_a_process_that_nobody_of_ours_waits_for():
    from benchmarks.processes import cpu_seconds

    burn = "import os, time\nif not os.fork():\n    while time.process_time() < 0.2: pass"
    before = cpu_seconds()
    subprocess.run(
        [sys.executable, "-c", burn], stdout=subprocess.PIPE, check=True
    )  # the orphan holds the pipe
    assert cpu_seconds() - before >= 0.19


def test_picked_sections_make_an_aligned_table_with_a_column_for_each_subject():
    others = ["--peer", CSUPERVISOR, "--baseline", "v0", "--baseline-program", CSUPERVISOR]
    result = bench("--no-slurm", *others, "launch", "job")
    assert result.returncode == 0, result.stderr + result.stdout
    lines = [line for line in result.stdout.splitlines() if line.startswith("|")]
    header, _, floor, launch, job = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)

    assert len({tuple(map(len, line.split("|"))) for line in lines}) == 1
    assert header == ["Measure", "csupervisor", "v0", "Peer", "Target"]
    assert floor[0].startswith("The floor")
    assert [cell.endswith("× floor") for cell in launch[1:4] + job[1:4]] == [True, False, *[True] * 4]
    assert "of the baseline" in job[4] and "not judged" not in job[4]


def test_a_peer_that_never_gets_ready_is_reported_as_failed_beside_our_figures():
    result = bench("--no-slurm", "--json", "--peer", "/bin/false", "launch")
    report = json.loads(result.stdout)
    (row,) = report["rows"]

    assert result.returncode == 1
    assert [(failure["subject"], failure["section"]) for failure in report["failures"]] == [
        ("peer", "launch")
    ]
    assert (list(row["values"]), row["failed"]) == (["ours"], ["peer"])
