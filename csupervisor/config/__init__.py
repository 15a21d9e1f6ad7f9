"""config.yaml, from bytes to settings."""
