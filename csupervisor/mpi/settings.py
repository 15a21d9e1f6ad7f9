"""What a step's options and variables ask of us, and the variables that we set for the libraries."""

import os
import re
from collections.abc import Mapping

from ..rules.outcome import Code, Refusal, failure
from ..rules.spec import StepSpec
from ..rules.text import printable
from .layout import Layout

PMIX = "pmix"
TYPE_VARIABLE, TIMEOUT_VARIABLE = "CRANE_MPI_TYPE", "CRANE_PMIX_TIMEOUT"
LIBRARY_VARIABLE = "CRANE_PMIX_LIBRARY"
JOIN_SECONDS, MAX_JOIN_SECONDS = 60, 3600


def is_asked_for(option: str, env: Mapping[str, str]) -> bool:
    """`option` is the value of `--mpi`."""
    return bool(option) or env.get(TYPE_VARIABLE, "") not in ("", "none")


def _refuse(name: str, value: str, wanted: str) -> Refusal:
    return Refusal(failure(Code.MPI, f"{name}: '{printable(value, 40)}' is not {wanted}"))


def check(option: str, env: Mapping[str, str]) -> None:
    if option and option != PMIX:
        raise _refuse("--mpi", option, PMIX)
    if not option and env[TYPE_VARIABLE] != PMIX:
        raise _refuse(TYPE_VARIABLE, env[TYPE_VARIABLE], f"{PMIX} or none")


def join_seconds(env: Mapping[str, str]) -> int:
    text = env.get(TIMEOUT_VARIABLE) or str(JOIN_SECONDS)
    if not (re.fullmatch("[0-9]{1,9}", text) and 1 <= int(text) <= MAX_JOIN_SECONDS):
        raise _refuse(TIMEOUT_VARIABLE, text, f"a number of seconds from 1 to {MAX_JOIN_SECONDS}")
    return int(text)


def for_libpmix(spec: StepSpec) -> dict[str, str]:
    """Returns the user's settings for it, which must match the ranks'; and our own search path, not the user's."""
    env = {name: value for name, value in spec.env.items() if name.startswith("PMIX_MCA_")}
    env["LIBRARY"] = spec.env.get(LIBRARY_VARIABLE) or "libpmix.so.2"  # it is loaded as the user
    return env | {"HOME": spec.job.user.home, "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}


def mpich_memory(store_name: bytes, layout: Layout) -> str:
    """Returns the file that MPICH 5's ranks share, and leave if they are killed. It has the name's FNV-1a hash."""
    digest = 0x811C9DC5
    for byte in store_name:
        digest = (digest ^ byte) * 0x01000193 & 0xFFFFFFFF
    node = list(dict.fromkeys(layout.node_of)).index(layout.here)  # it counts nodes by their first ranks
    return f"/dev/shm/mpich_shm_{digest:x}_{node}"


def for_libraries(spec: StepSpec, directory: str) -> dict[str, str]:
    """Returns what their own launchers would see to. A value that the user has set stays."""
    cpus = len(spec.limits.cpu_ids or os.sched_getaffinity(0))
    env = {
        "MPIR_CVAR_PMI_VERSION": "1",  # or MPICH 5 aborts at being offered both protocols
        "OMPI_MCA_schizo": "^orte",  # or version 4 takes itself for a job of one rank
        "OMPI_MCA_btl_vader_backing_directory": directory,  # a killed rank leaves its shared memory
        "OMPI_MCA_orte_precondition_transports": f"{spec.job.id:016x}-{spec.id:016x}",  # PSM's key for the job
    }
    if len(spec.tasks) > cpus:
        # A rank that waits gives way. Version 5 heeds only the second.
        env |= {"OMPI_MCA_mpi_oversubscribe": "1", "OMPI_MCA_mpi_yield_when_idle": "1"}
    return {name: value for name, value in env.items() if name not in spec.env}
