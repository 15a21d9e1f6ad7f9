"""Decisions without I/O: specs, outcomes, the hook table, directives, environments, file patterns."""
