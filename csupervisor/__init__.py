"""A job-step supervisor for CraneSched. No Python name in this package is public."""

__version__ = "0.3.0"
