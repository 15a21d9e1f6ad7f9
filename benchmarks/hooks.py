"""The hooks that every subject runs. Each counts its runs, so that nothing wins by skipping one."""

import os
import shutil
from contextlib import ExitStack, contextmanager
from pathlib import Path


class Failure(Exception):
    """A subject did not do what a sample asked of it."""


class Hook:
    def __init__(self, path: Path, body: str = "") -> None:
        self.path, self._tally = str(path), path.with_suffix(".tally")
        self._tally.write_bytes(b"")
        self._tally.chmod(0o666)
        path.write_text(f"#!/bin/sh\necho >>{self._tally}\n{body}\n")
        path.chmod(0o755)

    @property
    def runs(self) -> int:
        return self._tally.stat().st_size

    @contextmanager
    def expected(self, times: int = 1):
        before = self.runs
        yield
        if (runs := self.runs - before) != times:
            raise Failure(f"{Path(self.path).name} ran {runs} times, not {times}")


@contextmanager
def each_runs(*hooks: Hook, times: int = 1):
    with ExitStack() as stack:
        for hook in hooks:
            stack.enter_context(hook.expected(times))
        yield


class Hooks:
    def __init__(self, directory: Path) -> None:
        self.task_prolog = Hook(directory / "task-prolog")
        self.task_epilog = Hook(directory / "task-epilog")
        self.slow_task_epilog = Hook(directory / "slow-task-epilog", "exec /bin/sleep 0.1")
        self.prolog = Hook(directory / "prolog")
        self.epilog = Hook(directory / "epilog")
        self.of_a_job = (self.prolog, self.task_prolog, self.task_epilog, self.epilog)

    def node_keys(self, program: str) -> dict[str, str]:
        """Returns JobLifecycleHook for those four. It names the program's companions, if it has any."""
        keys = {"TaskProlog": self.task_prolog.path, "TaskEpilog": self.task_epilog.path}
        for name, hook in (("Prolog", self.prolog), ("Epilog", self.epilog)):
            companion = f"{program}-{name.lower()}"
            keys[name] = companion if os.path.exists(companion) else hook.path
        return keys

    def install(self) -> None:
        """Put the Prolog and the Epilog where the companions find them."""
        for name, hook in (("prolog.d", self.prolog), ("epilog.d", self.epilog)):
            os.makedirs(f"/etc/crane/{name}", exist_ok=True)
            shutil.copy(hook.path, f"/etc/crane/{name}")
