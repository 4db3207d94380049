"""Models that are the same wherever they are made, whole or sharded."""

import torch
from torch import nn

WIDTH = 1031  # a prime, so no number of ranks cuts it evenly


class Net(nn.Module):
    """With 3 rows or 1 in some entries, so that of four ranks some hold nothing."""

    def __init__(self, width, buffers=True):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, width), nn.Linear(width, 2 * width + 1))
        self.norm = nn.BatchNorm1d(2 * width + 1, track_running_stats=buffers)
        self.head = nn.Sequential(nn.Linear(2 * width + 1, 3), nn.Linear(3, 1))

    def forward(self, inputs):
        return self.head(self.norm(self.body(inputs)))


def whole_net(seed=0, width=WIDTH, buffers=True):
    """At the default width it has three sections."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return Net(width, buffers)


def sharded_net(mesh, *arguments, **options):
    from torch.distributed.fsdp import fully_shard

    net = whole_net(*arguments, **options)
    for module in (net.body, net):
        fully_shard(module, mesh=mesh)
    return net


def train(net, seed):
    """Each rank has its own data, and so its own BatchNorm statistics."""
    generator = torch.Generator().manual_seed(10 * seed + torch.distributed.get_rank())
    net(torch.randn(4, 3, generator=generator)).square().mean().backward()
    torch.optim.SGD(net.parameters(), lr=0.01).step()
    net.zero_grad()


def plain_mean(*weighted):
    total = sum(weight for _, weight in weighted)
    return {
        name: (sum(state[name].double() * weight for state, weight in weighted) / total)
        for name in weighted[0][0]
    }


def assert_near(state, expected, tolerance=1e-5):
    assert list(state) == list(expected)
    for name, tensor in state.items():
        allowed = tolerance if tensor.is_floating_point() else 0.5
        torch.testing.assert_close(tensor.double(), expected[name].double(), rtol=0, atol=allowed)
