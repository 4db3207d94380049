"""`falkor job new`."""

from pathlib import Path

import click

from falkor_torch import files
from falkor_torch.aggregation import Job
from falkor_torch.cli.extras import needing
from falkor_torch.cli.keys import FILE, describe, save
from falkor_torch.crypto import PublicIdentity
from falkor_torch.encoding import Encoding, StateDict


@click.group()
def job() -> None:
    """Make job files."""


@job.command()
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--model", type=FILE, required=True, help="A safetensors file shaped like an update.")
@click.option(
    "--server",
    "servers",
    type=FILE,
    multiple=True,
    required=True,
    help="A server's .pub file. Give two or more, in order.",
)
@click.option("--coordinator", type=FILE, required=True, help="The root funnel's .pub file.")
@click.option("--funnel", "funnels", type=FILE, multiple=True, help="Another funnel's .pub file.")
@click.option("--min-clients", type=int, required=True, help="The fewest that a round may have.")
@click.option("--max-clients", type=int, default=1000, show_default=True, help="The most.")
@click.option(
    "--fraction-bits", type=int, help="The precision of the default encoding.  [default: 24]"
)
@click.option(
    "--compact",
    type=(float, int),
    metavar="BOUND MAX_WEIGHT",
    help="Send 32 bits a value, for values and weights up to these.",
)
def new(
    output: Path,
    model: Path,
    servers: tuple[Path, ...],
    coordinator: Path,
    funnels: tuple[Path, ...],
    min_clients: int,
    max_clients: int,
    fraction_bits: int | None,
    compact: tuple[float, int] | None,
) -> None:
    """Write a new job to OUTPUT, and describe it."""
    if compact and fraction_bits is not None:
        raise click.UsageError("--compact chooses its own precision; leave out --fraction-bits")
    encoding = Encoding() if fraction_bits is None else Encoding(fraction_bits)
    made = Job(
        _read_model(model),
        map(_public, servers),
        min_clients=min_clients,
        max_clients=max_clients,
        encoding=Encoding.compact(bound=compact[0], max_weight=compact[1]) if compact else encoding,
        coordinator=_public(coordinator),
        funnels=map(_public, funnels),
    )
    save(output, made)
    click.echo(describe(made))


def _public(path: Path) -> PublicIdentity:
    return files.load(PublicIdentity, path)


def _read_model(path: Path) -> StateDict:
    with needing("services"):
        import safetensors.torch
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise click.ClickException(
            f"{path} is not a safetensors file ({error}); "
            "write one with safetensors.torch.save_file(model.state_dict(), path)"
        ) from None
