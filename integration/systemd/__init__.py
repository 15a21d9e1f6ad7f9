"""Tests that need the machine's own systemd, which a private node hides. scripts/test.sh runs them in guests."""
