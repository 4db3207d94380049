"""Clients for the tests, and raw requests by the standard library's own HTTP client."""

import contextlib
import http.client
import resource
import time

import numpy as np
import torch

import falkor_torch as ft
from falkor_torch import ops
from falkor_torch.aggregation.ticket_slot import RuntimeTicketSlot
from falkor_torch.network import trust
from falkor_torch.network.transfers import Receiving
from falkor_torch.services.funnel.events import Counted
from falkor_torch.services.funnel.state import FunnelState
from falkor_torch.services.funnel.store import FunnelStore
from falkor_torch.services.messages import Plan
from falkor_torch.services.stage import Staged
from falkor_torch.services.tensor_files import FileBytes, ModelHead, TensorFile, digest_of
from falkor_torch.storage.blobs import scratch
from tests import oracle

MODEL = {"w": torch.zeros(20_000), "steps": torch.tensor(0)}  # past the size of a small body
LEAVES = {"left": "root", "right": "root"}
PATIENCE = 4  # several heartbeats, so that a busy host makes no living funnel look dead
LEAF = {"leaf": "root"}
CHAIN = {"inner": "root", "leaf": "inner"}


def update(index):
    return {"w": torch.linspace(-1, 1, 20_000) * (index + 1), "steps": torch.tensor(12 * index)}


def take_part(clients, indices):
    for index in indices:
        assert clients[index].submit(
            clients[index].next_round(timeout=60), update(index), index + 1
        )


def assert_mean_of(result, indices):
    weight = sum(index + 1 for index in indices)
    assert (result.clients, result.weight) == (len(indices), weight)
    expected = sum((index + 1) * update(index)["w"].double() for index in indices) / weight
    torch.testing.assert_close(result.mean["w"], expected.float(), rtol=0, atol=1e-6)


def leaves_of(cluster, clients):
    """Return the name of each client's leaf in the open round."""
    names = {identity.id: name for name, identity in cluster.identities.items()}
    fresh = (cluster.client(index) for index in range(len(clients)))
    return [names[client.next_round(timeout=30)._leaf.id] for client in fresh]


def dealt_to(cluster, leaves):
    """Return the clients of each leaf, in a round that admits all."""
    clients = cluster.client_identities
    order = sorted(range(len(clients)), key=lambda index: clients[index].id)
    names = sorted(leaves, key=lambda name: cluster.identities[name].id)
    return {name: order[place :: len(names)] for place, name in enumerate(names)}


def leave_room(cluster, name, size=resource.RLIM_INFINITY):
    """Let a service write no file past `size`, as on a full disk."""
    limits = (size, resource.RLIM_INFINITY)
    resource.prlimit(cluster.processes[name].pid, resource.RLIMIT_FSIZE, limits)


def lose_ticket(cluster, name):
    """As a reboot of a server's machine would."""
    RuntimeTicketSlot(cluster.job.digest, cluster.identities[name].id)._path.unlink()


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 0x20
    path.write_bytes(data)


def alter_replies(monkeypatch, ending):
    """Change the last byte of what this process gets from a path."""
    attempt = Receiving.attempt

    async def altered(self):
        blob = await attempt(self)
        if self._path.endswith(ending):
            blob.view()[-1] ^= 1
        return blob

    monkeypatch.setattr(Receiving, "attempt", altered)


def eventually(condition, seconds=60):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.02)


def write_model(model):
    data = FileBytes.of_model(model)
    data.write_to(blob := scratch(data.size))
    return TensorFile.open(ModelHead, blob)


def upload_of(cluster, index, number=0, model=MODEL):
    """For the root's latest round, or one that differs from it in these."""
    plan = cluster.plan() if cluster.processes else Plan(tickets=[bytes(16)] * 2)
    terms = {"number": number, "context": digest_of(FileBytes.of_model(model))}
    round_ = plan.model_copy(update=terms).round_of(cluster.job, model)
    client = ft.Client(cluster.job, cluster.client_identities[index])
    return client.mask(round_, update(index), index + 1)


def path_of(upload, offset=0):
    query = f"round={upload.round.digest.hex()}&offset={offset}"
    return f"/v1/rounds/{upload.round.number}/uploads/{upload.nonce.hex()}?{query}"


def body_of(upload):
    words = upload.words.numpy()
    return words.tobytes() + np.array(oracle.checksums(words), np.int64).tobytes()


@contextlib.contextmanager
def opened(folder, job, me):
    """Give a funnel's store, and the state of a root that starts on it."""
    with contextlib.closing(FunnelStore(folder, job, me)) as store:
        yield store, FunnelState(job, me, store.history, is_root=True, patience=1, clock=time.time)


def staged(store, upload):
    """Return the event that counts an upload, with its file in the store."""
    path = store.uploads / f"{upload.client.hex()}-{upload.nonce.hex()}"
    path.write_bytes(body_of(upload))
    return Counted(None, upload.client + upload.nonce, Staged(path, ops.fold(upload.words)))


def total_of(store, state):
    return ft.MaskedSum(state.cohort(), store.sum().read(state.job.codec.whole))


def begin(cluster, name, caller, method, path, size, realm=None, **headers):
    """Send a request's head, and return the connection."""
    peer = cluster.identities[name].public
    connection = http.client.HTTPSConnection(
        cluster.addresses[name], context=trust.calling_context(peer), timeout=30
    )
    connection.putrequest(method, path)
    if caller is not None:
        realm = realm or cluster.job.digest
        headers["Authorization"] = trust.authorize(caller, realm, peer.id, method, path)
    for header, value in {"Content-Length": size, **headers}.items():
        connection.putheader(header, value)
    connection.endheaders()
    return connection


def answer(connection):
    response = connection.getresponse()
    try:
        return response.status, response.read().decode(errors="replace")
    finally:
        connection.close()


def ask(cluster, name, caller, method, path, body=b"", **options):
    connection = begin(cluster, name, caller, method, path, len(body), **options)
    connection.send(body)
    return answer(connection)


def send(cluster, index, upload, name="root"):
    caller = cluster.client_identities[index]
    return ask(cluster, name, caller, "PUT", path_of(upload), body_of(upload))
