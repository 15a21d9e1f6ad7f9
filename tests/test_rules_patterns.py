"""File patterns, and where crun's stream options lead."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from csupervisor.rules.errors import Problem
from csupervisor.rules.patterns import MAX_WIDTH, Route, check_widths, expand, is_node_local, route
from csupervisor.rules.spec import JobSpec, StepSpec, User

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

JOB = JobSpec(42, "job", User("mei", 1000, 1000, ()), "/w", {})
STEP = StepSpec(JOB, 3, "relax", ("true",), "/w", {}, {}, host="cn01.lab.example", node_index=2)
NAMES = {
    "%j": "42",
    "%s": "3",
    "%J": "42.3",
    "%u": "mei",
    "%x": "relax",
    "%A": "42",
    "%a": "4294967294",
    "%N": "cn01",
    "%n": "2",
    "%t": "7",
    "%%": "%",
    "%U": "%U",
    "%5j": "00042",
    "%1j": "42",
    "%6J": "0042.3",
    "%003t": "007",
    "%999u": "mei",
    "作业-1.out": "作业-1.out",
}
anything = st.lists(st.sampled_from([*"%%%0259jJtxN\\/\0"]) | st.text(max_size=2), min_size=3).map("".join)


@pytest.mark.parametrize(("pattern", "name"), NAMES.items())
def test_each_token_has_its_value(pattern, name):
    assert expand(pattern, STEP, 7) == f"/w/{name}"


def test_an_array_task_has_its_arrays_id_and_index():
    assert expand("/out/%A_%a", STEP._replace(job=JOB._replace(array=(40, 0))), 0) == "/out/40_0"


def test_a_value_is_not_expanded_again():
    assert expand("%x", STEP._replace(name=r"%j\1"), 0) == r"/w/%j\1"


def test_a_nul_is_refused_wherever_it_comes_from():
    with pytest.raises(Problem, match="NUL"):
        expand("%x", STEP._replace(name="a\0b"), 0)


def test_the_widest_width_is_accepted():
    assert expand(f"%{MAX_WIDTH}j", STEP, 0) == "/w/" + "42".zfill(MAX_WIDTH)


@pytest.mark.parametrize("width", [MAX_WIDTH + 1, 10**12, "9" * 10000], ids=["next", "huge", "endless"])
def test_a_wider_one_is_refused_with_the_limit(width):
    for refuse in (check_widths, lambda pattern: expand(pattern, STEP, 0)):
        with pytest.raises(Problem, match=f"width above {MAX_WIDTH}"):
            refuse(f"%{width}j")


@pytest.mark.parametrize(
    ("option", "task", "expected"),
    [
        ("", 1, Route.FORWARD),
        ("all", 1, Route.FORWARD),
        ("none", 1, Route.NULL),
        ("0", 0, Route.FORWARD),
        ("0", 10, Route.NULL),
        ("010", 10, Route.FORWARD),
        ("ALL", 1, Route.FORWARD),
        ("NONE", 1, Route.NULL),
        ("15", 15, Route.FORWARD),
        ("16", 1, None),
        ("1.out", 1, None),
        ("１", 1, None),
    ],
)
def test_a_stream_option_is_a_word_a_task_or_a_file(option, task, expected):
    assert route(option, task, 16) is expected


def test_the_node_opens_only_files_that_differ_by_node_task_or_array_index():
    local = ["%A", "%a", "%N", "%n", "o-%3t"]
    assert list(filter(is_node_local, [*local, "%j", "%J", "%x", "%%t", "\\%t", "t"])) == local


@seeded
@given(st.lists(st.sampled_from(list(NAMES))))
def test_a_pattern_expands_piece_by_piece(pieces):
    assert expand("".join(pieces), STEP, 7) == "/w/" + "".join(NAMES[piece] for piece in pieces)


@seeded
@given(anything.map(lambda text: "o" + text.replace("\0", "").replace("\\", "")))
def test_doubled_percent_signs_or_one_backslash_keep_any_name_as_written(name):
    assert expand(name.replace("%", "%%"), STEP, 0) == expand(name + "\\", STEP, 0) == f"/w/{name}"


@seeded
@given(anything)
def test_any_pattern_gives_a_bounded_absolute_path_or_a_refusal(pattern):
    try:
        path = expand(pattern, STEP, 7)
    except Problem as problem:
        assert "NUL" in str(problem) or "width" in str(problem)
    else:
        assert path.startswith("/") and "\0" not in path and len(path) <= MAX_WIDTH * len(pattern) + 3
