"""The sections, in the order of the table. To add one, write a module with a `Section` and list it here."""

from . import cluster, companions, idle, jobs, local, mpi, steps, tight, width

SECTIONS = [
    steps.STEP,
    steps.COLD,
    steps.LAUNCH,
    steps.STATUS,
    jobs.JOB,
    jobs.BURST,
    companions.IN_MEMORY,
    companions.ON_DISK,
    idle.IDLE,
    tight.TIGHT,
    width.WIDTH,
    local.RUN,
    local.WIDE,
    local.SCALING,
    mpi.LAUNCH,
    mpi.FENCE,
    cluster.BURST,  # last, since its database runs on until the node ends
]
