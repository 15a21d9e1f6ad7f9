"""`csupervisor-prolog` and `csupervisor-epilog`: names in a hook's list that stand for a directory of scripts."""

import os
import re
from collections.abc import Iterable
from itertools import chain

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


def advice(hook: Hook) -> str:
    """Returns how to have csupervisor, and not craned, run a Prolog or an Epilog."""
    return f"run it through {NAMES[hook]}: name that as the {hook}, and put this in {DIRECTORIES[hook]}"


def expanded(scripts: Iterable[Script], config_path: str) -> tuple[Script, ...]:
    """Returns the scripts with what its directory holds now in place of a companion. It can block."""
    lists = (_listing(script, config_path) if is_companion(script) else [script] for script in scripts)
    return tuple(chain.from_iterable(lists))


def _listing(companion: Script, config_path: str) -> list[Script]:
    path = directory(companion.hook, config_path)
    try:
        # No link is followed yet, or one script on a mount that hangs would cost all the others their turns.
        names = [entry.name for entry in os.scandir(path) if not entry.is_dir(follow_symlinks=False)]
    except OSError as error:
        # One that cannot be listed is run, and so fails by name rather than in silence.
        absent = isinstance(error, FileNotFoundError) and not os.path.islink(path)
        return [] if absent else [companion._replace(path=path)]
    return list(scripts_among(companion, path, names))


def scripts_among(companion: Script, path: str, names: Iterable[str]) -> tuple[Script, ...]:
    """Returns the scripts of a companion whose directory has these files, in the guide's order."""
    paths = (f"{path}/{name}" for name in names if name[0] != "." and name not in NAMES.values())
    kept = sorted((one for one in paths if not BACKUP.search(one)), key=os.fsencode)
    return tuple(companion._replace(path=path, may_go=True) for path in reversed(kept))
