"""The ten hooks: what each is called, how long it may run and what its failure does."""

import math
from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

DEFAULT_TIMEOUT = 60
DEFAULT_MAX_OUTPUT = 1 << 20
MAX_TIMEOUT = 2**32 - 1
GRACE_SECONDS = 5
MAX_RETRIES = 100
FIRST_RETRY_PAUSE, LONGEST_RETRY_PAUSE = 0.5, 8.0  # seconds; each pause is twice the last
DRAINED, RUNS_AGAIN = "node drained", "it runs again"  # effects of a failure


class Hook(StrEnum):
    """The hooks, in running order."""

    CRUN_PROLOG = "CrunProlog"
    CTLD_PROLOG = "CranectldProlog"
    PROLOG = "Prolog"
    TASK_PROLOG = "TaskProlog"
    USER_TASK_PROLOG = "--task-prolog"
    USER_TASK_EPILOG = "--task-epilog"
    TASK_EPILOG = "TaskEpilog"
    CRUN_EPILOG = "CrunEpilog"
    EPILOG = "Epilog"
    CTLD_EPILOG = "CranectldEpilog"


NODE_HOOKS = (Hook.PROLOG, Hook.EPILOG)
TASK_PROLOGS = (Hook.TASK_PROLOG, Hook.USER_TASK_PROLOG)
ROOT_PROLOGS = (Hook.CTLD_PROLOG, Hook.PROLOG)
ROOT_HOOKS = (*NODE_HOOKS, Hook.CTLD_PROLOG, Hook.CTLD_EPILOG)


class OnFailure(StrEnum):
    WARN = "warn"
    FAIL = "fail"
    DRAIN = "drain"
    REQUEUE = "requeue"
    DRAIN_AND_REQUEUE = "drain,requeue"

    @property
    def drains(self) -> bool:
        return self in (OnFailure.DRAIN, OnFailure.DRAIN_AND_REQUEUE)

    @property
    def requeues(self) -> bool:
        return self in (OnFailure.REQUEUE, OnFailure.DRAIN_AND_REQUEUE)


class Traits(NamedTuple):
    is_prolog: bool
    on_failure: OnFailure
    fails: str  # what `fail` fails
    key: str  # in the config, and in CRANE_SCRIPT_CONTEXT
    slurm_context: str


TRAITS = {
    Hook.CRUN_PROLOG: Traits(True, OnFailure.FAIL, "step", "CrunProlog", "prolog_srun"),
    Hook.CTLD_PROLOG: Traits(True, OnFailure.FAIL, "job", "CranectldProlog", "prolog_slurmctld"),
    Hook.PROLOG: Traits(True, OnFailure.DRAIN, "job", "Prolog", "prolog_slurmd"),
    Hook.TASK_PROLOG: Traits(True, OnFailure.FAIL, "task", "TaskProlog", "prolog_task"),
    Hook.USER_TASK_PROLOG: Traits(True, OnFailure.FAIL, "task", "TaskProlog", "prolog_task"),
    Hook.USER_TASK_EPILOG: Traits(False, OnFailure.WARN, "task", "TaskEpilog", "epilog_task"),
    Hook.TASK_EPILOG: Traits(False, OnFailure.WARN, "task", "TaskEpilog", "epilog_task"),
    Hook.CRUN_EPILOG: Traits(False, OnFailure.WARN, "step", "CrunEpilog", "epilog_srun"),
    Hook.EPILOG: Traits(False, OnFailure.DRAIN, "job", "Epilog", "epilog_slurmd"),
    Hook.CTLD_EPILOG: Traits(False, OnFailure.WARN, "job", "CranectldEpilog", "epilog_slurmctld"),
}


class Script(NamedTuple):
    hook: Hook
    path: str
    timeout: float = DEFAULT_TIMEOUT  # 0 is none
    from_user: bool = False  # named on a command line, not by the site
    may_go: bool = False  # a glob or a directory listed it, so it may be removed or switched off

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def is_prolog(self) -> bool:
        return TRAITS[self.hook].is_prolog


class Header(NamedTuple):
    """A script's `#CHOOK` rules, and the line number and text of each fault in them."""

    timeout: float | None = None
    on_failure: OnFailure | None = None
    faults: tuple[tuple[int, str], ...] = ()
    outside_job: bool = False
    directives: bool = False
    retries: int = 0
    undoes: tuple[str, ...] = ()  # file names of Prolog scripts
    version: tuple[int, int] | None = None  # of the file that it was read from; see `Launch`


class Policy(NamedTuple):
    timeout: float
    fails: bool
    drains: bool
    outside_job: bool = False
    directives: bool = False  # its stdout is read for them
    requeues: bool = False
    retries: int = 0
    undoes: tuple[str, ...] = ()

    @property
    def on_failure(self) -> OnFailure:
        if self.requeues:
            return OnFailure.DRAIN_AND_REQUEUE if self.drains else OnFailure.REQUEUE
        return OnFailure.DRAIN if self.drains else OnFailure.FAIL if self.fails else OnFailure.WARN

    @property
    def longest_seconds(self) -> float:
        """How long all its runs can take, with the pauses between them."""
        return (self.timeout or math.inf) * (self.retries + 1) + sum(map(retry_pause, range(self.retries)))

    def effect(self, hook: Hook) -> str:
        effects = {f"{TRAITS[hook].fails} failed": self.fails, "to be requeued": self.requeues}
        effects[DRAINED] = self.drains
        return ", ".join(effect for effect, applies in effects.items() if applies) or "only logged"


def retry_pause(earlier_retries: int) -> float:
    return min(FIRST_RETRY_PAUSE * 2.0**earlier_retries, LONGEST_RETRY_PAUSE)


def policy(script: Script, header: Header) -> Policy:
    """Returns the guide's rules for a script, as its header changes them. A user's can only ask for less."""
    traits = TRAITS[script.hook]
    timeout, on_failure = header.timeout, header.on_failure or traits.on_failure
    if script.from_user:
        if timeout is not None and script.timeout and not 0 < timeout < script.timeout:
            timeout = None
        if on_failure.drains:
            on_failure = traits.on_failure
    return Policy(
        timeout=script.timeout if timeout is None else timeout,
        fails=traits.is_prolog if on_failure.drains else on_failure is not OnFailure.WARN,
        drains=on_failure.drains,
        outside_job=header.outside_job and script.hook in ROOT_HOOKS,
        directives=header.directives if script.hook is Hook.PROLOG else script.hook in TASK_PROLOGS,
        requeues=on_failure.requeues and script.hook in ROOT_PROLOGS,
        retries=0 if script.from_user else header.retries,
        undoes=header.undoes if script.hook is Hook.EPILOG else (),
    )


def misplaced(script: Script, header: Header) -> dict[str, str]:
    """Returns, by its option, a fault for each rule of the header that has no effect in this hook."""
    rules, requeue = policy(script, header), bool(header.on_failure and header.on_failure.requeues)
    cases = {
        "--outside-job": (header.outside_job and not rules.outside_job, "is for root's hooks only"),
        "--directives": (header.directives and not rules.directives, "works only in a Prolog"),
        "--on-failure": (requeue and not rules.requeues, "can requeue only in a Prolog"),
        "--retries": (header.retries and not rules.retries, "is for the site's scripts only"),
        "--undoes": (header.undoes and not rules.undoes, "works only in an Epilog"),
    }
    return {option: f"{option} {fault}" for option, (is_idle, fault) in cases.items() if is_idle}


class HookConfig(NamedTuple):
    """A site's hooks, with each list in running order."""

    paths: Mapping[Hook, tuple[str, ...]] = {}
    prolog_timeout: float = DEFAULT_TIMEOUT
    epilog_timeout: float = DEFAULT_TIMEOUT
    both_timeout: float = 0
    max_output: int = DEFAULT_MAX_OUTPUT
    matched: frozenset[str] = frozenset()  # the paths that only a glob gave
    serial: bool = False  # only for the companions

    def timeout(self, hook: Hook) -> float:
        return self.both_timeout or (self.prolog_timeout if TRAITS[hook].is_prolog else self.epilog_timeout)

    def scripts(self, hook: Hook) -> tuple[Script, ...]:
        paths, timeout = self.paths.get(hook, ()), self.timeout(hook)
        return tuple(Script(hook, path, timeout, may_go=path in self.matched) for path in paths)

    def user_script(self, hook: Hook, path: str) -> tuple[Script, ...]:
        return (Script(hook, path, self.timeout(hook), from_user=True),) if path else ()

    def task_prologs(self, user_path: str) -> tuple[Script, ...]:
        return self.scripts(Hook.TASK_PROLOG) + self.user_script(Hook.USER_TASK_PROLOG, user_path)

    def task_epilogs(self, user_path: str) -> tuple[Script, ...]:
        return self.user_script(Hook.USER_TASK_EPILOG, user_path) + self.scripts(Hook.TASK_EPILOG)


def parse_seconds(text: str) -> float:
    """Read a timeout as people write it. ValueError says what is wrong with it."""
    digits = text[text.startswith(("+", "-")) :].replace(".", "", 1)
    if not (digits.isascii() and digits.isdigit()):
        raise ValueError("is not a number of seconds")
    seconds = float(text)
    if seconds < 0:
        raise ValueError("is negative; 0 means no limit")
    if seconds > MAX_TIMEOUT:
        raise ValueError(f"is more than {MAX_TIMEOUT} seconds")
    return seconds
