"""What the tests of protocols share."""

import pytest
import torch

from falkor_torch.schemes import Setting
from falkor_torch.simulator import PROTOCOLS

FORMS = [
    pytest.param(name, active, id=name + "-active" * active)
    for name, protocol in PROTOCOLS.items()
    for active in (False, True)[: 1 + protocol.has_active_form]
]


def signed_inputs(name, clients, length):
    """Random over the protocol's whole range, with the largest sum of each sign in front."""
    bound = PROTOCOLS[name](Setting(clients, length)).input_bound
    inputs = torch.randint(-bound, bound + 1, (clients, length))
    inputs[:, :2] = torch.tensor([bound, -bound])[:length]
    return inputs


def check_sum(result, inputs, tolerance=0):
    columns = zip(*inputs[result.clients].tolist(), strict=True)
    assert result.sum.dtype == torch.int64
    for found, column in zip(result.sum.tolist(), columns, strict=True):
        assert abs(found - sum(column)) <= tolerance
