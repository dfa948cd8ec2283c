"""Refuses a flag that is given two values, of which Click would keep the last without a word."""

from copy import copy

import click


def refuse_repeated(command: click.Command, name: str, arguments: list[str], parent: click.Context) -> None:
    single = {
        option.name: option
        for option in command.params
        if isinstance(option, click.Option) and _single(option)
    }
    collecting = copy(command)
    collecting.params = [copy(parameter) for parameter in command.params]
    for parameter in collecting.params:
        parameter.multiple = parameter.multiple or parameter.name in single
    ctx = click.Context(command, parent, name, resilient_parsing=True)
    given, _, _ = collecting.make_parser(ctx).parse_args(list(arguments))
    for key, option in single.items():
        typed = given.get(key or "")
        if isinstance(typed, list) and len(typed) > 1:
            first, *others = (option.type(value, option, ctx) for value in typed)
            if any(other != first for other in others):
                values = "" if option.is_flag else f" ({', '.join(map(str, typed))})"
                flags = " or ".join(option.opts + option.secondary_opts)
                raise click.UsageError(f"{flags} is given different values{values}. Give it once.", ctx)


def _single(option: click.Option) -> bool:
    return not option.multiple and not option.count and option.nargs == 1
