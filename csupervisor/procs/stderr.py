"""Our own standard error."""

import os
from contextlib import suppress


def to_stderr(data: bytes) -> None:
    """A job goes on when nobody is listening."""
    with suppress(OSError):
        while data:
            data = data[os.write(2, data) :]
