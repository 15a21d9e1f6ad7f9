"""A step of an allocation inherits from its own `run`, as a job does, and not from `alloc`."""

import pytest


@pytest.mark.parametrize(
    ("change", "query", "value"),
    [
        ("ulimit -Sn 777", "ulimit -Sn", "777"),
        ("ulimit -n 888", "ulimit -Hn", "888"),
        ("ulimit -Ss 4096", "ulimit -Ss", "4096"),
        ("ulimit -St 1234", "ulimit -St", "1234"),
        ("umask 077", "umask", "0077"),
        ("umask 002", "umask", "0002"),
    ],
)
def test_a_step_and_its_task_hooks_have_their_callers_limits_and_umask(site, change, query, value):
    site.hooks(TaskProlog=f"note $({query})", TaskEpilog=f"note $({query})")
    step = f"csupervisor run -- {site.script(f'note $({query})')}"
    assert site.alloc(f"note $({query}); ({change}; {step}); {step}").status == 0
    before = site.notes[0]
    assert site.notes[1:] == [value] * 3 + [before] * 3


def test_a_steps_python_path_reaches_only_its_task(site):
    folder = site.write("modules/json.py", "raise SystemExit('the wrong module')").parent
    done = site.alloc(f"PYTHONPATH={folder} csupervisor run -- printenv PYTHONPATH")
    assert (done.status, done.stdout, done.messages) == (0, f"{folder}\n", [])
