"""A seeded soak: random jobs and faults, and the five promises checked after each job. See docs/soak.md."""

from pathlib import Path

STATE = Path("/var/lib/soak")  # Unlike the rest of the node, it lasts from job to job.
