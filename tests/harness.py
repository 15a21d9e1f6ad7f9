"""A throw-away site (config, state directory and scripts), and the real `csupervisor` run against it.

Every script that a site writes is bash, and has these functions:

    note WORD...   adds a line to `site.notes`
    await NAME     waits until the test calls `site.open_gate(NAME)`
    keep NAME      saves the environment for `site.environment(NAME)`
    mark NAME      makes the calling process known as `site.process(NAME)`
    linger NAME    the same, and then sleeps until it is killed
    seen NAME      waits until that process has marked itself
"""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path
from typing import NamedTuple

CSUPERVISOR = os.environ.get("CSUPERVISOR_TEST_PROGRAM") or str(Path(sys.executable).with_name("csupervisor"))
EMULATED = os.environ.get("CSUPERVISOR_TEST_EMULATED") == "1"
PATIENCE = 120 if EMULATED else 45
POLL_SECONDS = 0.25 if EMULATED else 0.02  # an emulated `sleep` takes longer than that to start
NO_CGROUPS = "tracking the process tree"
HIDE_CGROUPS = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /sys/fs/cgroup && exec "$@"', "sh"]

FUNCTIONS = """
note() { echo "$*" >>"$site/notes"; }
await() { while [ ! -e "$site/$1" ] && [ -d "$site" ] && ((SECONDS < 200)); do sleep POLL; done; }
keep() { cat /proc/$$/environ >"$site/$1.env"; }
mark() { local stat; read -r stat </proc/self/stat; echo "$stat" >"$site/$1.stat"; }
linger() { mark "$1"; exec sleep 200; }
seen() { while [ ! -s "$site/$1.stat" ] && ((SECONDS < 200)); do sleep POLL; done; }
""".replace("POLL", str(POLL_SECONDS))


def until(condition, what="a condition"):
    """Polls `condition` and returns its first true value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {PATIENCE} s for {what}")
        time.sleep(POLL_SECONDS)
    return value


class Process:
    """A process that a script marked. Its start time tells it from a later one with the same pid."""

    def __init__(self, stat):
        self.pid = int(stat.split()[0])
        self._started = stat.rpartition(")")[2].split()[19]

    @property
    def alive(self):
        try:
            fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        except OSError:
            return False
        return fields[19] == self._started and fields[0] not in "ZX"

    def kill(self, number=signal.SIGKILL):
        if self.alive:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


class Done(NamedTuple):
    status: int
    stdout: str
    stderr: str

    @property
    def messages(self):
        """The lines of stderr, less those which only say how this machine and config differ from a cluster's."""
        lines = self.stderr.splitlines()
        return [line for line in lines if NO_CGROUPS not in line and "csupervisor: rehearsal: " not in line]

    def said(self, *words):
        """Whether one line of stderr has all of these words."""
        return any(all(str(word) in line for word in words) for line in self.stderr.splitlines())

    def json(self):
        return json.loads(self.stdout)


class Running:
    """A command in its own session. Its output goes to files, which a daemon cannot hold open against us."""

    def __init__(self, argv, input=None, **options):
        self._files = [tempfile.TemporaryFile("a+b") for _ in range(3)]  # noqa: SIM115
        self._files[0].write(input.encode() if input else b"")
        self._files[0].seek(0)
        streams = dict(zip(("stdin", "stdout", "stderr"), self._files, strict=True))
        self.popen = subprocess.Popen(argv, **{**streams, "start_new_session": True, **options})
        self.pid = self.popen.pid

    def _text(self, number):
        fd = self._files[number].fileno()
        return os.pread(fd, os.fstat(fd).st_size, 0).decode(errors="surrogateescape")

    @property
    def stderr(self):
        return self._text(2)

    @property
    def running(self):
        return self.popen.poll() is None

    def signal(self, number):
        self.popen.send_signal(number)

    def kill(self):
        self.popen.kill()
        self.popen.wait(PATIENCE)

    def wait(self):
        until(lambda: not self.running, f"{self.popen.args} to end")
        done = Done(self.popen.returncode, self._text(1), self._text(2))
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def close(self):
        if self.running:
            self.kill()
        print(f"$ {shlex.join(self.popen.args)[:500]}: {self.popen.returncode}\n{self.stderr[-2000:]}")
        for file in self._files:
            file.close()


class Site:
    def __init__(self, directory, wrapper=()):
        """`wrapper` goes in front of every `csupervisor` command."""
        self.directory, self.wrapper = Path(directory), list(wrapper)
        self.directory.mkdir(exist_ok=True)
        self.directory.chmod(0o755)
        self.config, self.state = self.directory / "config.yaml", self.directory / "state"
        self.env = {
            "PATH": f"{os.path.dirname(CSUPERVISOR)}:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin",
            "HOME": str(self.directory),
            "CSUPERVISOR_CONFIG": str(self.config),
            "CSUPERVISOR_STATE_DIR": str(self.state),
            "CSUPERVISOR_SYSLOG": "",
        }
        self._settings, self._started, self._numbers = {}, [], count(1)
        self.configure()

    def write(self, name, content, mode=0o644):
        """A file with exactly this content, text or bytes."""
        path = self.directory / name
        for parent in reversed(path.relative_to(self.directory).parents):
            (self.directory / parent).mkdir(0o755, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        path.chmod(mode)
        return path

    def script(self, body, name=None):
        """An executable bash script. Comments at the start of `body` stay in its header."""
        lines = body.strip().splitlines()
        header = list(takewhile(lambda line: line.startswith("#"), lines))
        prelude = [f"site={shlex.quote(str(self.directory))}", FUNCTIONS]
        text = "\n".join(["#!/bin/bash", *header, *prelude, *lines[len(header) :], ""])
        return self.write(name or f"script-{next(self._numbers)}.sh", text, 0o755)

    def configure(self, top="", **settings):
        """Adds keys under JobLifecycleHook. `top` is YAML for the top level of the file."""
        self._settings |= settings
        lines = "".join(f"  {key}: {json.dumps(str(value))}\n" for key, value in self._settings.items())
        self.write(self.config.name, f"{top}\nJobLifecycleHook:\n{lines}")

    def hooks(self, **bodies):
        """Configures each hook to run a script, `KEY.sh`, with that body."""
        self.configure(**{key: self.script(body, f"{key}.sh") for key, body in bodies.items()})

    def start(self, *words, env=None, cwd=None, **options):
        """Starts `csupervisor WORD...`. `env` adds variables, and removes those that are None."""
        variables = {name: str(v) for name, v in {**self.env, **(env or {})}.items() if v is not None}
        argv = [*self.wrapper, CSUPERVISOR, *map(str, words)]
        self._started.append(Running(argv, env=variables, cwd=cwd or self.directory, **options))
        return self._started[-1]

    def call(self, *words, **options):
        """Runs `csupervisor WORD...` to its end."""
        return self.start(*words, **options).wait()

    def start_job(self, body="true", *flags, command="run", **options):
        return self.start(command, *flags, "--", self.script(body), **options)

    def run(self, body="true", *flags, **options):
        """Runs a job whose task is a script with that body."""
        return self.start_job(body, *flags, **options).wait()

    def alloc(self, body="true", *flags, **options):
        return self.run(body, *flags, command="alloc", **options)

    def node(self):
        return self.call("node", "--json").json()

    def show(self, *job):
        return self.call("show", "--json", *job).json()

    @property
    def notes(self):
        path = self.directory / "notes"
        return path.read_text().splitlines() if path.exists() else []

    def wait_for_note(self, note, times=1):
        until(lambda: self.notes.count(note) >= times, f"the note '{note}'")

    def open_gate(self, name):
        (self.directory / name).touch()

    def environment(self, name):
        entries = os.fsdecode((self.directory / f"{name}.env").read_bytes()).split("\0")
        return dict(entry.split("=", 1) for entry in entries if entry)

    def process(self, name):
        """Waits for a script to mark it."""
        path = self.directory / f"{name}.stat"
        return Process(until(lambda: path.exists() and path.read_text(), f"the process '{name}'"))

    def _marked(self):
        stats = {path.stem: path.read_text() for path in self.directory.glob("*.stat")}
        return {name: Process(stat) for name, stat in stats.items() if stat}

    def survivors(self):
        """The names of marked processes that are alive."""
        return sorted(name for name, process in self._marked().items() if process.alive)

    def close(self):
        unfinished = [started for started in self._started if started.running]
        for started in self._started:
            started.close()
        for process in self._marked().values():
            process.kill()
        if unfinished:  # or their cgroups would stay
            self._started = []
            self.call("recover")
            self._started.pop().close()
