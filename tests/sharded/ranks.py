"""Cases that four ranks run under torchrun, in the order of the command line."""

import contextlib
import copy
import os
import pickle
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import falkor_torch as ft
from falkor_torch import mpc, wire
from falkor_torch.aggregation.first_rank import on_first_rank
from falkor_torch.aggregation.spending import SpentRounds
from falkor_torch.encoding.layout import readable
from falkor_torch.encoding.sections import SECTION_WORDS
from falkor_torch.network.transfers import Sending
from falkor_torch.services import Coordinator, RemoteClient
from falkor_torch.storage import blobs
from falkor_torch.tensors import ranks as links
from falkor_torch.tensors.sharded import ShardedTensor
from tests.services.parties import write_model
from tests.sharded.models import assert_near, plain_mean, sharded_net, train, whole_net

RANK = int(os.environ["RANK"])
SMALL = {"width": 5}
BARE = {"width": 5, "buffers": False}
SERVERS = [ft.Identity.generate() for _ in range(2)]


def gathered(state, first=0, group=None):
    """The oracle: torch's own gathering, and the first rank's buffers."""
    whole = {}
    for name, tensor in state.items():
        if isinstance(tensor, DTensor):
            whole[name] = tensor.full_tensor().clone()
        else:
            whole[name] = tensor.clone()
            dist.broadcast(whole[name], first, group)
    return whole


@contextlib.contextmanager
def only_by_range():
    """The net's largest entry has more than two sections."""
    gather = ShardedTensor.gather

    def bounded(self, start, stop, **options):
        assert stop - start <= SECTION_WORDS
        return gather(self, start, stop, **options)

    with (
        mock.patch.object(ShardedTensor, "gather", bounded),
        mock.patch.object(DTensor, "redistribute", side_effect=AssertionError),
        mock.patch.object(blobs, "IN_MEMORY_BYTES", 2**16),
    ):
        yield


def job_of(state, **options):
    return ft.Job(state, [each.public for each in SERVERS], min_clients=2, **options)


def mean_of(round_, *uploads):
    """Every rank has servers of its own."""
    job, funnel = round_.job, ft.Funnel(round_)
    servers = [ft.Server(job, identity) for identity in SERVERS]
    for client, upload in uploads:
        for server, enrolment in zip(servers, client.enrolments(), strict=True):
            server.enrol(enrolment)
        funnel.add(upload)
    total = funnel.close()
    return ft.reconstruct(job, total, [server.share(total.cohort) for server in servers]).mean


def any_range_is_read_and_loaded():
    forms = [(LINE, [Shard(0)]), (LINE, [Replicate()]), (LINE, [Shard(1)])]
    forms += [(GRID, [Replicate(), Shard(0)]), (GRID, [Shard(0), Shard(0)])]
    forms += [(DeviceMesh("cpu", [[2, 3], [0, 1]]), [Replicate(), Shard(0)])]
    values = torch.arange(1, 16).view(5, 3)
    cases = [(values.float(), *form) for form in forms]
    cases += [(values[:rows], LINE, [Shard(0)]) for rows in (0, 1, 3)]
    cases += [(values.t(), LINE, [Shard(0)]), (torch.tensor(2.5), GRID, [Replicate()] * 2)]
    for dtype in (torch.bfloat16, torch.bool, torch.int16, torch.complex64, torch.float8_e5m2):
        cases.append((values.to(dtype), LINE, [Shard(0)]))
    for whole, mesh, placements in cases:
        tensor, flat = distribute_tensor(whole, mesh, placements, src_data_rank=None), whole.ravel()
        n, source = whole.numel(), readable("w", tensor)
        for start, stop in ((0, n), (0, 0), (n // 3, n // 2), (n // 2, n)):
            assert wire.bytes_of(source.read(start, stop)) == wire.bytes_of(flat[start:stop])
        for in_memory in (0, 2**20):
            blank = distribute_tensor(torch.zeros_like(whole), mesh, placements, src_data_rank=None)
            with mock.patch.object(blobs, "IN_MEMORY_BYTES", in_memory):
                blank.copy_(write_model({"w": whole}).state_dict()["w"])
            assert wire.bytes_of(blank.to_local()) == wire.bytes_of(tensor.to_local())
    summands = DTensor.from_local(torch.tensor([1.0, RANK]), LINE, [Partial()])
    assert readable("w", summands).read(0, 2).tolist() == [4, 6]


def the_roles_take_a_sharded_model():
    net, other = sharded_net(LINE), whole_net(1).state_dict()
    train(net, 0)
    start = gathered(net.state_dict())
    with only_by_range():
        job = job_of(net.state_dict())
        round_ = job.round(0, model=net.state_dict())
    assert job.layout == job_of(other).layout
    assert round_.digest == job.round(0, model=start).digest
    train(net, 1)
    first, second = ft.Client(job), ft.Client(job)
    with only_by_range():
        chunked = first.begin(round_, net.state_dict(), 3)
        words = torch.cat([chunked.chunk(index) for index in range(3)])
    upload = ft.Upload(round_.id, first.id, chunked.nonce, words)
    expected = plain_mean((gathered(net.state_dict()), 3), (other, 1))
    assert_near(mean_of(round_, (first, upload), (second, second.mask(round_, other))), expected)
    round_ = job.round(1)
    uploads = (first, first.mask(round_, net.state_dict(), 3)), (second, second.mask(round_, other))
    assert_near(mean_of(round_, *uploads), expected)


def one_ranks_fault_is_raised_on_all():
    def nan(state):
        state["body.1.weight"].to_local()[0, 0] = torch.nan

    def freed(state):
        state["body.1.weight"].to_local().untyped_storage().resize_(0)

    faults = {
        "'body.1.weight' holds nan": nan,
        "'body.1.weight' has been freed": freed,
        "only one has 'body.0.bias'": lambda state: state.pop("body.0.bias"),
    }
    for message, spoil in faults.items():
        state = sharded_net(LINE, **SMALL).state_dict()
        job, federation = job_of(state), ft.LocalFederation(state, 2, min_clients=2)
        if RANK == 2:
            spoil(state)
        for call in (ft.Client(job).mask, ft.Client(job).begin):
            with pytest.raises(ft.EncodingError, match=message):
                call(job.round(0), state)
        with pytest.raises(ft.EncodingError, match=f"client 0: .*{message}"):
            federation.aggregate([(0, state, 1)])

    state = sharded_net(LINE, **SMALL).state_dict()
    state["norm.running_mean"][0] = torch.nan if RANK else 0  # only the first rank's counts
    ft.Client(job).mask(job.round(0), state)
    with pytest.raises(ft.ProtocolError, match="out of step"):
        readable("w", state["body.1.weight"]).read(0, 1 + RANK)
    lopsided = DTensor.from_local(torch.ones(RANK), LINE, [Shard(0)], shape=(6,), stride=(1,))
    with pytest.raises(ft.EncodingError, match="placements do not give"):
        job.round(0, model={"w": lopsided})


def a_local_federation_under_hsdp():
    net, sent, refused = sharded_net(GRID), [], []
    federation = ft.LocalFederation(net.state_dict(), 3, min_clients=2)
    updates = []
    for index in range(3):
        train(net, index)
        updates.append((index, copy.deepcopy(net.state_dict()), index + 1))
        sent.append((gathered(net.state_dict()), index + 1))
    updates[1][1]["body.1.weight"].to_local()[-1, -1] = torch.inf if RANK % 2 else 0
    with only_by_range():
        result = federation.aggregate(
            updates, model=net.state_dict(), on_error=lambda index, _: refused.append(index)
        )
        net.load_state_dict(result.mean)
    assert (refused, result.clients, result.weight) == ([1], 2, 4)
    assert_near(gathered(net.state_dict(), first=3), plain_mean(sent[0], sent[2]))
    with pytest.raises(ft.ProtocolError):
        federation.aggregate(updates[:1])


def all_ranks_get_the_same_noise():
    net = sharded_net(GRID, **BARE)
    privacy = ft.Privacy(clip_norm=0.5, noise_multiplier=1e-3, rounds=1)
    options = {"min_clients": 2, "updates": "models"}
    federation = ft.LocalFederation(net.state_dict(), 2, privacy=privacy, **options)
    federation = pickle.loads(pickle.dumps(federation))
    start, update = gathered(net.state_dict()), sharded_net(GRID, 1, **BARE).state_dict()
    updates = [(index, update, 1) for index in range(2)]
    net.load_state_dict(federation.aggregate(updates, model=net.state_dict()).mean)
    change = {name: tensor - start[name] for name, tensor in gathered(update).items()}
    factor = 0.5 / torch.cat([each.ravel() for each in change.values()]).norm()
    mean = gathered(net.state_dict())
    assert_near(mean, {name: start[name] + factor * change[name] for name in start}, 0.005)
    assert_near(mean, gathered(mean), 0)  # as the first rank has it
    with pytest.raises(ft.BudgetError):
        federation.aggregate(updates, model=net.state_dict())

    steps = []
    for model, each in (
        (start, gathered(update)),
        (sharded_net(GRID, **BARE).state_dict(), update),
    ):
        federation = ft.LocalFederation(model, 2, release=mpc.FedAvg(), **options)
        steps.append(federation.aggregate([(0, each, 1), (1, each, 1)], model=model).step)
    assert_near(gathered(steps[1]), steps[0])


def beside_tensor_parallelism():
    """One layer gets strided shards on all ranks, and the rest lies on a part of the mesh."""
    nets = [whole_net(seed, width=4) for seed in range(2)]
    wholes = [copy.deepcopy(net.state_dict()) for net in nets]
    for net in nets:
        parallelize_module(net.body[0], GRID["inner"], ColwiseParallel())
        fully_shard(net, mesh=GRID["outer"])
    federation = ft.LocalFederation(nets[0].state_dict(), 2, min_clients=2)
    result = federation.aggregate((i, net.state_dict(), 1) for i, net in enumerate(nets))
    nets[0].load_state_dict(result.mean)
    assert_near(gathered(nets[0].state_dict()), plain_mean(*((each, 1) for each in wholes)))
    nets[0].load_state_dict(write_model(wholes[1]).state_dict())
    assert_near(gathered(nets[0].state_dict()), wholes[1], 0)


def a_received_model_mixes_with_dtensors():
    whole, state = whole_net(1, **BARE).state_dict(), sharded_net(LINE, **BARE).state_dict()
    received = write_model(whole).state_dict()
    change = gathered({name: received[name] - tensor for name, tensor in state.items()})
    assert_near(change, {name: whole[name] - each for name, each in gathered(state).items()}, 0)


def waiting_ranks_hear_from_the_first():
    ranks = links.Ranks((0, 1, 2, 3))
    ranks.agree("connect")

    def wait(_):
        while len(beats) < 3:
            time.sleep(0.05)
        return "done"

    beats, broadcast = [], ranks.broadcast
    with (
        mock.patch("falkor_torch.aggregation.first_rank._HEARTBEAT_SECONDS", 0.01),
        mock.patch.object(ranks, "broadcast", lambda *given: beats.append(broadcast(*given))),
    ):
        assert on_first_rank(ranks, "wait", wait, None) == (None if RANK else "done")
    assert len(beats) > 3  # each starts the timeout anew
    with pytest.raises(ft.ProtocolError if RANK else KeyError) as raised:
        on_first_rank(ranks, "fail", lambda _: {}["a secret"], None)
    assert ("a secret" in str(raised.value)) == (RANK == 0)


def the_first_rank_dies():
    ranks = links.Ranks.of(range(4))
    for _ in range(2):
        with pytest.raises(ft.ProtocolError, match="has died"):
            on_first_rank(
                ranks, "die", lambda _: os.write(1, b"the_first_rank_dies\n") and os._exit(0), None
            )


class Deployment:
    """The files that the test has written for one of its clusters."""

    def __init__(self, name):
        self.folder = Path(os.environ["CLUSTERS"], name)
        self.root = (self.folder / "address").read_text()

    def coordinator(self, **options):
        return Coordinator(self.folder / "job", self.folder / "root.key", self.root, **options)

    def client(self, index, **options):
        return RemoteClient(self.folder / "job", self.folder / f"{index}.key", self.root, **options)

    def submit_alone(self, update, weight=1):
        """As the second client, which only one rank is."""
        if RANK == 1:
            client = self.client(1)
            assert client.submit(client.next_round(timeout=600), update, weight)


@contextlib.contextmanager
def counting_uploads():
    paths, complete = [], Sending.complete

    async def counted(self, policy):
        paths.append(self._path)
        await complete(self, policy)

    with mock.patch.object(Sending, "complete", counted):
        yield paths


@contextlib.contextmanager
def breaking_once():
    """The first long transfer is cut off in the middle, and has to read some ranges again."""
    pieces, cuts = Sending._from, []

    async def broken(self, offset):
        async for piece in pieces(self, offset):
            offset += len(piece)
            if not cuts and offset > self._size / 2:
                cuts.append(offset)
                raise ft.NetworkError("cut off")
            yield piece

    with mock.patch.object(Sending, "_from", broken):
        yield cuts


def the_documented_loops():
    """Ranks 0 and 1 are the coordinator, and ranks 2 and 3 a client."""
    deployment, mesh, other = Deployment("large"), GRID["inner"], whole_net(1).state_dict()
    net, first, states = sharded_net(mesh, RANK // 2), RANK // 2 * 2, []

    def note():
        with mock.patch.object(DTensor, "redistribute", redistribute):
            states.append(gathered(net.state_dict(), first, mesh.get_group()))

    redistribute = DTensor.redistribute
    with only_by_range(), counting_uploads() as uploads, breaking_once() as cuts:
        if RANK < 2:
            coordinator = deployment.coordinator()
            coordinator.wait_for(clients=2, timeout=600)
            for _ in range(2):
                note()
                result = coordinator.run_round(net.state_dict(), deadline=600)
                net.load_state_dict(result.mean)
                note()
                assert (result.clients, result.weight) == (2, 4)
            coordinator.finish()
        else:
            client = deployment.client(0)
            for round_ in client.rounds():
                net.load_state_dict(round_.model)
                note()
                train(net, round_.number)
                note()
                assert client.submit(round_, net.state_dict(), weight=3)
    assert (len(uploads), len(cuts)) == ((2, 1) if first == RANK else (0, 0))
    everyones = [None] * 4
    dist.all_gather_object(everyones, states if RANK in (1, 3) else None)
    coordinators, clients = everyones[1], everyones[3]
    for start in (0, 2):
        assert_near(clients[start], coordinators[start], 0)
        assert_near(coordinators[start + 1], plain_mean((clients[start + 1], 3), (other, 1)))


def with_a_group_one_rank_talks():
    deployment, net = Deployment("small"), sharded_net(LINE, **SMALL)
    start, other = whole_net(2, **SMALL).state_dict(), whole_net(1, **SMALL).state_dict()
    coordinator = deployment.coordinator(group=dist.group.WORLD)
    client = deployment.client(0, group=dist.group.WORLD)
    if RANK:
        client._block = coordinator._block = mock.Mock(side_effect=AssertionError)
    client.join()
    with pytest.raises(ft.NetworkError, match="still waiting"):
        client.next_round(timeout=0)
    assert len(coordinator.enrolled()) == 2
    number = coordinator.open_round(start, deadline=600)
    with pytest.raises(ft.ProtocolError):
        coordinator.open_round(net.state_dict(), deadline=600)
    round_ = client.next_round()
    assert round_.number == number == coordinator.status().number
    net.load_state_dict(round_.model)
    assert_near(gathered(net.state_dict(), first=3), start, 0)
    train(net, 0)
    spoilt = copy.deepcopy(net.state_dict())
    spoilt["body.1.weight"].to_local()[0, 0] = torch.nan if RANK == 3 else 0
    with pytest.raises(ft.EncodingError, match="holds nan"):
        client.submit(round_, spoilt)
    assert client.submit(round_, net.state_dict(), 3 + RANK)
    deployment.submit_alone(other)
    expected = plain_mean((gathered(net.state_dict()), 3), (other, 1))
    assert_near(client.result(round_).mean, expected)

    full_disk = ft.StoreError("cannot write") if RANK == 2 else blobs.scratch
    with (
        mock.patch("falkor_torch.services.party_ranks.scratch", side_effect=full_disk),
        pytest.raises(ft.StoreError, match="cannot write"),
    ):
        coordinator.result()
    assert_near(coordinator.result().mean, expected)


def ranks_that_disagree_send_nothing():
    deployment, state = Deployment("small"), sharded_net(LINE, **SMALL).state_dict()
    coordinator = deployment.coordinator()
    coordinator.open_round(state, deadline=600)
    mixed, late = deployment.client(RANK % 2), deployment.client(0)
    with pytest.raises(ft.ProtocolError, match="one identity"):
        mixed.submit(mixed.next_round(), state)
    early_round = late.next_round() if RANK else None
    assert coordinator.status().clients == 0
    coordinator.cancel_round()
    coordinator.open_round(state, deadline=600)
    with pytest.raises(ft.ProtocolError, match="group="):
        late.submit(early_round or late.next_round(), state)
    assert coordinator.status().clients == 0

    if RANK < 2:  # with plain tensors, each rank is a client of its own
        own = deployment.client(RANK)
        assert own.submit(own.next_round(), whole_net(**SMALL).state_dict())
    assert coordinator.result().clients == 2


def privacy_counts_once():
    deployment, net = Deployment("private"), sharded_net(LINE, 1, **BARE)
    coordinator, client = deployment.coordinator(group=dist.group.WORLD), deployment.client(0)
    start = whole_net(**BARE).state_dict()

    def skip():
        for _ in client.rounds():
            break

    def submit():
        assert client.submit(client.next_round(), net.state_dict())

    def skip_on_one_rank(rank):
        for round_ in client.rounds():
            if rank != RANK:
                assert client.submit(round_, net.state_dict())
            break

    def diverge():
        state = copy.deepcopy(net.state_dict())
        state["body.1.weight"].to_local()[0, 0] = torch.nan if RANK == 2 else 0
        assert client.submit(client.next_round(), state)

    def skip_unaware():
        client.next_round()
        dist.barrier()
        client._send_what_is_owed()
        dist.barrier()

    turns = [skip_unaware, submit, skip, diverge]
    turns += [lambda: skip_on_one_rank(0), lambda: skip_on_one_rank(2)]
    for spent, turn in enumerate(turns, 1):
        coordinator.open_round(start, deadline=600)
        with counting_uploads() as uploads:
            turn()
        assert turn is skip_unaware or len(uploads) == (RANK == 0)
        deployment.submit_alone(start)
        result = coordinator.result()
        assert result.clients == 2
        mean = plain_mean((start, 1), (gathered(net.state_dict()) if turn is submit else start, 1))
        assert_near(result.mean, mean, 0.005)
        account = deployment.folder / f"{client.identity.id.hex()}.spent"
        assert len(SpentRounds.from_bytes(account.read_bytes()).rounds) == spent


if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    LINE = init_device_mesh("cpu", (4,))
    GRID = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    for name in sys.argv[1:]:
        globals()[name]()
        if RANK == 0:
            os.write(1, f"{name}\n".encode())
    dist.destroy_process_group()  # or gloo's threads may abort the exit
