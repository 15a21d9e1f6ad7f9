"""Stand-ins for craned, cranectld and cfored, which drive any supervisor binary from the outside.

They share no code with the product, need no pytest, and run only inside `private-node.sh`:

    with Node() as node:                     # or Node(supervisor="/path/to/csupervisor")
        job = node.job(task_epilogs=[node.script("bye", "echo bye")]).start()   # the extern step
        step = job.start_step(job.batch("echo hello"))                          # ready, and Starting
        step.execute()
        assert step.finish() == ("Completed", 0)
        job.end()
        assert node.leftovers() == []

`job.run(job.batch(...))` is the three middle lines in one. A frame is a plain `pb.Init` that may be
edited before it is sent. Every moment that is kept (`spawned_at`, `ready_at`, `executed_at`, `exited_at`,
a report's `at`) is from `time.monotonic()`; `step.sent` has the same for each call, by name.
"""

import os

# Read once, when grpc is imported. Nothing here uses gRPC between a fork and its exec.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

from .cgroups import V2
from .job import ALICE, BOB, HOME, LAB, MIB, NO_DEADLINE, Job, resources
from .messages import ERR_CGROUP, ERR_INVALID_PARAM, SUCCESS, delimited, pb
from .node import CSUPERVISOR, Node
from .probes import PROBE
from .processes import alive
from .supervisor import Report, Supervisor
from .waiting import EMULATED, PATIENCE, SLOWDOWN, until

__all__ = [
    "ALICE",
    "BOB",
    "CSUPERVISOR",
    "EMULATED",
    "ERR_CGROUP",
    "ERR_INVALID_PARAM",
    "HOME",
    "LAB",
    "MIB",
    "NO_DEADLINE",
    "PATIENCE",
    "PROBE",
    "SLOWDOWN",
    "SUCCESS",
    "V2",
    "Job",
    "Node",
    "Report",
    "Supervisor",
    "alive",
    "delimited",
    "pb",
    "resources",
    "until",
]
