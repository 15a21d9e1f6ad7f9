"""The stated limits: what is within one works, and what is past it is refused by name."""

import pytest

from csupervisor.config.document import MAX_ALIASES, MAX_BYTES, MAX_DEPTH
from csupervisor.config.hooks import MAX_ITEMS, MAX_KEYS
from csupervisor.rules.patterns import MAX_WIDTH
from csupervisor.rules.spec import MAX_TASKS

HEAD = "JobLifecycleHook:\n"
LIMITS = {
    "size": (MAX_BYTES, lambda n: "#" * n, "limit of 1 MiB"),
    "nesting": (MAX_DEPTH, lambda n: "A: " + "[" * (n - 1) + "]" * (n - 1), "limit of 64"),
    "aliases": (MAX_ALIASES, lambda n: "A: &a x\nB:\n" + "- *a\n" * n, "limit of 1000 YAML aliases"),
    "keys": (MAX_KEYS, lambda n: HEAD + "".join(f" K{i}: 1\n" for i in range(n)), "limit of 100 keys"),
    "items": (MAX_ITEMS, lambda n: f"{HEAD} PrologFlags: " + ",".join(["Serial"] * n), "limit of 1000 items"),
}
LAUGHS = "L0: &l0 [x]\n" + "".join(f"L{n}: &l{n} [{f'*l{n - 1}, ' * 9}]\n" for n in range(1, 40))


@pytest.mark.parametrize("name", LIMITS)
def test_a_config_at_a_limit_runs_and_one_past_it_is_refused(site, name):
    limit, config, refusal = LIMITS[name]
    site.config.write_text(config(limit))
    assert site.run("note within").status == 0
    site.config.write_text(config(limit + 1))
    done = site.run("note past")
    assert done.status == 125 and done.said("config.yaml", refusal)
    assert site.notes == ["within"]


HUGE = {
    "nesting": ("A: " + "[" * 500_000, "nested deeper"),
    "laughs": (f"{LAUGHS}{HEAD} Prolog: *l39\n", "neither text nor a list"),
    "repeated-text": (f"A: &a {'x' * 900_000}\n{HEAD} Prolog: [{'*a, ' * 999}]\n", "longer than the limit"),
    "cycle": (f"{HEAD} Prolog: &a [*a]\n", "alias"),
    "deep-glob": (f"{HEAD} Prolog: /{'*/' * 3000}x\n", "Prolog: '/*/*/"),
    "deep-glob-of-legal-length": (f"{HEAD} Prolog: /{'*/' * 1500}x\n", "64 levels"),
    "long-glob": (f"{HEAD} Epilog: /{'[a]*' * 200_000}\n", "4095 bytes"),
    "long-path": (f"{HEAD} Epilog: /{'a' * 900_000}\n", "4095 bytes"),
    "wide-glob": (f"{HEAD} Prolog: {'/usr/bin/*,' * 999}\n", "limit of 10000 files"),
    "tag-that-is-no-text": ("A: !%C0%80 x\n", "broken YAML"),
    "misspellings": ("JobLifecycleHoo: 1\n" * 20_000, "too many faults"),
}


@pytest.mark.parametrize("name", HUGE)
def test_a_config_that_would_grow_without_bound_gets_a_short_answer(site, name):
    text, refusal = HUGE[name]
    site.config.write_text(text)
    done = site.call("check")
    assert done.status == 1 and refusal in done.stdout and len(done.stdout) < 50_000


def test_an_endless_file_is_not_read_to_its_end(site):
    done = site.run("true", "-C", "/dev/zero")
    assert done.status == 125 and done.said("limit of 1 MiB")


@pytest.mark.parametrize(
    ("flags", "limit"), [(["-n", MAX_TASKS + 1], MAX_TASKS), (["-o", f"%{MAX_WIDTH + 1}j"], MAX_WIDTH)]
)
def test_too_many_tasks_or_too_wide_a_pattern_is_refused_before_any_hook(site, flags, limit):
    site.hooks(CrunProlog="note hook")
    done = site.run("note task", *flags)
    assert done.status == 2 and done.said(flags[0], limit)
    assert site.notes == []
