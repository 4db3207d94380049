import random
from dataclasses import replace

import numpy as np
import pytest
import torch

import falkor_torch as ft
from falkor_torch import crypto


def test_identities_ignore_every_seed():
    ids = set()
    for _ in range(2):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        ids.add(ft.Identity.generate().id)
    assert len(ids) == 2


def test_a_seal_opens_only_for_its_party_and_context():
    owner, other = ft.Identity.generate(), ft.Identity.generate()
    sealed = owner.public.seal(b"secret", b"context")
    assert len(sealed) == 1088 + 32 + len(b"secret") + 16  # ML-KEM-768, X25519 and the tag
    assert ft.Identity.from_bytes(owner.to_bytes()).unseal(sealed, b"context") == b"secret"
    for party, data, context in [
        (other, sealed, b"context"),
        (owner, sealed, b"other"),
        (owner, sealed[:100], b"context"),
    ]:
        with pytest.raises(ft.ProtocolError):
            party.unseal(data, context)


def test_signatures():
    identity = ft.Identity.generate()
    signature = identity.sign(b"message")
    assert crypto.verify(identity.signing_key, signature, b"message")
    assert not crypto.verify(identity.signing_key, signature, b"massage")
    assert not crypto.verify(ft.Identity.generate().signing_key, signature, b"message")


@pytest.mark.parametrize(
    "fault", [{"x25519_key": bytes(32)}, {"mlkem_key": b"\xff" * 1184}, {"signing_key": b"short"}]
)
def test_keys_are_checked_when_made(fault):
    with pytest.raises(ft.ArgumentError, match="public key is invalid"):
        replace(ft.Identity.generate().public, **fault)


def test_a_repr_shows_only_the_id():
    identity = ft.Identity.generate()
    assert repr(identity) == f"Identity({identity.id.hex()})"
