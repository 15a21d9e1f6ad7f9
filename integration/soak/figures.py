"""The table of what a soak played, in Markdown."""

import os

from .plan import ALLOC, CPU, CRANED, FAILING_KINDS, MEMORY, PIDS, RUN, TIMED_KINDS, TMPFS

# A label, a group of the counts, and for each figure the names that it adds up. None is the whole group.
ROWS = [
    ("Through `run` / `alloc` / craned / craned with RunInJob", "Jobs", RUN, ALLOC, CRANED, f"{CRANED} with RunInJob"),
    ("Steps under craned that started warm / cold", "Starts", "warm", "cold"),
    ("Jobs with tiny memory / tiny CPU / a full tmpfs / exhausted pids", "Hostile", MEMORY, CPU, TMPFS, PIDS),
    ("Jobs with a pod / their container steps", "Containers", "pods", "steps"),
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
    ("Tasks that fork or orphan / overrun memory", "Tasks", ("fork", "orphan", "respawn"), "overrun-memory"),
    ("Epilogs run again after a crash / outside the job's limits", "Allowed", "repeats", "second runs"),
    ("Jobs that drained the node / whose drain was refused at first", "Allowed", "drains", "drains refused"),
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
