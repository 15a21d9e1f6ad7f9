"""A seeded soak: random jobs and faults, and the five promises checked after each job. See docs/soak.md."""
