"""The `falkor` program. All printing and progress lives here."""

import click

from falkor_torch import __version__
from falkor_torch.cli.demo import demo
from falkor_torch.cli.info import info
from falkor_torch.cli.job import job
from falkor_torch.cli.keys import keygen, pubkey, show
from falkor_torch.cli.repeats import refuse_repeats
from falkor_torch.cli.serve import finish_round, revoke, serve
from falkor_torch.cli.simulate import simulate
from falkor_torch.errors import FalkorError


class _Program(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:  # as it is while a shell completes a word
            refuse_repeats(self, ctx.info_name, args, ctx.parent)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except FalkorError as error:  # its message says all that a traceback would
            raise click.ClickException(str(error)) from None


@click.group(
    cls=_Program,
    commands=[demo, finish_round, info, job, keygen, pubkey, revoke, serve, show, simulate],
)
@click.version_option(__version__)
def main() -> None:
    """Secure aggregation for federated learning in PyTorch."""
