"""`falkor keygen`, `pubkey` and `show`: the files that parties hand each other."""

from pathlib import Path

import click

from falkor_torch import wire
from falkor_torch.aggregation import Job
from falkor_torch.aggregation.needs import Needs, needs_of
from falkor_torch.crypto import Identity, PublicIdentity
from falkor_torch.storage import files
from falkor_torch.storage.space import in_units

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
def keygen(names: tuple[str, ...]) -> None:
    """Make an identity, NAME.key, and its public half, NAME.pub. Print its id."""
    for name in names:
        identity, stem = Identity.generate(), name.removesuffix(".key")
        private, public = Path(f"{stem}.key"), Path(f"{stem}.pub")
        refuse_to_replace(public)  # before the key is written
        save(private, identity, mode=0o600)
        save(public, identity.public)
        click.echo(identity.id.hex())


@click.command()
@click.argument("key", type=FILE)
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
def pubkey(key: Path, output: Path) -> None:
    """Write the public half of KEY to OUTPUT, in today's format. Print its id."""
    public = files.load(Identity, key).public
    save(output, public)
    click.echo(public.label)


@click.command()
@click.argument("file", type=FILE)
def show(file: Path) -> None:
    """Print the id of a .key or .pub file, or describe a job.

    For a public key in format version 1, whose id proves nothing, print a hash of the whole key.
    """
    if file.suffix in {".key", ".pub"}:
        party = (
            files.load(Identity, file).public
            if file.suffix == ".key"
            else files.load(PublicIdentity, file)
        )
        click.echo(party.label)
    else:
        click.echo(describe(files.load(Job, file)))


def describe(job: Job) -> str:
    """Return what a party should check before it trusts a job."""
    rows = [
        ("digest", job.digest.hex()),
        ("model", f"{len(job.layout.entries):,} tensors, {job.layout.numbers:,} values"),
        ("upload", f"{8 * job.words:,} bytes"),
        ("encoding", repr(job.encoding)),
        ("updates", job.updates),
        ("privacy", repr(job.privacy) if job.privacy else "no noise"),
        ("release", repr(job.release) if job.release else "the mean"),
        ("clients", f"{job.min_clients:,} to {job.max_clients:,} a round"),
        *((f"server {index}", server.label) for index, server in enumerate(job.servers)),
        *(("coordinator", party.label) for party in [job.coordinator] if party),
        *(("funnel", funnel.label) for funnel in job.funnels),
        *(("dealer", party.label) for party in [job.dealer] if party),
    ]
    rows += [("", ""), ("needs", _columns("memory", "disk", "in, a round", "out, a round"))]
    rows += [(f"a {role}", _describe_needs(needs)) for role, needs in needs_of(job).items()]
    return "\n".join(f"{name:<14} {value}".rstrip() for name, value in rows)


def _describe_needs(needs: Needs) -> str:
    traffic = [
        in_units(size) + (f" + {in_units(more)} a client" if more else "")
        for size, more in zip((needs.received, needs.sent), needs.for_each_client, strict=True)
    ]
    return _columns(in_units(needs.memory), in_units(needs.disk), *traffic)


def _columns(memory: str, disk: str, received: str, sent: str) -> str:
    return f"{memory:<10} {disk:<10} {received:<32} {sent}"


def refuse_to_replace(path: Path) -> None:
    """Keep a key or a job from being lost."""
    if path.exists():
        raise click.ClickException(f"{path} exists, and is never replaced; choose another name")


def save(path: Path, message: wire.Message, mode: int = 0o644) -> None:
    """Write a new file."""
    refuse_to_replace(path)
    try:
        files.write_whole(path, message.to_buffers(), mode=mode)
    except OSError as error:
        raise click.ClickException(f"cannot write {path}: {error.strerror}") from None
