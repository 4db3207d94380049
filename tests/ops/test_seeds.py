import numpy as np
import pytest

from falkor_torch.errors import ArgumentError
from falkor_torch.ops.seeds import expand
from tests import oracle


@pytest.mark.parametrize("count", [0, 1, 3])
@pytest.mark.parametrize("offset", [0, 7])
def test_seeds_are_keys_of_streams_that_start_at_zero(rng, count, offset):
    seeds = [rng.bytes(32) for _ in range(count)]
    expected = oracle.mask_sum(seeds, [bytes(16)] * count, 101, offset)
    np.testing.assert_array_equal(expand(seeds, 101, offset=offset), expected)


def test_each_seed_has_its_size():
    with pytest.raises(ArgumentError, match="a seed must have 32 bytes"):
        expand([bytes(31), bytes(33)], 5)
