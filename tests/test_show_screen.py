"""What `check`, `show` and `run` put on a terminal."""

import os
import pty
import re
from contextlib import suppress

import pytest

from .harness import until


class Screen:
    def __init__(self):
        self._master, self.fd = pty.openpty()
        os.set_blocking(self._master, False)
        self._seen = b""

    def text(self):
        with suppress(BlockingIOError):
            while True:
                self._seen += os.read(self._master, 65536)
        return self._seen.decode(errors="replace").replace("\r\n", "\n")

    def take(self):
        """All that was written since the last call."""
        os.write(self.fd, b"<end>")
        until(lambda: self.text().endswith("<end>"), "the terminal's output")
        text, self._seen = self.text().removesuffix("<end>"), b""
        return text

    def close(self):
        os.close(self._master)
        os.close(self.fd)


@pytest.fixture
def screen():
    yield (screen := Screen())
    screen.close()


@pytest.mark.parametrize("command", ["check", "show", "show --list", "node"])
def test_colour_is_only_for_a_terminal_that_wants_it_and_moves_nothing(site, screen, command):
    site.configure(Epilog="missing.sh")
    site.run("exit 1")

    def shown(*flags, **env):
        site.call(*command.split(), *flags, stdout=screen.fd, env=env)
        return screen.take()

    plain, coloured = site.call(*command.split()).stdout, shown(TERM="xterm", NO_COLOR="")
    assert "\x1b[31m" in coloured and "\x1b" not in plain
    assert re.sub(r"\x1b\[\d+m", "", coloured) == shown(NO_COLOR="1") == shown(TERM="dumb") == plain
    assert "\x1b" not in shown("--json")


def test_a_slow_hook_is_named_once_while_a_terminal_waits_for_it_and_never_in_a_log(site, screen):
    site.hooks(Prolog="true", TaskProlog="note waiting; await go")
    logged = site.start_job()
    site.wait_for_note("waiting")  # so that its hook is the older
    watched = site.start_job("true", "-n3", stderr=screen.fd)
    until(lambda: "waiting for" in screen.text(), "the notice")
    site.open_gate("go")
    assert (watched.wait().status, logged.wait().messages) == (0, [])
    notice = f"csupervisor: waiting for TaskProlog {site.directory}/TaskProlog.sh"
    assert [line for line in screen.take().splitlines() if "waiting for TaskProlog" in line] == [notice]


def test_verbose_prints_each_event_as_it_happens_and_only_on_stderr(site):
    site.hooks(Prolog="echo warming up; await go", TaskEpilog="echo oops >&2; exit 3")
    job = site.start_job("echo result", "-v")
    until(lambda: "Prolog.sh: started" in job.stderr, "the first event")
    assert "task 0" not in job.stderr
    site.open_gate("go")
    done = job.wait()
    events = [re.sub(r" as \S+$| \([0-9.]+ s\)$|\S+/(?=\w+\.sh)", "", line) for line in done.messages]
    assert done.stdout == "result\n"
    assert [event.removeprefix("csupervisor: ") for event in events] == [
        "Prolog Prolog.sh: started",
        "Prolog Prolog.sh: ok",
        "    warming up",
        "task 0: started",
        "task 0: ok",
        "TaskEpilog TaskEpilog.sh (task 0): started",
        "TaskEpilog TaskEpilog.sh (task 0): exited 3; only logged",
        "    oops",
    ]
