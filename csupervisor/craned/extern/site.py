"""What an extern step takes from config.yaml, once for its job."""

import os
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ...config import hooks, settings
from ...config.document import READ_SECONDS, chosen_path, load
from ...procs import helper
from ...procs.reaper import Reaper
from ...rules.errors import Problem
from ...rules.hooks import HookConfig
from ...rules.settings import Settings


class Site(NamedTuple):
    companions: HookConfig = HookConfig()
    settings: Settings = Settings()
    fault: str = ""  # in the settings


async def read_site(reaper: Reaper, path: str | None, *, companions: bool) -> Site:
    """Raises NoAnswer if a part of the config that is needed cannot be read."""
    sections = [settings.SECTION, *([hooks.SECTION] if companions else [])]
    return await helper.ask(reaper, partial(_read, path, sections), READ_SECONDS)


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
