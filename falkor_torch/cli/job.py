"""`falkor job new`."""

import dataclasses
import json
from pathlib import Path

import click

from falkor_torch.aggregation import Job, Privacy
from falkor_torch.aggregation.output import Updates
from falkor_torch.cli.keys import FILE, describe, save
from falkor_torch.crypto import PublicIdentity
from falkor_torch.encoding import Encoding
from falkor_torch.mpc import RELEASES, Release
from falkor_torch.storage import files


@click.group()
def job() -> None:
    """Make job files."""


@job.command()
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--model",
    type=click.Path(exists=True, path_type=Path),
    required=True,
    help="A safetensors file shaped like an update, or a folder of its shards.",
)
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
@click.option(
    "--privacy",
    type=(float, float),
    metavar="CLIP_NORM NOISE_MULTIPLIER",
    help="Clip updates, and add noise. It needs --rounds and --updates.",
)
@click.option(
    "--budget",
    type=(float, float, float),
    metavar="CLIP_NORM EPSILON DELTA",
    help="The same, with the least noise that keeps --rounds within this budget.",
)
@click.option("--rounds", type=int, help="How many rounds a job with noise may open.")
@click.option(
    "--updates",
    type=click.Choice(["models", "changes"]),
    help="Whether clients hand in trained models, or changes, gradients or statistics. A job with "
    "noise or an optimiser must say.  [default: models]",
)
@click.option(
    "--release", type=click.Choice(list(RELEASES)), help="Open only this step, and not the mean."
)
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="NAME=JSON",
    help="An argument of the release, such as lr=0.1.",
)
@click.option("--dealer", type=FILE, help="The dealer's .pub file, for --release.")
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
    privacy: tuple[float, float] | None,
    budget: tuple[float, float, float] | None,
    rounds: int | None,
    updates: Updates | None,
    release: str | None,
    settings: tuple[str, ...],
    dealer: Path | None,
) -> None:
    """Write a new job to OUTPUT, and describe it."""
    if compact and fraction_bits is not None:
        raise click.UsageError("--compact chooses its own precision; leave out --fraction-bits")
    if bool(release) != bool(dealer) or (settings and not release):
        raise click.UsageError("--release and --dealer go together, and --set needs both")
    if updates is None and (privacy or budget or release) and release != "Newton":
        raise click.UsageError(
            "with noise or an optimiser, say what clients hand in: --updates models for trained "
            "models, or --updates changes for the old model minus the new, gradients or statistics"
        )
    encoding = Encoding() if fraction_bits is None else Encoding(fraction_bits)
    made = Job(
        model,
        map(_public, servers),
        min_clients=min_clients,
        max_clients=max_clients,
        encoding=Encoding.compact(bound=compact[0], max_weight=compact[1]) if compact else encoding,
        privacy=_privacy(privacy, budget, rounds),
        updates=updates,
        release=_release(release, settings) if release else None,
        dealer=_public(dealer) if dealer else None,
        coordinator=_public(coordinator),
        funnels=map(_public, funnels),
    )
    save(output, made)
    click.echo(describe(made))


def _privacy(
    noise: tuple[float, float] | None, budget: tuple[float, float, float] | None, rounds: int | None
) -> Privacy | None:
    if noise is None and budget is None and rounds is None:
        return None
    if noise and rounds is not None and not budget:
        return Privacy(clip_norm=noise[0], noise_multiplier=noise[1], rounds=rounds)
    if budget and rounds is not None and not noise:
        clip_norm, epsilon, delta = budget
        return Privacy.for_budget(epsilon=epsilon, delta=delta, rounds=rounds, clip_norm=clip_norm)
    raise click.UsageError(
        "a job with noise needs --rounds, the most it may open, and either --privacy or --budget"
    )


def _release(name: str, settings: tuple[str, ...]) -> Release:
    known, arguments = [field.name for field in dataclasses.fields(RELEASES[name])], {}
    for key, _, value in (setting.partition("=") for setting in settings):
        if key not in known:
            raise click.UsageError(f"--set {key}: {name} takes {', '.join(known)}")
        try:
            arguments[key] = json.loads(value)
        except ValueError:
            raise click.UsageError(
                f'--set {key}: write the value as JSON, such as 0.1, \'"text"\' or \'["a", "b"]\''
            ) from None
    return RELEASES[name](**arguments)


def _public(path: Path) -> PublicIdentity:
    return files.load(PublicIdentity, path)
