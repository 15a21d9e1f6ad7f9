"""`export`, `unset` and `print` in a task prolog's output."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from csupervisor.rules.directives import MAX_VARIABLE_BYTES, MAX_WARNINGS, changed, parse_directives

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

names = st.sampled_from(["A", "b_1", "_", "PATH"])
values = st.binary(max_size=20).map(lambda raw: raw.translate(None, b"\0\n").strip(b" \t\f\r"))
directives = st.lists(st.tuples(st.sampled_from(["export", "unset", "print", "noise"]), names, values))
scraps = [b"export ", b"unset ", b"print ", b"\n", b"\r", b"\0", b"=", b"A", b" ", b"\xff", b"\x1b"]
anything = st.lists(st.sampled_from(scraps) | st.binary(max_size=3), min_size=5).map(b"".join)


def written(kind, name, value):
    forms = {"export": b"export %s=%s" % (name.encode(), value), "unset": b"unset " + name.encode()}
    return (forms | {"print": b"print " + value, "noise": b"+ " + value})[kind] + b"\n"


@pytest.mark.parametrize(
    ("line", "value"),
    [
        (b'export A="x y"', '"x y"'),
        (b"export A=$HOME", "$HOME"),
        (b"export A=b=c", "b=c"),
        (b"export A=1 B=2", "1 B=2"),
        (b"export\t A = b", "b"),
        (b"export A=", ""),
        (b"export A=b  \r\n", "b  "),
        (b"unset A \r\n", None),
        (b"export A=1\nunset A\nexport A=2", "2"),
    ],
)
def test_a_value_is_the_rest_of_the_line(line, value):
    assert parse_directives(line) == ({"A": value}, b"", [])


def test_print_loses_its_leading_blanks_and_may_be_empty():
    assert parse_directives(b"print   x \nprint \nprint \xff").printed == b"x \n\n\xff\n"


@pytest.mark.parametrize("line", [b" export A=1", b"EXPORT A=1", b"exported A=1", b"printer", b"A=1", b""])
def test_other_output_is_passed_over(line):
    assert parse_directives(line) == ({}, b"", [])


@pytest.mark.parametrize(
    "line",
    [
        b"print",
        b"export A",
        b"export 1A=x",
        b"export =x",
        b"unset A B",
        b"unset A=1",
        b"export A=\0",
        b"print \0",
    ],
)
def test_a_malformed_directive_is_skipped_with_a_warning(line):
    changes, printed, (warning,) = parse_directives(b"export B=1\n" + line + b"\nunset C\n")
    assert (changes, printed) == ({"B": "1", "C": None}, b"")
    assert "line 2" in warning


def test_the_longest_variable_that_exec_takes_is_the_longest_accepted():
    longest = b"export A=" + b"x" * (MAX_VARIABLE_BYTES - len(b"A=\0"))
    assert "A" in parse_directives(longest).changes
    changes, _, (warning,) = parse_directives(longest + b"x")
    assert not changes and "too long" in warning


def test_warnings_are_bounded():
    warnings = parse_directives(b"export\n" * (MAX_WARNINGS + 500)).warnings
    assert warnings[MAX_WARNINGS:] == ["skipped 500 more lines"]


@seeded
@given(directives, st.sampled_from([b"\n", b"\r\n"]))
def test_directives_act_in_order_on_any_bytes(lines, ending):
    expected, printed = {"PATH": "/bin"}, b""
    for kind, name, value in lines:
        if kind == "export":
            expected[name] = os.fsdecode(value)
        elif kind == "unset":
            expected.pop(name, None)
        elif kind == "print":
            printed += value + b"\n"
    found = parse_directives(b"".join(written(*line) for line in lines).replace(b"\n", ending))
    assert (changed({"PATH": "/bin"}, found.changes), found.printed, found.warnings) == (
        expected,
        printed,
        [],
    )


@seeded
@given(directives, names, values, st.integers(0, 30))
def test_a_cut_never_gives_half_a_value(lines, name, value, kept):
    whole = b"".join(written(*line) for line in lines)
    found = parse_directives(whole + written("export", name, value)[:-1][:kept], cut=True)
    assert found[:2] == parse_directives(whole)[:2]
    assert "MaxOutputSize" in found.warnings[-1]


@seeded
@given(anything, st.booleans())
def test_any_output_gives_an_environment_fit_for_exec_and_warnings_fit_for_a_terminal(output, cut):
    changes, printed, warnings = parse_directives(output, cut=cut)
    assert all(name.isascii() and name.isidentifier() for name in changes)
    assert b"\0" not in printed + b"".join(os.fsencode(value or "") for value in changes.values())
    assert all(warning.isprintable() for warning in warnings)
