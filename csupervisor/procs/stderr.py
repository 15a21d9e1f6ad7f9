"""Our own standard error."""

from contextlib import suppress

from .launch import write_all


def to_stderr(data: bytes) -> None:
    """A job goes on when nobody is listening."""
    with suppress(OSError):
        write_all(2, data)
