"""config.yaml as people save it: the result of a clean file, or a message that names the cause."""

import codecs
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from csupervisor.config import document as siteconfig
from csupervisor.config.hooks import HOOK_KEYS, KEYS, Flag, InRun, interpret
from csupervisor.rules.errors import Problem
from csupervisor.rules.hooks import MAX_TIMEOUT, Hook, HookConfig

SITE = Path(__file__).with_name("test_config_site.yaml").read_text("utf-8")
HEAD = "JobLifecycleHook:\n"
PROLOGS = "/etc/crane/hooks/health.sh, /etc/crane/hooks/scratch.sh"
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "config.yaml"

    def read(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return interpret(siteconfig.load(str(path)))

    return read


def meaning(config):
    return config.hooks, config.flags, config.slurm_names, config.cluster, config.partition


def test_a_sites_whole_file_is_read_without_a_finding(read):
    config = read(SITE)
    paths = dict.fromkeys(HOOK_KEYS, ()) | {
        Hook.PROLOG: ("/etc/crane/hooks/scratch.sh", "/etc/crane/hooks/health.sh"),
        Hook.EPILOG: ("/etc/crane/hooks/clean.sh",),
        Hook.TASK_PROLOG: ("/etc/crane/hooks/env.sh",),
        Hook.CTLD_PROLOG: ("/etc/crane/hooks/notify.sh",),
    }
    flags = {Flag.RUN_IN_JOB, Flag.CONTAIN}
    assert meaning(config) == (HookConfig(paths, 120, 300), flags, True, "tianhe_lab", "CPU")
    assert config.findings == []


SAVED = {
    "bom": SITE.encode("utf-8-sig"),
    "crlf": SITE.replace("\n", "\r\n"),
    "cr": SITE.replace("\n", "\r"),
    "notepad-unicode": SITE.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": codecs.BOM_UTF16_BE + SITE.encode("utf-16-be"),
    "utf-16-no-bom": SITE.encode("utf-16-le"),
    "utf-32": SITE.encode("utf-32"),
    "gbk": SITE.encode("gbk"),
    "gbk-and-utf-8": "# 旧的注释\n".encode("gbk") + SITE.encode(),
    "gbk-that-spells-a-control-character": "# 聯 聟 x: y\n".encode("gbk") + SITE.encode(),
    "joined-files": "# site\n".encode("utf-8-sig") + SITE.encode("utf-8-sig"),
    "latin-1-comment": b"# caf\xe9\n" + SITE.encode(),
    "dos-eof": SITE + "\x1a",
    "markers": f"---\n{SITE}...\n",
    "quoted-numbers": SITE.replace(": 120", ': "120"').replace(": 300", ": ' 300'"),
    "empty-values": SITE.replace(HEAD, f"{HEAD}  TaskEpilog:\n  MaxOutputSize: ~\n  CrunProlog: ''\n"),
    "stray-commas": SITE.replace(PROLOGS, f'",{PROLOGS},,"'),
    "wrapped-list": SITE.replace(PROLOGS, PROLOGS.replace(", ", ",\n    ")),
    "flag-case": SITE.replace("RunInJob", "runinjob, CONTAIN"),
    "yes": SITE.replace("Env: true", "Env: Yes"),
    "alias": SITE.replace(HEAD, "Shared: &hooks\n") + "JobLifecycleHook: *hooks\n",
}


@pytest.mark.parametrize("form", SAVED)
def test_another_way_to_save_it_gives_the_same_result(read, form):
    config = read(SAVED[form])
    assert (meaning(config), config.findings) == (meaning(read(SITE)), [])


@pytest.mark.parametrize(
    ("clean", "written"),
    [
        ("JobLifecycleHook", "joblifecyclehook"),
        ("PrologTimeout", "PROLOGTIMEOUT"),
        ("CranectldProlog", "CraneCtldProlog"),
        ("EnableSlurmCompatibleEnv", "enableSlurmCompatibleEnv"),
        (PROLOGS, f"[{PROLOGS}]"),
        (PROLOGS, "\n    - " + PROLOGS.replace(", ", "\n    - ")),
        ("RunInJob", "[RunInJob]"),
    ],
)
def test_a_form_that_cranes_daemons_do_not_read_works_with_a_warning(read, clean, written):
    config = read(SITE.replace(clean, written))
    assert meaning(config) == meaning(read(SITE))
    (finding,) = config.findings
    assert (finding.severity, finding.line) == ("warning", SITE[: SITE.index(clean)].count("\n") + 1)
    assert "Crane's daemons" in finding.message


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n", HEAD, "ControlMachine: a\n"])
def test_a_file_without_hooks_has_the_defaults(read, text):
    config = read(text)
    assert (config.hooks, config.findings) == (HookConfig(dict.fromkeys(HOOK_KEYS, ())), [])


def test_globs_are_relative_to_the_file_and_the_whole_list_runs_in_reverse_byte_order(tmp_path):
    home = tmp_path / "etc[1]"
    (home / "d").mkdir(parents=True)
    for name in ["a", "z", "Z", "9-x", "10-x", ".hidden"]:
        (home / "d" / name).touch()
    (home / "c.yaml").write_text(f"{HEAD}  Prolog: d/m, ./d/*\n")
    paths = interpret(siteconfig.load(str(home / "c.yaml"))).hooks.paths[Hook.PROLOG]
    assert paths == tuple(f"{home}/d/{name}" for name in ["z", "m", "a", "Z", "9-x", "10-x"])


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (f"{HEAD}\tProlog: /a\n", 2, "not tabs"),
        (f"{HEAD}  Prolog：/a\n  # note\n  Epilog: /b\n", 4, "full-width colon"),
        (f"{HEAD}  Prolog：/a\n  Epilog: /b\n", 3, "full-width colon"),
        (f"{HEAD}  Prolog:\xa0/a\n  Epilog: /b\n", 3, "no-break space"),
        (f"{HEAD}  Prolog:/a\n  Epilog: /b\n", 3, "space after the colon"),
        (f"{HEAD}  Prolog: *.sh\n", 2, "needs quotes"),
        (f'{HEAD}  Prolog: "/a\n  Epilog: /b\n', 4, "from line 2"),
        (f"{HEAD}  Prolog: /a\n    Epilog: /b\n", 3, "indentation"),
        (f"{HEAD}  # 中文\n  Prolog: /a\x1b[A\n", 3, "character"),
        (f"```yaml\n{HEAD}```\n", 1, "Markdown"),
        (f"A: 1\n---\n{HEAD}", 3, "second YAML document"),
        ("Prolog=/etc/slurm/prolog\n", 1, "not `Key=value`"),
    ],
)
def test_broken_yaml_is_refused_with_its_line_and_likely_cause(read, text, line, cause):
    with pytest.raises(Problem, match=rf"config.yaml:{line}: .*{cause}"):
        read(text)


@pytest.mark.parametrize(
    ("body", "line", "cause"),
    [
        ("  PrologTimeout: -1", 2, "negative"),
        ("  EpilogTimeout: 60s", 2, "'60s' is not a number"),
        ("  EpilogTimeout: 1,200", 2, "'1,200' is not a number"),
        ("  EpilogTimeout: [1]", 2, "list"),
        ("  MaxOutputSize: 1M", 2, "bytes"),
        ("  PrologFlags: RunInJb", 2, "did you mean RunInJob"),
        ("  PrologFlags: ＲｕｎＩｎＪｏｂ", 2, "did you mean RunInJob"),
        ("  PrologFlags: Alloc", 2, "did you mean RunInJob"),
        ("  PrologFlags: Contain Serial", 2, "separate flags"),
        ("  PrologFlags: Serial,RunInJob", 2, "cannot be combined"),
        ("  Prolog: /a\n  Prolog: /b", 3, "duplicate key Prolog, first set on line 2"),
        ("  Prolog:\n  Prolog: /b", 3, "duplicate"),
        ("  CranectldEpilog: /a\n  CraneCtldEpilog: /b", 3, "duplicate"),
        (f"  Prolog: /a\n{HEAD}  Epilog: /b", 3, "duplicate"),
        ("Prolog: /a", 2, "outside"),
        ("\u3000\u3000Prolog: /a", 2, "with spaces"),
        ("  - Prolog: /a", 2, "does not hold keys"),
        ("  Prolog: {path: /a}", 2, "neither text nor a list"),
        ("  Prolog: /a，/b", 2, "full-width comma"),
        ("  Prolog: “/a”", 2, "curly quote"),
        ("  Prolog: |\n    /a\n    /b", 2, "line break"),
        ('  Prolog: "/a\\0"', 2, "NUL"),
        ("EnableSlurmCompatibleEnv: maybe", 2, "true or false"),
    ],
)
def test_a_value_that_would_have_to_be_guessed_stops_a_run(read, body, line, cause):
    (finding,) = [finding for finding in read(HEAD + body).findings if finding.in_run is InRun.STOP]
    assert (finding.severity, finding.line) == ("error", line)
    assert cause in str(finding)


def test_a_path_in_gbk_is_refused_since_its_bytes_on_disk_are_unknown(read):
    text = f"{HEAD}  Prolog: /etc/检查.sh\n"
    assert read(text).hooks.paths[Hook.PROLOG] == ("/etc/检查.sh",)
    assert "save it as UTF-8" in str(*read(text.encode("gbk")).findings)


@pytest.mark.parametrize("line", ["A: [乕]", 'A: "乗"'])
def test_gbk_that_spells_yamls_punctuation_is_named_as_the_cause(read, line):
    with pytest.raises(Problem, match="save it as UTF-8"):
        read(f"{line}\n".encode("gbk"))


def test_a_name_in_gbk_is_not_misread_in_silence(read):
    (finding,) = read("ClusterName: 天河\n".encode("gbk")).findings
    assert (finding.line, finding.in_run, finding.fix) == (1, InRun.WARN, "save it as UTF-8")


def test_a_list_in_a_block_may_break_its_lines_after_the_commas(read):
    config = read(f"{HEAD}  Prolog: |\n    /a,\n    /b\n")
    assert (config.hooks.paths[Hook.PROLOG], config.findings) == (("/b", "/a"), [])


@pytest.mark.parametrize(
    ("text", "line", "advice"),
    [
        (f"{HEAD}  TaskPrologue: /a", 2, "did you mean TaskProlog?"),
        (f"{HEAD}  PrologSlurmctld: /a", 2, "did you mean CranectldProlog?"),
        (f"{HEAD}  SrunEpilog: /a", 2, "did you mean CrunEpilog?"),
        (f"{HEAD}  Colour: blue", 2, "the keys are"),
        (f"{HEAD}  <<: {{Prolog: /a}}", 2, "write the keys out"),
        ("JobLifecycleHooks:\n  Prolog: /a", 1, "did you mean JobLifecycleHook?"),
        (f"TLS:\n  Enabled: false\n  {HEAD}    Prolog: /a", 3, "first column"),
        (f"TLS:\n  Enabled: false\n#{HEAD}  Prolog: /a", 4, "put it under JobLifecycleHook"),
        ("EnableSlurmCompatibleEnv: no\nEnableSlurmCompatibleEnv: yes", 2, "keep one"),
    ],
)
def test_a_key_that_is_not_read_is_never_passed_over_in_silence(read, text, line, advice):
    (finding,) = read(text).findings
    assert (finding.line, finding.in_run) == (line, InRun.WARN)
    assert advice in finding.fix


def test_run_tells_of_an_unknown_key_and_stops_at_a_duplicate_before_any_hook(site):
    site.hooks(CrunProlog="note hook")
    site.configure(Epilogue="/a")
    done = site.run()
    assert done.status == 0 and done.said("config.yaml:4", "Epilogue", "Epilog?")
    site.configure(crunprolog="/b")
    done = site.run()
    assert done.status == 125 and done.said("config.yaml:5", "duplicate")
    assert site.notes == ["hook"]


paths = st.lists(st.from_regex(r"/[a-cA-C0-9._-]{1,6}", fullmatch=True), max_size=3)
cases = st.sampled_from([str, str.lower, str.upper, str.swapcase])


@seeded
@given(
    hooks=st.dictionaries(st.sampled_from(HOOK_KEYS), paths),
    timeout=st.integers(0, MAX_TIMEOUT),
    case=cases,
    listed=st.sampled_from(["{}", "'{}'", '"{}"', "[{}]"]),
    quote=st.sampled_from(["", "'", '"']),
    indent=st.integers(1, 8),
    ending=st.sampled_from(["\n", "\r\n", "  # 注释\r\n", "\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "gbk"]),
)
def test_no_mix_of_habits_changes_the_meaning(
    read, hooks, timeout, case, listed, quote, indent, ending, encoding
):
    rows = [f"{case(key)}: {listed.format(', '.join(value))}" for key, value in hooks.items()]
    rows.append(f"{case('EpilogTimeout')}: {quote}{timeout}{quote}")
    config = read(
        ending.join([case("JobLifecycleHook:"), *(" " * indent + r for r in rows)]).encode(encoding)
    )
    expected = {key: tuple(sorted(hooks.get(key, ()), reverse=True)) for key in HOOK_KEYS}
    assert config.hooks == HookConfig(expected, epilog_timeout=timeout)
    assert all(finding.severity == "warning" for finding in config.findings)


scraps = [
    *KEYS,
    HEAD,
    "\n  ",
    *"\n\t\0\r:,-[]{}'\"|?#!%",
    ": ",
    "&a ",
    "*a",
    "---\n",
    "\\U",
    "!!binary ",
    "中",
]
edits = st.tuples(
    st.integers(0, 400),
    st.integers(0, 30),
    st.sampled_from(scraps).map(str.encode) | st.binary(max_size=3),
)


@settings(seeded, max_examples=300)
@given(st.lists(edits, min_size=1, max_size=4))
def test_any_damage_gives_a_usable_config_or_a_message_with_the_files_name(read, damage):
    data = SITE[SITE.index(HEAD) :].encode()
    for at, length, scrap in damage:
        data = data[:at] + scrap + data[at + length :]
    try:
        config = read(data)
    except Problem as problem:
        assert re.search(r"config\.yaml(:\d+)?: .+; .+", str(problem))
    else:
        assert all(
            path[0] == "/" and "\0" not in path for found in config.hooks.paths.values() for path in found
        )
        assert all(finding.line and finding.fix for finding in config.findings)
