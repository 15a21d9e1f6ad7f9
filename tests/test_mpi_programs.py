"""Telling an MPI program from its file."""

import os

import pytest

from csupervisor.mpi.programs import mpi_of

from .mpi import compiled


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("import os\nfrom mpi4py import MPI\n", "mpi4py"),
        ("import mpi4py.MPI as mpi\n", "mpi4py"),
        ("if wanted:\n    from mpi4py import MPI\n", ""),
        ("import mpi4py\n", ""),
    ],
)
def test_a_script_counts_if_it_is_sure_to_start_mpi(tmp_path, text, found):
    (script := tmp_path / "script").write_text(text)
    script.chmod(0o755)
    assert mpi_of(["python3.12", "-u", "-W", "ignore", str(script)], "") == found
    assert mpi_of(["script"], str(tmp_path)) == found


def test_other_commands_do_not_count_and_a_fifo_is_not_opened(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo", 0o755)
    commands = [
        ["sh"],
        ["missing"],
        ["nul\0"],
        [str(fifo)],
        [str(tmp_path)],
        ["python"],
        ["python", str(fifo)],
        ["a" * 5000],
    ]
    assert {mpi_of(words, os.defpath) for words in commands} == {""}


def test_a_damaged_executable_raises_nothing(tmp_path):
    whole, program, found = compiled("mpich"), tmp_path / "program", set()
    program.touch(0o755)
    for at in range(0, 1024, 4):
        for data in (whole[:at], whole[:at] + b"\xff" * 4 + whole[at + 4 :]):
            program.write_bytes(data)
            found.add(mpi_of([str(program)], "")[:6])
    assert found == {"", "libmpi"}
