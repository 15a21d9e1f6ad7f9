"""A failed hook's message reaches the drain's reason and the user, and the secrets in its output do not."""

from pathlib import Path

import pytest

from .doors import JOB

SECRET = "hunter2"
URLS = {
    "a password": f"https://deploy:{SECRET}@licences.example/check",
    "a query": f"https://licences.example/check?user=a&token={SECRET}",
}


def places_with_the_secret(door, ended):
    """Of all that an administrator or a user can read once the job is over."""
    texts = {"reasons": str(door.drains), "the job's output": ended.stdout + ended.stderr}
    texts["show"] = door.site.call("show", JOB, "--state-dir", door.state).stdout
    for path in [*door.state.rglob("*"), *Path("/var/crane").rglob("*.log")]:
        if path.is_file():
            texts[str(path)] = path.read_text(errors="replace")
    return [place for place, text in texts.items() if SECRET in text]


@pytest.mark.parametrize(("url", "stream"), [("a password", 2), ("a query", 1)])
def test_a_url_in_a_prologs_message_loses_its_secret(door, url, stream):
    door.hooks(Prolog=f"echo 'cannot fetch {URLS[url]} today' >&{stream}; exit 1")
    ended = door.play()
    (reason,) = door.drains
    assert places_with_the_secret(door, ended) == []
    for text in (reason, ended.stderr):
        assert "cannot fetch https://" in text and "licences.example/check" in text and "today" in text


@pytest.mark.parametrize("length", [1_000, 100_000])
def test_a_long_export_at_the_end_of_a_failed_prologs_output_is_not_its_message(door, length):
    token = door.site.write("token", SECRET * (length // len(SECRET)))
    door.hooks(Prolog=f'#CHOOK --directives\necho no licence; echo "export TOKEN=$(<{token})"; exit 1')
    ended = door.play()
    (reason,) = door.drains
    assert places_with_the_secret(door, ended) == []
    assert reason.endswith("exited 1: no licence")


@pytest.mark.parametrize("hook", ["Prolog", "TaskProlog"])
def test_an_export_reaches_the_task_and_no_record(door, hook):
    rules = "#CHOOK --directives" * (hook == "Prolog")
    door.hooks(**{hook: f"{rules}\necho export TOKEN={SECRET}"})
    ended = door.play("note $TOKEN")
    assert (ended.status, door.notes, places_with_the_secret(door, ended)) == ("Completed", [SECRET], [])


@pytest.mark.parametrize(
    "lines",
    [["+5V rail isn't stable", "replace PSU 2"], ["replace PSU 2", "+5V rail isn't stable"]],
    ids=["before the last", "last"],
)
def test_a_message_that_begins_with_a_plus_is_no_trace_and_hides_nothing(door, lines):
    door.hooks(Prolog="".join(f'echo "{line}" >&2\n' for line in lines) + "exit 1")
    door.play()
    (reason,) = door.drains
    assert reason.endswith(f"exited 1: {lines[-1]}")
