"""An option that is given twice never loses a value."""

import click
import pytest
from click.testing import CliRunner

from falkor_torch.cli import main


def single_valued_options(command=main, path=()):
    for option in command.params:
        if isinstance(option, click.Option) and not (option.is_flag or option.multiple):
            yield pytest.param(path, option, id=" ".join([*path, option.opts[0]]))
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from single_valued_options(subcommand, (*path, name))


def complaint(*arguments):
    done = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert done.exit_code == 2
    return done.stderr


@pytest.mark.parametrize(("path", "option"), list(single_valued_options()))
def test_a_single_valued_option_is_given_once(path, option):
    first, second = ([option.opts[0], *[value] * option.nargs] for value in "12")
    message = complaint(*path, *first, *second)
    assert f"{option.opts[0]} is given twice" in message
    assert " ".join(["Usage: main", *path]) in message


def test_both_spellings_count():
    assert "--model is given twice" in complaint("job", "new", "--model=a", "job", "--model", "b")


@pytest.mark.parametrize("path", [("job", "new"), ("simulate",)])
def test_a_name_is_set_once(path):
    assert "--set lr is given twice" in complaint(*path, "--set", "lr=1", "--set=lr =2")


@pytest.mark.parametrize(
    "arguments",
    [
        ["job", "new", "--set", "lr=1", "--set", "tau=1"],
        ["job", "new", "--set"],
        ["job", "old", "--model", "a", "--model", "b"],
        ["simulate", "--plugin", __file__, "--plugin", __file__, "--quick", "--quick"],
        ["simulate", "--out", "--out"],
    ],
)
def test_other_mistakes_keep_their_own_message(arguments):
    assert "twice" not in complaint(*arguments)
