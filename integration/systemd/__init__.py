"""Tests that need the machine's own systemd, which a private node hides. See `suite_systemd` in scripts/test.sh."""
