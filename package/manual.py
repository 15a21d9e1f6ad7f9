"""Usage: manual.py SHARE_DIRECTORY

Writes man pages and bash completion from the command line's parsers.
"""

import argparse
import gzip
import sys
from pathlib import Path

from csupervisor import __version__
from csupervisor.cli.arguments import COMMANDS, command_parser, overview_parser

MORE = "The manual is in /usr/share/doc/csupervisor/docs; begin with tutorial.md, install.md and runbook.md."
COMPLETERS = {"FILE": "-f", "SCRIPT": "-f", "WHERE": "-f", "DIR": "-d"}


def roff(text):
    return r"\&" + text.replace("\\", r"\e").replace("-", r"\-")


def page(name, summary, usage, items, heading="OPTIONS", examples=()):
    lines = [f'.TH {name.upper()} 1 "" "csupervisor {__version__}"', ".SH NAME"]
    lines += [roff(f"{name} - {summary}").removeprefix(r"\&"), ".SH SYNOPSIS", roff(" ".join(usage.split()))]
    lines += [f".SH {heading}"] if items else []
    for term, text in items:
        lines += [".TP", rf"\fB{roff(term)}\fR", roff(text)]
    lines += [".SH EXAMPLES", ".nf", *map(roff, examples), ".fi"] if examples else []
    return "\n".join([*lines, ".SH SEE ALSO", roff(MORE), ""])


def arguments_of(command):
    return [action for action in command_parser(command)._actions if action.help != argparse.SUPPRESS]


def term(action):
    value = action.metavar or "|".join(action.choices or ())
    return f"{', '.join(action.option_strings)} {value}".strip()


def pages():
    overview = overview_parser()
    commands = [(f"csupervisor-{name}(1)", summary) for name, (summary, _) in COMMANDS.items()]
    usage = f"csupervisor COMMAND [options]; {overview.epilog}"
    yield (
        "csupervisor",
        page("csupervisor", overview.description, usage, commands, "COMMANDS", overview.examples),
    )
    for command, (summary, _) in COMMANDS.items():
        name, parser = f"csupervisor-{command}", command_parser(command)
        usage = parser.format_usage().removeprefix("usage: ")
        options = [(term(action), action.help % ()) for action in arguments_of(command)]
        yield name, page(name, summary, usage, options, examples=parser.examples)
    for hook in ("Prolog", "Epilog"):
        name = f"csupervisor-{hook.lower()}"
        summary = f"run {hook.lower()}.d/*, beside config.yaml, as craned's {hook}"
        yield name, page(name, summary, f"{hook}: /usr/bin/{name}, under JobLifecycleHook in config.yaml", [])


def completion():
    yield "_csupervisor() {"
    yield "  local word=${COMP_WORDS[COMP_CWORD]} offer"
    yield '  case " ${COMP_WORDS[*]:0:COMP_CWORD} " in *" -- "*) compopt -o default; return ;; esac'
    yield '  case "${COMP_WORDS[1]} ${COMP_WORDS[COMP_CWORD - 1]}" in'
    yield f'    *" $1") offer=(-W "{" ".join(COMMANDS)} --help --version") ;;'
    for command in COMMANDS:
        words = []
        for action in arguments_of(command):
            words += action.option_strings or action.choices or ()
            if action.option_strings and action.nargs != 0:
                cases = " | ".join(f'"{command} {option}"' for option in action.option_strings)
                choices = f"-W '{' '.join(action.choices or ())}'"
                how = "-u" if action.dest == "user" else COMPLETERS.get(action.metavar, choices)
                yield f"    {cases}) offer=({how}) ;;"
        yield f'    "{command} "*) offer=(-W "{" ".join(words)}") ;;'
    yield "    *) return ;;"
    yield "  esac"
    yield '  mapfile -t COMPREPLY < <(compgen "${offer[@]}" -- "$word")'
    yield "}"
    yield "complete -o filenames -F _csupervisor csupervisor"


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


if __name__ == "__main__":
    share = Path(sys.argv[1])
    for name, text in pages():
        write(share / f"man/man1/{name}.1.gz", gzip.compress(text.encode(), mtime=0))
    write(share / "bash-completion/completions/csupervisor", "\n".join([*completion(), ""]).encode())
