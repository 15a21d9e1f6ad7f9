"""What an extern step takes from config.yaml, once for its job."""

import os
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ...config import hooks, settings
from ...config.document import READ_SECONDS, chosen_path, load
from ...procs import users
from ...procs.offload import NoAnswer, compute
from ...procs.reaper import Reaper
from ...rules.errors import Problem
from ...rules.hooks import HookConfig
from ...rules.settings import Settings
from ...rules.spec import User

TOGETHER_SECONDS = 2


class Site(NamedTuple):
    companions: HookConfig = HookConfig()
    settings: Settings = Settings()
    fault: str = ""  # in the settings
    users: tuple[User | None, User] | None = None  # as `users.look_up` gives them, if that has been done


async def read_site(reaper: Reaper, path: str | None, user: User, *, companions: bool) -> Site:
    """Raises NoAnswer if a part of the config that is needed cannot be read.

    A child costs more than all that it does here, so one also looks the user up. If that one fails or is slow,
    each is done apart, with its own time and its own error.
    """
    read = partial(_read, path, [settings.SECTION, *([hooks.SECTION] if companions else [])])
    with suppress(NoAnswer):
        return await compute(reaper, lambda: read()._replace(users=users.look_up(user)), TOGETHER_SECONDS)
    return await compute(reaper, read, READ_SECONDS)


def _read(path: str | None, sections: list[str]) -> Site:
    document = load(path, only=sections)
    site = Site(hooks.companions_in(document))
    try:
        return site._replace(settings=settings.settings_in(document))
    except Problem as problem:
        return site._replace(fault=str(problem))


def has_no_settings() -> bool:
    """Returns False also if that cannot be told. It can block."""
    with suppress(Problem):
        return (
            settings.settings_in(load(chosen_path(None, os.environ), only=[settings.SECTION])) == Settings()
        )
    return False
