"""The hook table, timeouts, and what a header may change."""

import pytest

from csupervisor.rules.hooks import Header, Hook, HookConfig, OnFailure, Script, parse_seconds, policy


def effect(hook, on_failure=None, from_user=False):
    return policy(Script(hook, "/x", from_user=from_user), Header(on_failure=on_failure)).effect(hook)


def test_the_hooks_stand_in_running_order_and_fail_as_the_guide_says():
    assert [(hook, effect(hook)) for hook in Hook] == [
        ("CrunProlog", "step failed"),
        ("CranectldProlog", "job failed"),
        ("Prolog", "job failed, node drained"),
        ("TaskProlog", "task failed"),
        ("--task-prolog", "task failed"),
        ("--task-epilog", "only logged"),
        ("TaskEpilog", "only logged"),
        ("CrunEpilog", "only logged"),
        ("Epilog", "node drained"),
        ("CranectldEpilog", "only logged"),
    ]


@pytest.mark.parametrize(
    ("hook", "warn", "fail", "drain"),
    [
        (Hook.PROLOG, "only logged", "job failed", "job failed, node drained"),
        (Hook.EPILOG, "only logged", "job failed", "node drained"),
        (Hook.TASK_PROLOG, "only logged", "task failed", "task failed, node drained"),
        (Hook.TASK_EPILOG, "only logged", "task failed", "node drained"),
    ],
)
def test_a_sites_header_chooses_the_effect(hook, warn, fail, drain):
    assert [effect(hook, choice) for choice in map(OnFailure, ["warn", "fail", "drain"])] == [
        warn,
        fail,
        drain,
    ]


@pytest.mark.parametrize("hook", [Hook.USER_TASK_PROLOG, Hook.USER_TASK_EPILOG, Hook.CRUN_PROLOG])
def test_a_users_script_cannot_drain(hook):
    assert effect(hook, OnFailure.DRAIN, from_user=True) == effect(hook)


@pytest.mark.parametrize(
    ("configured", "asked", "site_gets", "user_gets"),
    [(60, None, 60, 60), (60, 5, 5, 5), (60, 600, 600, 60), (60, 0, 0, 60), (0, 600, 600, 600)],
)
def test_only_a_site_can_lengthen_a_timeout(configured, asked, site_gets, user_gets):
    scripts = [Script(Hook.CRUN_PROLOG, "/x", configured, from_user) for from_user in (False, True)]
    assert [policy(script, Header(asked)).timeout for script in scripts] == [site_gets, user_gets]


def test_only_a_positive_shared_timeout_overrides():
    config = HookConfig(prolog_timeout=1, epilog_timeout=2)
    assert [config.timeout(hook) for hook in Hook] == [1] * 5 + [2] * 5
    assert {config._replace(both_timeout=9).timeout(hook) for hook in Hook} == {9}


def test_a_users_task_hooks_are_nearest_the_task():
    config = HookConfig({Hook.TASK_PROLOG: ("/b", "/a"), Hook.TASK_EPILOG: ("/c",)})
    scripts = config.task_prologs("/in") + config.task_epilogs("/out")
    assert [script.path for script in scripts] == ["/b", "/a", "/in", "/out", "/c"]
    assert [script.path for script in scripts if script.from_user] == ["/in", "/out"]
    assert len(config.task_prologs("")) == 2


def test_seconds_are_plain_decimals():
    assert [parse_seconds(text) for text in ("0", "60", "+5", "0.5")] == [0, 60, 5, 0.5]


@pytest.mark.parametrize(
    "text", ["", ".", "-1", "-+1", "1e3", "nan", "1_0", "60s", "1:00", "６０", "4294967296"]
)
def test_anything_else_is_refused_in_our_own_words(text):
    with pytest.raises(ValueError, match=r"^is "):
        parse_seconds(text)
