"""A `run` or `alloc` command line, with what it needs of its caller."""

from collections.abc import Mapping
from typing import NamedTuple

from ..rules.spec import Inherited

ALLOCATION_VARIABLE = "CSUPERVISOR_ALLOCATION"
MAX_CPUS = 65536
MAX_GPUS = 1024
MAX_MEMORY = 1 << 62
MAX_SECONDS = 315576000000


class Request(NamedTuple):
    """Paths are absolute. None or empty was not asked for."""

    argv: tuple[str, ...]
    env: Mapping[str, str]
    cwd: str
    inherited: Inherited
    chdir: str
    ntasks: int | None
    cpus_per_task: float | None
    mem: int | None
    time: int | None
    job_name: str
    output: str
    err: str
    prolog: str
    epilog: str
    task_prolog: str
    task_epilog: str
    mpi: str
    verbose: bool
    gres: str
    # These belong to the job; a step can only repeat them.
    config: str
    account: str
    partition: str
    user: str
    job_id: int | None
    state_dir: str
    cgroup_root: str
    array: int | None = None
    qos: str = ""
    comment: str = ""
    trial: bool | None = None


JOB_OPTIONS = Request._fields[Request._fields.index("config") :]
# A step has these from its allocation, unless it gives its own.
STEP_OPTIONS = ["ntasks", "cpus_per_task", "job_name", "chdir", "output", "err", "mpi"]
STEP_OPTIONS += ["prolog", "epilog", "task_prolog", "task_epilog"]
