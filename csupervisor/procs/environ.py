"""A process's environment as it was given, to which Python may have added LC_CTYPE. It imports nothing costly."""

import os


def environment_of(pid: int | str) -> dict[str, str]:
    """Returns nothing of another process's that cannot be read."""
    try:
        with open(f"/proc/{pid}/environ", "rb") as file:
            entries = [os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0")]
    except OSError:
        return dict(os.environ) if pid == "self" else {}
    return {name: value for name, equals, value in entries if name and equals}
