"""What an extern step takes from config.yaml, once for its job."""

import os
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ...config import hooks, settings
from ...config.document import DEFAULT_PATH, READ_SECONDS, Document, chosen_path, from_bytes, load
from ...procs import helper, shortcuts
from ...procs.reaper import Reaper
from ...rules.errors import Problem
from ...rules.hooks import NODE_HOOKS, HookConfig
from ...rules.settings import Settings

BRIEF_CONFIG_BYTES = 32 << 10  # parsing so much does not hold the event loop up


class Site(NamedTuple):
    companions: HookConfig = HookConfig()
    settings: Settings = Settings()
    fault: str = ""  # in the settings


async def read_site(reaper: Reaper, path: str | None, *, companions: bool) -> Site:
    """Raises NoAnswer if a part of the config that is needed cannot be read."""
    sections = [settings.SECTION, *([hooks.SECTION] if companions else [])]

    def from_file(file: shortcuts.RegularFile) -> Site | None:
        """Returns None, so that a fork reads it, if it is long or if a glob would have to be expanded."""
        if len(file.head) == BRIEF_CONFIG_BYTES:
            return None
        document = from_bytes(path or DEFAULT_PATH, file.head, only=sections)
        return None if hooks.globs(document, NODE_HOOKS) else _site_in(document)

    shortcut = shortcuts.file(path or DEFAULT_PATH, BRIEF_CONFIG_BYTES, from_file)
    return await helper.ask(reaper, partial(_read, path, sections), READ_SECONDS, None, shortcut)


def _read(path: str | None, sections: list[str]) -> Site:
    return _site_in(load(path, only=sections))


def _site_in(document: Document) -> Site:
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
