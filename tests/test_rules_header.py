"""`#CHOOK` lines."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from csupervisor.rules.header import MAX_HEADER_BYTES, parse_header
from csupervisor.rules.hooks import MAX_TIMEOUT, Header, OnFailure

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


@pytest.mark.parametrize(
    "head",
    [
        b"#!/bin/sh\n#CHOOK --timeout 10 --on-failure warn\ntrue\n",
        b"#CHOOK --on-failure=warn\t--timeout=10",
        b"#!/bin/sh\n\n# \xd6\xd0\xce\xc4\n  #CHOOK --timeout 10 # short\n\n#CHOOK --on-failure warn\n",
        b"\xef\xbb\xbf#CHOOK --timeout 10 --on-failure warn\r\n",
        b"#CHOOK --timeout 99 --on-failure warn\n#CHOOK --timeout 10\n",
    ],
)
def test_rules_are_read_from_the_opening_comments(head):
    assert parse_header(head) == Header(10, OnFailure.WARN)


@pytest.mark.parametrize(
    "head", [b"", b"set -e\n#CHOOK --timeout 1", b"##CHOOK --timeout 1", b"#CHOOKS --timeout 1", b"#CHOOK"]
)
def test_other_lines_are_no_rules(head):
    assert parse_header(head) == Header()


@pytest.mark.parametrize(
    ("option", "named"),
    [
        ("--timeout", "not a number"),
        ("--timeout -1", "negative"),
        ("--timeout 10s", "'10s'"),
        ("--timeout 5 minutes", "'5 minutes'"),
        ("--timeout inf", "'inf'"),
        ("--timout 5", "'--timout'"),
        ("--on-failure ignore", "'ignore'"),
    ],
)
def test_a_faulty_option_is_named_and_spoils_no_other(option, named):
    timeout, on_failure, ((line, fault),), *_ = parse_header(
        f"#!/bin/sh\n#CHOOK {option} --on-failure fail".encode()
    )
    assert (timeout, on_failure, line) == (None, OnFailure.FAIL, 2)
    assert named in fault


def test_a_timeout_that_is_followed_by_its_own_unit_holds():
    fault = (1, "--timeout takes only a number; leave out 'seconds'")
    assert parse_header(b"#CHOOK --timeout 5 seconds") == Header(5, faults=(fault,))


def test_the_two_rules_for_root_take_no_value():
    head = b"#CHOOK --outside-job --timeout 3 --directives"
    assert parse_header(head) == Header(3, outside_job=True, directives=True)
    fault = (1, "--outside-job takes no value, but has 'false'")
    assert parse_header(b"#CHOOK --outside-job=false") == Header(faults=(fault,))


def test_a_value_cut_by_the_size_limit_is_not_used():
    rule = b"\n#CHOOK --timeout 1"
    assert parse_header((rule.rjust(MAX_HEADER_BYTES, b"#") + b"00\n")[:MAX_HEADER_BYTES]) == Header()


@seeded
@given(st.lists(st.binary(max_size=20)), st.integers(0, MAX_TIMEOUT), st.sampled_from(OnFailure), st.binary())
def test_no_comment_before_and_no_code_after_changes_the_rules(comments, timeout, on_failure, code):
    head = b"".join(b"# " + comment.replace(b"\n", b"") + b"\n" for comment in comments)
    head += f"#CHOOK --timeout {timeout} --on-failure {on_failure}\ntrue\n#CHOOK --timeout 7\n".encode()
    assert parse_header(head + code) == Header(timeout, on_failure)


words = [
    "\n#CHOOK",
    "--timeout",
    "--on-failure",
    "warn",
    "=",
    "#",
    "-0",
    "1.5",
    "nan",
    "1e9",
    "９",
    "9" * 5000,
]


@seeded
@given(st.lists(st.sampled_from(words) | st.text(max_size=4), min_size=2))
def test_any_header_gives_a_usable_timeout_and_faults_on_real_lines(parts):
    head = " ".join(["#CHOOK", *parts]).encode()
    header = parse_header(head)
    assert 0 <= (header.timeout or 0) <= MAX_TIMEOUT
    assert all(b"#CHOOK" in head.split(b"\n")[line - 1] for line, _ in header.faults)
