"""Each role's step of a ResNet-18 round."""

from collections.abc import Iterator

import falkor_torch as ft
from benchmarks import openssl, secaggplus
from benchmarks.measure import Row, best_times, random_bytes, time_row
from benchmarks.parties import SERVERS, WEIGHT, Parties, from_a_stranger, resnet18

CLIENTS = 10


def run(quick: bool) -> Iterator[Row]:
    """Yield the rows."""
    repeats = 3 if quick else 9
    parties = Parties(resnet18(), CLIENTS)
    arrays = [tensor.numpy() for tensor in parties.model.values()]
    streams = random_bytes(SERVERS, 32), random_bytes(SERVERS, 16), parties.job.words

    rounds = [secaggplus.run_round(arrays, CLIENTS, WEIGHT, SERVERS) for _ in range(repeats // 3)]
    flower = secaggplus.Seconds(*map(min, zip(*rounds, strict=True)))

    ours, bare = best_times(parties.upload, lambda: openssl.keystreams(*streams), repeats=repeats)
    yield time_row(
        "Client.mask, ResNet-18, vs Flower's SecAgg+ masking stage", ours, flower.mask, 10
    )
    yield time_row("Client.mask, ResNet-18, vs OpenSSL's three keystreams", ours, bare, 1 / 1.7)

    encoding = ft.Encoding.compact(bound=8, max_weight=WEIGHT)
    job = ft.Job(parties.model, parties.job.servers, min_clients=2, encoding=encoding)
    client = ft.Client(job)
    compact, default = best_times(
        lambda: client.mask(job.round(0), parties.model, WEIGHT), parties.upload, repeats=repeats
    )
    yield time_row("Client.mask, ResNet-18, compact vs the default encoding", compact, default, 1)

    total, masked = parties.total(), [array.astype("int64") for array in arrays]
    ours, masks_alone = best_times(
        lambda: parties.servers[0].share(total.cohort),
        lambda: secaggplus.remove_masks(masked, CLIENTS),
        repeats=repeats,
    )
    name = f"Server.share, {CLIENTS} x ResNet-18, vs Flower's SecAgg+"
    yield time_row(f"{name} unmask stage", ours, flower.unmask, 10)
    yield time_row(f"{name} mask removal alone", ours, masks_alone, None)

    upload, funnel = parties.upload(), ft.Funnel(parties.round)
    plain = parties.upload().words  # on the same kind of pages as the funnel's sum
    ours, bare = best_times(
        lambda: funnel.add(from_a_stranger(upload)),
        lambda: plain.add_(upload.words),
        repeats=5 * repeats,
    )
    yield time_row("Funnel.add, ResNet-18, vs Tensor.add_", ours, bare, 0.9)

    shares = [server.share(total.cohort) for server in parties.servers]
    ours, bare = best_times(
        lambda: ft.reconstruct(parties.job, total, shares),
        lambda: [plain.add_(share.words) for share in shares],
        repeats=repeats,
    )
    yield time_row("reconstruct, ResNet-18, vs an add_ for each share", ours, bare, None)
