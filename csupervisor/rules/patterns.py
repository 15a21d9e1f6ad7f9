"""File name patterns such as `out-%j-%3t.txt`, and where crun's stream options lead."""

import os
import re
from enum import Enum

from .errors import Problem
from .spec import StepSpec

MAX_WIDTH = 255  # no file name is longer
NO_ARRAY_INDEX = 4294967294
_TOKEN = re.compile(r"%([0-9]*)([jsJuxAaNnt%])")


class Route(Enum):
    FORWARD = "all"
    NULL = "none"


def check_widths(pattern: str) -> None:
    if "%" not in pattern or "\\" in pattern:
        return
    for width, token in _TOKEN.findall(pattern):
        digits = width.lstrip("0")
        if token not in "Nux%" and (len(digits) > 3 or int(digits or 0) > MAX_WIDTH):
            raise Problem(f"the file pattern '{pattern[:200]}' has a width above {MAX_WIDTH}")


def expand(pattern: str, step: StepSpec, task_id: int) -> str:
    """Returns the path that a pattern names for one task. A backslash turns expansion off."""
    literal = "\\" in pattern or "%" not in pattern
    path = pattern.replace("\\", "") if literal else _substitute(pattern, step, task_id)
    if "\0" in path:
        raise Problem(f"the file pattern '{pattern[:200]}' gives a name that holds a NUL")
    return os.path.join(step.cwd, path)


def _substitute(pattern: str, step: StepSpec, task_id: int) -> str:
    check_widths(pattern)
    job = step.job
    array_job, array_index = job.array or (job.id, NO_ARRAY_INDEX)
    words = {"N": step.host.partition(".")[0], "u": job.user.name, "x": step.name, "%": "%"}
    numbers = {"j": job.id, "s": step.id, "J": f"{job.id}.{step.id}", "n": step.node_index, "t": task_id}
    numbers |= {"A": array_job, "a": array_index}

    def value(match: re.Match[str]) -> str:
        width, token = match.groups()
        if token in words:
            return words[token]
        return str(numbers[token]).rjust(int(width.lstrip("0") or 0), "0")

    return _TOKEN.sub(value, pattern)


def route(option: str, task_id: int, total_tasks: int) -> Route | None:
    """Returns where `all`, `none` or a task id sends one task's stream, or None for a file pattern."""
    if option.lower() in ("", "all"):
        return Route.FORWARD
    if option.lower() == "none":
        return Route.NULL
    if option.isascii() and option.isdigit() and len(option) < 20 and int(option) < total_tasks:
        return Route.FORWARD if int(option) == task_id else Route.NULL
    return None


def is_node_local(pattern: str) -> bool:
    """Returns whether the node opens this file for a crun step. crun opens the others itself."""
    return "\\" not in pattern and any(token in "AaNnt" for _, token in _TOKEN.findall(pattern))
