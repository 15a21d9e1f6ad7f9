"""The benchmark runs and its report has the right shape. Nothing here depends on how long anything took."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.native

ROOT = Path(__file__).parent.parent
TARGETED = {
    *("ready", "step", "launch", "status", "run", "wide", "scale", "tight_call", "tight_ran"),
    *(f"{role}_{figure}" for role in ("step", "extern", "watcher") for figure in ("wakeups", "rss")),
}


def bench(*arguments):
    small = ["--rounds", "1", "--tasks", "2", "--idle-seconds", "1"]
    argv = [sys.executable, "-m", "benchmarks", *small, *arguments]
    return subprocess.run(argv, cwd=ROOT, capture_output=True, text=True, timeout=300)


def test_one_round_fills_every_row_and_takes_slurm_in_where_it_is_installed():
    from benchmarks import slurm

    result = bench("--json")
    assert result.returncode == 0, result.stderr + result.stdout
    report = json.loads(result.stdout)
    rows = {row["figure"]: row for row in report["rows"]}

    assert report["subjects"] == ["ours", "slurm"][: 1 + slurm.installed()]
    assert report["failures"] == []
    assert report["floor"]["samples"]
    assert {"Hardware", "System", "Ours", "Slurm", "Rounds"} <= report["machine"].keys()
    assert all(len(row["samples"]["ours"]) == 1 for row in rows.values())
    assert {figure for figure, row in rows.items() if row["target"]} == TARGETED
    judged = {figure for figure, row in rows.items() if row["met"] is not None}
    assert judged == (TARGETED if slurm.installed() else TARGETED - {"wide"})
    assert rows["ready"]["floors"]["ours"] == rows["ready"]["values"]["ours"] / report["floor"]["value"]
    assert {figure for figure, row in rows.items() if "slurm" in row["values"]} == (
        {"step", "run", "wide", "step_wakeups", "step_rss", "step_private"} if slurm.installed() else set()
    )


def test_picked_measures_make_an_aligned_table_with_a_column_for_the_peer():
    result = bench(
        "--no-slurm", "--peer", str(Path(sys.executable).with_name("csupervisor")), "launch", "run"
    )
    assert result.returncode == 0, result.stderr + result.stdout
    lines = [line for line in result.stdout.splitlines() if line.startswith("|")]
    header, _, floor, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)

    assert len({tuple(map(len, line.split("|"))) for line in lines}) == 1
    assert header == ["Measure", "Ours", "Peer", "Target", "Result"]
    assert floor[0].startswith("The floor")
    assert [row[0].split("`")[1] for row in rows] == ["ExecuteStep", "run -- true"]
    for _, ours, peer, _, verdict in rows:
        assert ours.endswith("× floor)") and peer.endswith("× floor)")
        assert verdict in ("met", "missed")


def test_a_peer_that_never_gets_ready_is_reported_as_failed_beside_our_figures():
    result = bench("--no-slurm", "--json", "--peer", "/bin/false", "launch")
    report = json.loads(result.stdout)
    (row,) = report["rows"]

    assert result.returncode == 1
    assert [(failure["subject"], failure["measure"]) for failure in report["failures"]] == [
        ("peer", "launch")
    ]
    assert (list(row["values"]), row["failed"]) == (["ours"], ["peer"])
