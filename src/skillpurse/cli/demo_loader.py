"""``demo loader``: one job, five skills, and what each loading rule prevents."""

from argparse import Namespace

from skillpurse.cli.command import command, flag, option
from skillpurse.cli.output import print_json, say
from skillpurse.cli.skills import say_selection, token_count
from skillpurse.skills import experiment
from skillpurse.skills.experiment import FIXTURE, SETTINGS, TASK
from skillpurse.skills.selection import LOADS, Choice, report, rows, select

_SIZES = "Sizes are fixture values, given to the loader in place of its estimate."


@command(
    option("--load", choices=LOADS, default="trusted", help="every skill, any that matches, or trusted ones that do"),
    option(
        "--context-tokens",
        type=token_count,
        default=SETTINGS.context_tokens,
        metavar="N",
        help="the context budget (default: %(default)s)",
    ),
    flag("--tampered", "csv-writer gets a hostile update after its review"),
    flag("--pinned", "compare each skill with its pin"),
)
def loader(args: Namespace) -> int:
    """Load five sample skills for one job, under the rules that you choose. No model is called."""
    ranked = experiment.rank(tampered=args.tampered)
    chosen = select(ranked, Choice(args.context_tokens, args.load, args.pinned), FIXTURE)
    if args.json:
        print_json({**report(ranked, chosen, FIXTURE), "note": _SIZES})
        return 0
    say(f"Task: {TASK}\n{_SIZES}\n")
    say_selection(rows(ranked, chosen, FIXTURE), chosen)
    say("\nCompare:  --load all | --load match | --context-tokens 2000 | --tampered | --tampered --pinned")
    return 0
