"""``completion``."""

import argparse
from argparse import Namespace
from typing import Any

from skillpurse.cli.command import command, option
from skillpurse.cli.main import COMMANDS, load
from skillpurse.cli.output import print_json


@command(option("shell", choices=("bash", "zsh", "tcsh", "fish")))
def completion(args: Namespace) -> int:
    """Print a completion script. For bash, put this in ~/.bashrc:  eval "$(skillpurse completion bash)"."""
    import shtab

    script = shtab.complete(whole_parser(), args.shell)
    if args.json:
        print_json({"shell": args.shell, "script": script})
    else:
        print(script)
    return 0


def whole_parser() -> argparse.ArgumentParser:
    """Every command in one tree. Running a command never builds this, since it imports them all."""
    parsers = {"": argparse.ArgumentParser(prog="skillpurse")}
    parsers[""].add_argument("--version", action="store_true", help="print the version")
    branches: dict[str, Any] = {}
    for name in COMMANDS:
        words = name.split()
        for length in range(1, len(words) + 1):
            above, path = " ".join(words[: length - 1]), " ".join(words[:length])
            if path not in parsers:
                branches[above] = branches.get(above) or parsers[above].add_subparsers()
                summary = COMMANDS[path][1] if path in COMMANDS else f"The {path} commands"
                parsers[path] = branches[above].add_parser(words[length - 1], help=summary)
        load(name, parsers[name])
    return parsers[""]
