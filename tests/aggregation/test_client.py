import hashlib

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

import falkor_torch as ft
from tests import oracle
from tests.aggregation.federation import Federation, sent, vector
from tests.inputs import every_dtype


def test_an_upload_is_what_the_protocol_page_says(threads):
    update = {**every_dtype(), "long": torch.randn(40_001)}
    job, seed = Federation(update, servers=3).job, bytes(range(32))
    tickets = [ft.Ticket(job.digest, 7, index, bytes([index]) * 16) for index in range(3)]
    round_ = job.round(
        7,
        b"context",
        model={"m": torch.tensor([1], dtype=torch.uint8)},
        tickets=tickets,
        config=b"lr",
    )
    upload = ft.Client(job, ft.Identity(seed)).mask(round_, update, weight=600)

    def integer(value):
        return value.to_bytes(8, "little")

    def blobs(*values):
        return b"".join(integer(len(value)) + value for value in values)

    job_digest = hashlib.sha256(b"falkor/v1/job" + job.to_bytes()).digest()
    layout = integer(1) + blobs(b"m", b"uint8") + integer(1) + integer(1) + blobs(b"{}")
    model_hash = hashlib.sha256(b"falkor/v2/model" + layout + b"\1").digest()
    fields = job_digest + integer(7) + blobs(b"context", b"training", model_hash, b"lr")
    fields += integer(3) + b"".join(integer(each.server) + each.value for each in tickets)
    digest = hashlib.sha256(b"falkor/v2/round" + fields).digest()
    purposes = [b"falkor/v1/secret" + job_digest + server.id for server in job.servers]
    secrets = [HKDF(hashes.SHA256(), 48, None, purpose).derive(seed) for purpose in purposes]
    masks = oracle.mask_sum(*oracle.derive_keys(secrets, [digest + upload.nonce] * 3), job.words)
    np.testing.assert_array_equal(upload.words, oracle.encode(update.values(), 600) + masks)


def test_a_mask_is_never_used_twice(federation):
    client, round_ = federation.clients[0], federation.job.round(0)
    restarted = ft.Client(federation.job, sent(client.identity))
    words = []
    for each in (client, client, restarted):
        torch.manual_seed(0)
        np.random.seed(0)
        words += each.mask(round_, federation.template).words.tolist()
    assert len(set(words)) == len(words)


def test_a_restarted_client_needs_no_new_enrolment(federation):
    federation.clients = [ft.Client(federation.job, sent(c.identity)) for c in federation.clients]
    assert federation.open(federation.total(federation.uploads())).clients == 4


def test_a_round_of_another_job_is_refused(federation):
    other = Federation(federation.template, encoding=ft.Encoding(20))
    with pytest.raises(ft.ProtocolError, match="the round is for job"):
        federation.clients[0].mask(other.job.round(0), federation.template)


@pytest.mark.parametrize("weight", [-1, 0.5, 600.0, float("nan"), "3", None, 2**62])
def test_bad_weights(federation, weight):
    with pytest.raises(ft.EncodingError, match="weight must be"):
        federation.clients[0].mask(federation.job.round(0), federation.template, weight)


def test_weights_may_be_numpy_or_torch_integers(federation):
    uploads = federation.uploads(weights=[np.int32(2), torch.tensor(3)])
    assert federation.open(federation.total(uploads)).weight == 5


@pytest.mark.parametrize(
    ("update", "weight", "message"),
    [
        (vector(1, -(2.0**36)), 1, r"'w' holds -68719476736.0.*±6.87195e\+10.*fraction_bits"),
        (vector(1, 2.0**20), 2**16, "weight 65,536 and max_clients 4"),
        (vector(2**60, 1, dtype=torch.int64), 1, f"'w' holds {2**60}"),
        (vector(2**64 - 1, 1, dtype=torch.uint64), 1, f"'w' holds {2**64 - 1}"),
        (vector(1, complex(0, float("nan")), dtype=torch.complex64), 1, "'w' holds nan"),
        (vector(1, float("nan"), dtype=torch.float8_e4m3fn), 1, "'w' holds nan"),
        (vector(1, float("inf")), 1, "'w' holds inf"),
    ],
)
def test_nothing_is_clipped(update, weight, message):
    update = {"fine": torch.ones(3), **update}
    federation = Federation(update)
    with pytest.raises(ft.EncodingError, match=message):
        federation.clients[0].mask(federation.job.round(0), update, weight)
