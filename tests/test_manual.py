"""The manual, in both languages: its links lead somewhere, its commands run and its configs pass `check`."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from csupervisor.cli import arguments

from .harness import CSUPERVISOR, PATIENCE

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "examples/README.md"])
CHINESE = [page for page in PAGES if page.name.endswith(".zh.md")]
# The first three run the suites themselves, and test_examples.py runs the last.
ONLY_PARSED = {"docs/testing.md", "docs/soak.md", "docs/performance.md", "examples/README.md"}
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)

# An example finds no program but these, so it cannot install, restart or reboot anything.
REAL = ["cat", "chmod", "date", "echo", "hostname", "install", "mkdir", "mv", "printenv", "sh", "true"]
IMITATED = ["apt", "ccontrol", "make", "nhc", "systemctl"]
SYSTEM_PATH = re.compile(r"(?<![\w./])/(?=etc/|var/)")
OF_THE_MACHINE = "cannot raise|pids needs|not a shared mount|^PrivateBase: "  # not the example's mistakes
HARMLESS_PATHS = {"/bin/sh", "/bin/bash", "/dev/null", "/project"}


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page, *languages):
    """The page's examples, without the comments that a translation changes."""
    found = (text for language, text in FENCED.findall(page.read_text()) if language in languages)
    return [re.sub(r"(?m)(^| +)# .*", "", text) for text in found]


def distinct(pairs):
    """An example that several pages share is tried once."""
    pages = {text: page for page, text in reversed(list(pairs)) if text}
    return [pytest.param(text, id=name_of(page)) for text, page in reversed(pages.items())]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", FENCED.sub("", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    found = re.findall(r"\]\(([^)\s]+)\)", FENCED.sub("", page.read_text()))
    return [link for link in found if "://" not in link]


def assert_parses(script):
    assert subprocess.run(["bash", "-n"], input=script, text=True).returncode == 0, script
    for line in re.findall(r"(?m)(?:^|&& |\bif |elif |sudo )\s*csupervisor (.*)", script):
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        words = [*lexer, ";"]
        end = next(index for index, word in enumerate(words) if word[0] in ";&|<>")
        assert arguments.parse(words[:end]).command
    targets = re.findall(r"[\w-]+(?=[\w -]*:)", (ROOT / "Makefile").read_text())
    assert set(re.findall(r"\bmake ([\w-]+)", script)) <= set(targets)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_link_and_anchor_exists(page):
    def exists(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if not exists(link)] == []


@pytest.mark.parametrize("readme", ["README.md", "README.zh.md"])
def test_a_readme_leads_to_every_page_in_its_language(readme):
    names = {name_of(page) for page in ROOT.glob("docs/*.md")}
    chinese = {name for name in names if name.endswith(".zh.md")}
    other = {name.replace(".zh", "") for name in chinese} if ".zh" in readme else chinese
    assert names - other <= set(links(ROOT / readme))


@pytest.mark.parametrize("page", CHINESE, ids=name_of)
def test_a_chinese_page_is_in_step_with_the_english(page):
    def shape(one):
        prose = FENCED.sub("", one.read_text())
        rows = len(re.findall(r"(?m)^(\||- |\d\. )", prose))
        names = set(re.findall(r"`([^`]+)`", prose))
        return blocks(one, "sh", "bash", "yaml", "text"), re.findall("(?m)^#+", prose), rows, names

    assert shape(page) == shape(page.with_name(page.name.replace(".zh", "")))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_example_parses(page):
    typed = [re.findall(r"(?m)^\$ (.*\n)", session) for session in blocks(page, "console")]
    assert_parses("".join([*blocks(page, "sh", "bash"), *map("".join, typed)]))


@pytest.mark.parametrize("command", ["", *arguments.COMMANDS])
def test_each_help_ends_with_examples_that_parse(command):
    parser = arguments.command_parser(command) if command else arguments.overview_parser()
    examples = parser.format_help().partition("\nexamples:\n")[2]
    assert f"  csupervisor {command}" in examples
    assert_parses(examples)


def program(site, name, body):
    site.write(f"bin/{name}", f"#!/bin/bash\n{body}\n", 0o755)


def run_example(site, script, *, nhc="", node=None):
    """Runs it with /etc and /var inside the site. `--cluster` is only noted, so no daemon is called."""
    here = site.directory
    script = re.sub(r"(?m)^export PATH=.*", "", script)
    paths = set(re.findall(r"(?<![\w./])/[\w.][\w/.-]*", SYSTEM_PATH.sub("", script)))
    assert paths <= HARMLESS_PATHS
    program(site, "nhc", nhc)
    for name in set(IMITATED) - {"nhc"}:
        program(site, name, "")
    state = f'"node --json") echo {shlex.quote(json.dumps(node))} ;;' if node else ""
    cluster = f'*--cluster*) echo "$*" >>{here}/notes ;;'
    program(site, "csupervisor", f'case "$*" in {state} {cluster} *) exec {CSUPERVISOR} "$@" ;; esac')
    for name in [*REAL, "jq"]:
        if path := shutil.which(name):
            (here / "bin" / name).symlink_to(path)
    for directory in ("etc/crane/prolog.d", "etc/cron.d"):
        site.write(f"{directory}/.keep", "")
    config = site.write("etc/crane/config.yaml", in_site(site, blocks(ROOT / "README.md", "yaml")[0]))
    if "--failed" in script:  # the page is about a node that has had jobs
        site.run("true", "--job-id", 42)
    done = subprocess.run(
        ["/bin/bash", "-ec", "umask 022\n" + SYSTEM_PATH.sub(f"{here}/", script)],
        env=site.env | {"PATH": f"{here}/bin", "CSUPERVISOR_CONFIG": str(config)},
        cwd=here,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def in_site(site, config):
    return SYSTEM_PATH.sub(f"{site.directory}/", config).replace("/usr/bin/csupervisor", CSUPERVISOR)


SCRIPTS = [(page, "".join(blocks(page, "sh"))) for page in PAGES if name_of(page) not in ONLY_PARSED]


@pytest.mark.parametrize("script", distinct(SCRIPTS))
def test_the_commands_of_a_page_run_in_order(site, script):
    output = run_example(site, script)
    if "50-project.sh" in script:
        assert re.search(r"exit status 125\nDRAIN\n.*directory is missing\n.*hello\n", output, re.S)


@pytest.mark.parametrize(
    ("nhc", "reason", "sent"),
    [
        ("echo no fan; exit 1", None, ["node drain --cluster --reason health: no fan"]),
        ("", "health: no fan", ["node resume --cluster"]),
        ("", "an administrator's", []),
        ("", None, []),
    ],
)
def test_the_health_check_resumes_only_its_own_drains(site, nhc, reason, sent):
    if not shutil.which("jq"):
        pytest.skip("needs jq")
    (script,) = (block for block in blocks(ROOT / "docs/runbook.md", "sh") if "health.sh" in block)
    node = {"cluster": {"reason": reason}, "reasons": [reason] if reason else []}
    run_example(site, script, nhc=nhc, node=node)
    assert site.notes == sent


@pytest.mark.parametrize("config", distinct((page, text) for page in PAGES for text in blocks(page, "yaml")))
def test_a_config_has_no_mistake(site, config):
    config = in_site(site, config).replace("/local/jobs", "/tmp")
    for path in re.findall(r"[\w/.*-]+(?:\.sh|/\*)", config):
        site.script("true", str((site.directory / path.replace("*", "10-a")).relative_to(site.directory)))
    for directory in ("prolog.d", "epilog.d"):
        site.script("true", f"{directory}/10-a")
    site.write(site.config.name, config)
    findings = site.call("check", "--json").json()["findings"]
    mistakes = [one for one in findings if one["file"] == str(site.config) and one["line"]]
    assert [one for one in mistakes if not re.search(OF_THE_MACHINE, one["message"])] == []
