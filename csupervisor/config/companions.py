"""`csupervisor-prolog` and `csupervisor-epilog`: names in a hook's list that stand for a directory of scripts."""

import os
import re
from collections.abc import Iterable

from ..rules.hooks import Hook, Script

NAMES = {Hook.PROLOG: "csupervisor-prolog", Hook.EPILOG: "csupervisor-epilog"}
DIRECTORIES = {Hook.PROLOG: "prolog.d", Hook.EPILOG: "epilog.d"}
BACKUP = re.compile(
    r"(~|\.(bak|backup|old|orig|save|sw[op]|tmp|rej|disabled|pac(new|save)|rpm(new|save|orig)|(dpkg|ucf)-\w+)"
    r"([._-]?[0-9][0-9._-]*)?|/#[^/]*#|;[0-9a-f]{8})$"
)


def is_companion(script: Script) -> bool:
    return os.path.basename(script.path) == NAMES.get(script.hook)


def directory(hook: Hook, config_path: str) -> str:
    return os.path.join(os.path.dirname(config_path), DIRECTORIES[hook])


def expanded(scripts: Iterable[Script], config_path: str) -> tuple[Script, ...]:
    """With what its directory holds now in place of a companion."""
    return tuple(
        script._replace(path=path)
        for script in scripts
        for path in (_listing(directory(script.hook, config_path)) if is_companion(script) else [script.path])
    )


def _listing(path: str) -> list[str]:
    """In the guide's order."""
    try:
        names = os.listdir(path)
    except OSError:
        # One that is there but cannot be listed is run, and so fails by name rather than in silence.
        return [path] if os.path.lexists(path) else []
    paths = (f"{path}/{name}" for name in names if name[0] != "." and name not in NAMES.values())
    kept = (path for path in paths if not (BACKUP.search(path) or os.path.isdir(path)))
    return sorted(kept, key=os.fsencode, reverse=True)
