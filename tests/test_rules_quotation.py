"""Which line of a script's output a drain reason quotes."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from csupervisor.rules.quotation import MAX_LENGTH, last_lines, quotation, tail_of

SICK = "GPU 3 is at 100% and 97 C"


@pytest.mark.parametrize("shell", ["bash", "sh"])
@pytest.mark.parametrize(
    "script",
    [
        "echo fine; echo $S >&2; echo also fine",
        "echo starting; echo $S; echo >&2",
        "set -x; echo $S; exit 1",
        "set -x; echo $S >&2; x=$(echo a); exit 1",
        "PS4='+(check.sh:7): '; set -x; echo $S >&2; exit 1",
        "echo $S; set -x; for i in $(seq 999); do : a long line of tracing; done",
        r"printf '\033[31m%s\033[0m\r\n' " + '"$S" >&2',
        r"echo $S; printf 'testing %d/3\r' 1 2 3 >&2",
        r"echo $S; printf '\rtesting %d/3' 1 2 3 >&2; echo >&2",
        r"printf 'testing %d/3\r' 1 2 3 >&2; echo $S >&2",
        "echo $S >&2; echo ' 45%|████▌     | 45/100 [00:01<00:01]' >&2",
        "echo $S >&2; echo '[=====>    ] burn-in' >&2; echo '.....' >&2; echo ' 45 %' >&2",
        "echo $S >&2; echo '################ 72.0%' >&2",
        "echo $S; echo +-----+-----+; echo ==========",
    ],
)
def test_the_message_is_found_among_traces_and_meters(shell, script):
    done = subprocess.run([shell, "-c", f"S='{SICK}'; {script}"], capture_output=True)
    assert quotation(tail_of(done.stderr), tail_of(done.stdout)) == SICK


def test_a_trace_of_several_lines_is_passed_over_whole():
    script = """set -x; x="it's\nnot this"; y=$'\\t\\''; echo sick >&2; x="it's\nnor\nthis"; exit 1"""
    assert quotation(subprocess.run(["bash", "-c", script], capture_output=True).stderr, b"") == "sick"


@pytest.mark.parametrize("line", ["显卡故障", "17", "disk 95% full", "Checking GPU 3........ FAILED"])
def test_a_plain_message_is_kept(line):
    assert quotation(f"earlier\n{line}\n".encode(), b"") == line


def test_blank_lines_are_dropped():
    assert last_lines(b"a\r\n\n \n  b") == ["a", "  b"]


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.binary(), st.binary())
def test_any_output_gives_one_short_printable_line(errors, output):
    line = quotation(tail_of(errors * 50), output)
    assert line.isprintable() and len(line) <= 10 * MAX_LENGTH + 3
