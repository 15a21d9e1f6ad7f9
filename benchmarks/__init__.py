"""What jobs and steps cost. docs/performance.md has the method, and each module of `sections` its spans."""
