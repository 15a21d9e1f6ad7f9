"""The hooks that every subject runs. Each counts its runs, so that nothing wins by skipping one."""

from contextlib import contextmanager
from pathlib import Path


class Failure(Exception):
    """A subject did not do what a sample asked of it."""


class Hook:
    def __init__(self, path: Path, body: str = "") -> None:
        self.path, self._tally = str(path), path.with_suffix(".tally")
        self._tally.touch()
        self._tally.chmod(0o666)
        path.write_text(f"#!/bin/sh\necho >>{self._tally}\n{body}\n")
        path.chmod(0o755)

    @contextmanager
    def expected(self, times: int = 1):
        before = self._tally.stat().st_size
        yield
        if (runs := self._tally.stat().st_size - before) != times:
            raise Failure(f"{Path(self.path).name} ran {runs} times, not {times}")


class Hooks:
    def __init__(self, directory: Path) -> None:
        self.task_prolog = Hook(directory / "task-prolog")
        self.task_epilog = Hook(directory / "task-epilog")
        self.slow_task_epilog = Hook(directory / "slow-task-epilog", "exec /bin/sleep 0.1")
        self.epilog = Hook(directory / "epilog")
