"""The Csupervisor section, as people write it."""

import pytest

from csupervisor.config.document import Document, parse
from csupervisor.config.settings import settings_in
from csupervisor.rules.errors import Problem
from csupervisor.rules.settings import Rlimit, Settings

WHOLE = """
Csupervisor:
  PrivateDirs: /tmp, /dev/shm      # a comment
  PrivateBase: /local/jobs
  KillWait: 120
  Limits: {memlock: unlimited, nofile: 131072, core: 0, pids: 8192}
  JobReport: true
"""
OTHERWISE = """
csupervisor:
  privatedirs: [/tmp/, "/dev//shm", /tmp]
  PRIVATEBASE: "/local/jobs/"
  KillWait: "120"
  Limits:
    MEMLOCK: Infinity
    nofile: "131072"
    core: 0K
    pids: 8192
  JobReport: Yes
"""


def read(text):
    return settings_in(Document("c.yaml", parse("c.yaml", text)))


@pytest.mark.parametrize("text", [WHOLE, OTHERWISE, WHOLE.replace("\n", "\r\n")])
def test_every_key_is_read_however_it_is_spelt(text):
    limits = (Rlimit(8, -1, -1), Rlimit(7, 131072, 131072), Rlimit(4, 0, 0))
    assert read(text) == Settings(("/tmp", "/dev/shm"), "/local/jobs", 120, limits, 8192, True)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "Csupervisor:",
        "Csupervisor: {PrivateDirs: none, KillWait: , Limits: {pids: max}}",
        "Other: {Limits: 3}",
    ],
)
def test_what_is_absent_or_empty_changes_nothing(text):
    assert read(text) == Settings()


@pytest.mark.parametrize(
    ("written", "amount"), [("65536", 65536), ("64K", 65536), ("8 MiB", 8 << 20), ("1gb", 1 << 30)]
)
def test_a_size_is_in_bytes_unless_it_has_a_unit(written, amount):
    assert read(f"Csupervisor: {{Limits: {{stack: {written}}}}}").limits == (Rlimit(3, amount, amount),)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("PrivateDir: /tmp", "did you mean PrivateDirs?"),
        ("PrivateDirs: tmp", "not the full path"),
        ("PrivateDirs: /tmp /dev/shm", "looks like several"),
        ("PrivateDirs: /tmp，/dev/shm", "ASCII"),
        ("PrivateDirs: /", "no job could run"),
        ("PrivateDirs: /var", "no job could run"),
        ("PrivateDirs: /tmp, /tmp/x", "/tmp/x is inside /tmp"),
        ("PrivateDirs: {a: b}", "neither text nor a list"),
        ("PrivateDirs: " + ",".join(f"/d{n}" for n in range(17)), "limit of 16"),
        ("PrivateBase: [/a, /b]", "PrivateBase: "),
        ("PrivateBase: /", "/ itself"),
        ("KillWait: 2m", "KillWait: '2m' is not a number of seconds"),
        ("KillWait: -1", "is negative; write"),
        ("KillWait: 100000", "limit of 86400"),
        ("JobReport: maybe", "not true or false"),
        ("Limits: nofile=5", "Limits does not hold keys"),
        ("Limits: {nofile=5}", "write `key: value`"),
        ("Limits: {nofiles: 5}", "did you mean nofile?"),
        ("Limits: {nofile: 1K}", "nofile: '1K' is not a limit"),
        ("Limits: {pids: 0}", "no program can run with 0"),
        ("Limits: {pids: 99999999}", "over the kernel's limit"),
        ("Limits: {core: 0, CORE: 1}", "duplicate key core"),
    ],
)
def test_a_fault_names_its_line_and_cause(line, words):
    with pytest.raises(Problem, match=r"^c\.yaml:2: ") as raised:
        read(f"Csupervisor:\n  {line}\n")
    assert words in str(raised.value)


@pytest.mark.parametrize(
    "text",
    [
        "Csupervisor:\nPrivateDirs: /tmp",
        "Csupervisr:\n  Limits: {pids: 5}",
        "Supervisor:\n  Path: /x\n  PrivateDirs: /tmp",
        "Other:\n#Csupervisor:\n  Limits: {nofile: 5}",
        "Other:\n  Csupervisor:\n    KillWait: 5",
        "Csupervisor: {}\nCsupervisor: {PrivateDirs: /tmp}",
    ],
)
def test_a_protection_in_the_wrong_place_is_a_fault_and_not_passed_over(text):
    with pytest.raises(Problem, match="Csupervisor"):
        read(text)


def test_check_and_run_name_the_fault_and_run_nothing(site):
    site.configure("Csupervisor:\n  KilWait: 5")
    (finding,) = site.call("check", "--json").json()["findings"]
    assert (finding["severity"], finding["line"], finding["fix"]) == ("error", 2, "did you mean KillWait?")
    done = site.run("note ran")
    assert (done.status, done.said("config.yaml:2", "KilWait"), site.notes) == (125, True, [])


def test_check_holds_the_directories_against_this_machine(site):
    (base := site.directory / "base").mkdir()
    base.chmod(0o777)
    site.configure(f"Csupervisor:\n  PrivateDirs: /tmp, /no/such\n  PrivateBase: {base}")
    findings = site.call("check", "--json").json()["findings"]
    errors = [(one["line"], one["message"]) for one in findings if one["severity"] == "error"]
    assert errors == [
        (2, "PrivateDirs: /no/such is not a directory on this node"),
        (3, f"PrivateBase: others can write to {base}, and it is not sticky"),
    ]
