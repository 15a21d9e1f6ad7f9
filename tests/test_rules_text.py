"""Names and output made safe for logs and terminals."""

from hypothesis import given, settings
from hypothesis import strategies as st

from csupervisor.rules.text import message, printable, size


def test_control_characters_become_escapes_and_other_scripts_stay():
    assert printable("作业\t\x1b[2J\r\n\x9b\u202e") == r"作业 \x1b[2J\r\n\x9b\u202e"
    assert printable(b"\xd6\xd0") == r"\xd6\xd0"


def test_long_text_is_cut_visibly():
    assert printable("abcdef", 3) == "abc..."


def test_a_message_is_one_line():
    assert message("a\nb") == b"csupervisor: a\\nb\n"


def test_sizes_are_in_binary_units():
    assert [size(n) for n in (0, 1024, 1536 << 10, 3 << 30)] == ["0 B", "1 KiB", "1.5 MiB", "3 GiB"]


@settings(derandomize=True, database=None, deadline=None)
@given(st.binary() | st.text(st.characters()))
def test_anything_becomes_printable_utf8_that_a_second_pass_leaves_alone(value):
    text = printable(value)
    assert text.encode().decode().isprintable()
    assert printable(text) == text
