"""Imports point only downwards, and each library stays where its job is."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
LEVELS = {
    "cgroup": 0,
    "rules": 1,
    "procs": 2,
    "config": 2,
    "store": 3,
    "engine": 4,
    "craned": 5,
    "local": 5,
    "admin": 5,
    "cli": 6,
    "__main__": 7,
}


def part_of(module):
    """The part of the project that a module is in; None for a library, or the bare package."""
    top, _, rest = module.partition(".")
    part = rest.partition(".")[0] if top == "csupervisor" else top if top == "cgroup" else ""
    return None if part in ("", "__init__", "__version__") else part


def imports():
    """(importer, imported) for every import statement, those inside functions too."""
    for path in [*ROOT.glob("csupervisor/**/*.py"), *ROOT.glob("cgroup/**/*.py")]:
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
                yield from ((module, f"{base}.{alias.name}") for alias in node.names)


IMPORTS = list(imports())


def importers(*libraries):
    return {part_of(module) for module, name in IMPORTS if name.partition(".")[0] in libraries}


def test_imports_point_only_downwards_so_the_doors_never_meet():
    crossings = [(a, b) for a, b in IMPORTS if part_of(b) and part_of(a) != part_of(b)]
    assert ("csupervisor.cli.commands", "csupervisor.admin.check.check") in crossings
    assert [(a, b) for a, b in crossings if LEVELS[part_of(a)] <= LEVELS[part_of(b)]] == []


def test_the_cgroup_package_knows_nothing_of_jobs():
    assert "cgroup" not in importers("csupervisor")


@pytest.mark.parametrize(
    ("library", "home"),
    [("google", "craned"), ("grpclib", "craned"), ("yaml", "config"), ("cgroupspy", "cgroup")],
)
def test_a_library_stays_in_the_part_that_needs_it(library, home):
    assert importers(library) <= {home}


def test_nothing_brings_a_second_reaper_or_a_thread():
    assert importers("subprocess", "multiprocessing", "threading", "concurrent", "grpc") == set()


def test_the_rules_import_nothing_that_does_io():
    assert "rules" not in importers("asyncio", "socket", "pathlib", "shutil", "glob", "psutil", "pwd")
