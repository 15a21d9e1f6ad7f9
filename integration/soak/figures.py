"""The table of what a soak played, in Markdown."""

import os

from .plan import (
    ALLOC,
    CHANGES,
    CPU,
    CRANED,
    DISKS,
    FAILING_KINDS,
    FIGHTS,
    HUNG,
    MEMORY,
    PIDS,
    RUN,
    TIMED_KINDS,
    TMPFS,
)

# A label, a group of the counts, and for each figure the names that it adds up. None is the whole group.
ROWS = [
    ("Through `run` / `alloc`", "Jobs", RUN, ALLOC),
    ("Under craned, with the companions / RunInJob / neither", "Jobs",
        f"{CRANED} with the companions", f"{CRANED} with RunInJob", CRANED),
    ("Steps under craned that started warm / cold", "Starts", "warm", "cold"),
    ("Jobs with tiny memory / tiny CPU / a full tmpfs / exhausted pids", "Hostile", MEMORY, CPU, TMPFS, PIDS),
    ("Jobs with a pod / their container steps", "Containers", "pods", "steps"),
    ("Jobs with neighbours", "Neighbours", "jobs with"),
    ("Neighbours of the same user / of another / with another state directory", "Neighbours",
        "alice", "bob", "own state"),
    ("Prologs and Epilogs that were told of no other job / of some / nothing", "Told", "none", "some", "nothing"),
    ("Scripts / script directories on a hung mount", "Troubles", *HUNG),
    ("Leftovers that hoard pids / stall a mount", "Troubles", *FIGHTS),
    ("Troubles that were skipped for want of FUSE", "Troubles", "no FUSE"),
    ("State disks that are full / read-only", "Troubles", *DISKS),
    ("Scripts that are replaced / added / removed under a job", "Troubles", *CHANGES),
    ("Jobs with PrivateDirs / a KillWait above 0 / nofile / pids / JobReport", "Settings",
        "private_base", "kill_wait", "nofile", "pids", "job_report"),
    ("Tasks that saved in their grace / steps under `CRANE_KILL_ON_BAD_EXIT`", "Endings", "graces", "bad exits"),
    ("Calls of `stat` / tasks that ran throughout one", "Stat", "questions", "tasks"),
    ("Retries / Epilogs with `--undoes` that ran / that did not", "Rules", "retries", "undone", "spared"),
    ("Cancels", "Faults", "cancel"),
    ("SIGKILLs of `run` / `alloc` / a `run` inside `alloc`", "Faults", "kill-run", "kill-alloc", "kill-client"),
    ("SIGKILLs of a step's front / worker", "Faults", "kill-step-front", "kill-step-worker"),
    ("SIGKILLs of the extern step's front / worker", "Faults", "kill-extern-front", "kill-extern-worker"),
    ("SIGKILLs of the template", "Faults", "kill-template"),
    ("craned restarts / refuses reports", "Faults", "restart", "refusals"),
    ("craned freezes / drops the job", "Faults", "freeze", "drop"),
    ("Hook runs", "Hooks", None),
    ("Hooks that fail / outrun their timeout", "Hooks", FAILING_KINDS, TIMED_KINDS),
    ("Hooks that flood and end / daemonise / need more than the job has", "Hooks", "flood", "daemon", "greedy"),
    ("Tasks", "Tasks", None),
    ("Tasks that fork or orphan / leave what ignores TERM and respawns / overrun memory", "Tasks",
        ("fork", "orphan", "respawn"), "defy", "overrun-memory"),
    ("Epilogs run again after a crash / for the job's limits or leftovers", "Allowed", "repeats", "second runs"),
    ("Jobs that drained the node / whose drain was refused at first", "Allowed", "drains", "drains refused"),
    ("Jobs that ran no task on a drained node or a bad disk", "Allowed", "turned away"),
    ("Killed workers with no front, after which `recover` was run", "Allowed", "recoveries by hand"),
    ("Unshielded fronts that the OOM killer took", "Allowed", "fronts lost"),
]  # fmt: skip


def _total(counts, group, names):
    if names is None:
        return sum(count for key, count in counts.items() if key.startswith(f"{group}/"))
    return sum(counts[f"{group}/{name}"] for name in ([names] if isinstance(names, str) else names))


def table(counts, jobs, seconds, violated):
    rows = [
        ("", "cgroup v2" if os.path.exists("/sys/fs/cgroup/cgroup.controllers") else "cgroup v1"),
        ("---", "---"),
        ("Kernel", os.uname().release),
        ("Jobs", f"{jobs:,} in {seconds:.0f} s"),
        ("**Jobs with a violation**", f"**{violated}**"),
    ]
    for label, group, *figures in ROWS:
        rows.append((label, " / ".join(f"{_total(counts, group, names):,}" for names in figures)))
    return "\n".join(f"| {label} | {value} |" for label, value in rows)
