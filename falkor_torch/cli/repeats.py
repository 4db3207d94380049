"""Refuses an option that is given twice, of which click would keep only the last value."""

from collections import Counter
from collections.abc import Iterable

import click


def refuse_repeats(
    command: click.Command, name: str | None, arguments: list[str], parent: click.Context | None
) -> None:
    """Check the arguments of a command and its subcommands. Other mistakes are left to click."""
    context = click.Context(command, parent, name, resilient_parsing=True)
    values, rest, given = command.make_parser(context).parse_args(list(arguments))
    for option, count in Counter(given).items():
        if not isinstance(option, click.Option) or option.is_flag or option.count:
            continue
        if count > 1 and not option.multiple:
            raise click.UsageError(f"{option.opts[0]} is given twice; give it once", context)
        if "--set" in option.opts:
            _refuse_repeated_names(values[str(option.name)], context)
    if isinstance(command, click.Group) and rest and rest[0] in command.commands:
        refuse_repeats(command.commands[rest[0]], rest[0], rest[1:], context)


def _refuse_repeated_names(settings: Iterable[str], context: click.Context) -> None:
    for name, count in Counter(setting.partition("=")[0].strip() for setting in settings).items():
        if count > 1:
            raise click.UsageError(f"--set {name} is given twice; give it once", context)
