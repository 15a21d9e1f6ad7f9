"""`export`, `unset` and `print`, from a task prolog's output to the task."""

import pytest


def test_the_guides_example(site):
    site.hooks(
        TaskProlog="echo export VARIABLE_1=HelloWorld; echo unset MANPATH; echo print a message; echo chatter",
        TaskEpilog="note $VARIABLE_1 ${MANPATH-unset}",
    )
    done = site.run("echo $VARIABLE_1 ${MANPATH-unset}", env={"MANPATH": "/man"})
    assert (done.stdout, done.messages) == ("a message\nHelloWorld unset\n", [])
    assert site.notes == ["HelloWorld unset"]


def test_each_script_sees_the_earlier_ones_changes_and_an_unfinished_line_is_its_own(site):
    site.script("printf 'export TRAIL=b'", "d/b")
    site.script('printf "export TRAIL=$TRAIL,a"', "d/a")
    site.configure(TaskProlog="d/*")
    own = site.script('echo "export TRAIL=$TRAIL,user"')
    assert site.run("echo $TRAIL", "--task-prolog", own).stdout == "b,a,user\n"


def test_values_are_literal_bytes_less_a_final_carriage_return(site):
    site.hooks(TaskProlog=r"""printf 'export A="x y" $HOME\nexport B = b=c \r\nexport C=\xff\nexport D=\n'""")
    site.run("keep task")
    env = site.environment("task")
    assert [env[name] for name in "ABCD"] == ['"x y" $HOME', "b=c ", "\udcff", ""]


def test_each_task_gets_only_its_own_prologs_changes(site):
    site.hooks(TaskProlog="echo export MINE_$CRANE_PROCID=1")
    site.run("note $CRANE_PROCID ${!MINE_*}", "-n2")
    assert sorted(site.notes) == ["0 MINE_0", "1 MINE_1"]


def test_the_command_is_looked_up_in_the_path_that_a_prolog_exports(site):
    site.script("echo found", "tools/tool")
    site.hooks(TaskProlog='echo "export PATH=$site/tools"')
    assert site.call("run", "--", "tool").stdout == "found\n"


def test_only_a_task_prologs_stdout_is_read(site):
    others = ["CrunProlog", "CranectldProlog", "Prolog", "TaskEpilog", "CrunEpilog", "Epilog"]
    directives = "echo export LEAK=1; echo print leak"
    site.hooks(**dict.fromkeys(others, directives), TaskProlog=f"exec >&2; {directives}")
    done = site.run("echo ${LEAK-unset}")
    assert (done.stdout, done.messages) == ("unset\n", [])


def test_a_failed_prologs_directives_are_dropped(site):
    site.hooks(TaskProlog="#CHOOK --on-failure warn\necho export HALF=1; echo print half; exit 1")
    done = site.run("echo ${HALF-unset}")
    assert (done.status, done.stdout) == (0, "unset\n")


@pytest.mark.parametrize("line", ["export 1A=x", "export A", "unset A B", r"export A=x\0y"])
def test_a_malformed_directive_is_skipped_with_a_warning(site, line):
    site.hooks(TaskProlog=f"printf '{line}\\nexport B=2\\n'")
    done = site.run("echo $A $B", env={"A": "1"})
    assert (done.status, done.stdout) == (0, "1 2\n")
    assert done.said("TaskProlog.sh", "skipped line 1")


@pytest.mark.parametrize(("limit", "value"), [(20, "unset"), (26, "12345")])
def test_a_line_that_crosses_max_output_size_is_never_applied_in_part(site, limit, value):
    site.hooks(TaskProlog="echo export A=1; echo export B=12345")
    site.configure(MaxOutputSize=limit)
    done = site.run("echo $A ${B-unset}")
    assert done.stdout == f"1 {value}\n"
    assert done.said("MaxOutputSize") == (value == "unset")


def test_a_value_too_large_for_exec_is_skipped_with_a_warning(site):
    site.hooks(TaskProlog="printf 'export BIG=%0200000d\\nexport FITS=%0100000d\\n' 0 0")
    done = site.run("echo ${BIG-unset} ${#FITS}")
    assert (done.status, done.stdout) == (0, "unset 100000\n")
    assert done.said("too long")


def test_exports_that_together_overflow_exec_do_not_cost_the_task_its_epilog(site):
    site.hooks(
        TaskProlog="for n in {1..70}; do printf 'export V%d=%0100000d\\n' $n 0; done",
        TaskEpilog="note epilog",
    )
    site.configure(MaxOutputSize=8 << 20)
    done = site.run()
    assert done.said("too long")
    assert site.notes == ["epilog"]


def test_a_print_larger_than_a_pipe_arrives_whole_and_first(site):
    site.hooks(TaskProlog="printf 'print %0500000d\\n' 0")
    assert site.run("echo task").stdout == "0" * 500000 + "\ntask\n"
