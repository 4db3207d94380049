"""Add a protocol to the simulator, and compare it with two that come with it.

It is the simplest secure aggregation: each pair of clients shares a mask, which one adds and the
other subtracts. Nothing is secret-shared, so it is quick, and one dropout ends the round.

To use it in a sweep: falkor simulate sweep.yaml --plugin examples/own_protocol.py
"""

import json

import click
import torch
from torch import Tensor

from falkor_torch.errors import ProtocolError
from falkor_torch.parties import Expect
from falkor_torch.schemes import INPUT, Member, Protocol, Round, Total
from falkor_torch.schemes.masks import AesMasks, Seeds
from falkor_torch.schemes.relay import introduce, meet
from falkor_torch.simulator import Network, simulate


class PairwiseMasks(Protocol):
    """Signed keys and a full roster leave a cheating server nothing to play with."""

    tolerates_dropouts = False

    def client(self, me: Member, values: Tensor) -> Round:
        """Meet everyone, and send the masked input."""
        channels = yield from meet(me)
        if len(channels.peers) != self.setting.clients:
            raise ProtocolError("the server left some clients out")
        pairs = {peer: channels.secret(peer, b"mask") for peer in channels.peers}
        seeds = Seeds(
            added=[seed for peer, seed in pairs.items() if peer > me.id],
            subtracted=[seed for peer, seed in pairs.items() if peer < me.id],
        )
        yield me.tell(INPUT, AesMasks(self.setting).hide(me, values, seeds))
        return None

    def server(self, me: Member) -> Round:
        """Introduce the clients, and add up what they send."""
        clients = yield from introduce(me)
        masks = AesMasks(self.setting)
        total = masks.zeros()
        yield Expect(INPUT, clients, masks.body_bytes, fold=lambda _, body: masks.add(total, body))
        return Total(total, clients)


PROTOCOLS = {"pairwise_masks": PairwiseMasks}


@click.command()
@click.option("--quick", is_flag=True, help="Fewer clients.")
@click.option("--json", "as_json", is_flag=True, help="End with the figures as one line of JSON.")
def main(quick: bool, as_json: bool) -> None:
    """Simulate clients that are 20 ms and 50 Mbit/s away from the server."""
    inputs = torch.randint(-(2**31), 2**31, (8 if quick else 64, 10_000))
    network = Network(latency=0.02, client_bandwidth=50e6)
    figures = {}
    for name in ("pairwise_masks", "bonawitz", "falkor"):
        click.echo(f"Simulating {name}", err=True)
        report = simulate(PROTOCOLS.get(name, name), inputs, network=network, active_server=True)
        exact = torch.equal(report.sum, inputs.sum(0))
        figures[name] = {"seconds": report.seconds, "exact": exact}
        click.echo(f"{report.seconds:.3f} s, {report.client_bytes_sent:,} bytes up, exact: {exact}")
    if as_json:
        click.echo(json.dumps(figures))


if __name__ == "__main__":
    main()
