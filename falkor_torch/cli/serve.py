"""`falkor serve`, and what an operator tells a server: `falkor revoke` and `finish-round`."""

import logging
from pathlib import Path

import click

from falkor_torch.aggregation import Server
from falkor_torch.aggregation.roster import parse_id
from falkor_torch.cli.extras import needing
from falkor_torch.cli.keys import FILE


@click.group()
def serve() -> None:
    """Run a service, as a TOML file sets it up, until SIGTERM."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("falkor_torch").setLevel(logging.INFO)


@serve.command()
@click.argument("config", type=FILE)
def server(config: Path) -> None:
    """Hold clients' secrets, and cancel their masks."""
    with needing("services"):
        from falkor_torch.services import server
        from falkor_torch.services.config import ServerConfig
    server.serve(ServerConfig.read(config))


@serve.command()
@click.argument("config", type=FILE)
def funnel(config: Path) -> None:
    """Add up uploads, as the root or below a parent."""
    with needing("services"):
        from falkor_torch.services import funnel
        from falkor_torch.services.config import FunnelConfig
    funnel.serve(FunnelConfig.read(config))


@serve.command()
@click.argument("config", type=FILE)
def dealer(config: Path) -> None:
    """Deal the randomness that the servers need for work on shares."""
    with needing("services"):
        from falkor_torch.services import dealer
        from falkor_torch.services.config import DealerConfig
    dealer.serve(DealerConfig.read(config))


@click.command()
@click.argument("config", type=FILE)
@click.argument("ids", nargs=-1, required=True)
def revoke(config: Path, ids: tuple[str, ...]) -> None:
    """Keep clients out of a server's job for good, from its next round. It may be running."""
    clients = [parse_id(each) for each in ids]
    with _server_of(config) as running:
        enrolled = running.enrolled()
        running.revoke(*clients)
    for client in clients:
        click.echo(
            f"revoked {client.hex()}{'' if client in enrolled else ', which was not enrolled'}"
        )


@click.command()
@click.argument("config", type=FILE)
@click.argument("number", type=int)
def finish_round(config: Path, number: int) -> None:
    """Let a server answer a round that was opened before there were tickets.

    You vouch that it has never answered that round, as it might have if its store is from a
    backup. Run this as the server's own user.
    """
    with _server_of(config) as running:
        running.finish_old_round(number)
    click.echo(f"round {number} may be answered once")


def _server_of(config: Path) -> Server:
    with needing("services"):
        from falkor_torch.services.config import ServerConfig
    settings = ServerConfig.read(config)
    if not settings.store.exists():
        raise click.ClickException(f"there is no store at {settings.store}; start the server first")
    return Server(settings.job, settings.identity, store=settings.store, roster=settings.roster)
