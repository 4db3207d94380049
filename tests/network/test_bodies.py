import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from falkor_torch.network.bodies import MemoryBudget, Pace
from falkor_torch.network.refusals import TooSlowError


async def trickle(sharers):
    async with Pace(1, 1000, lambda: sharers) as pace:
        for _ in range(15):
            await asyncio.sleep(0.1)
            pace.moved(10)
    return "arrived"


def test_a_body_gets_the_time_for_a_whole_record_at_its_part_of_the_rate():
    async def one_record(sharers):
        async with Pace(0.01, 2**14 * 100, lambda: sharers, lump=2**14) as pace:
            await asyncio.sleep(0.5)
            pace.moved(2**14)

    asyncio.run(one_record(sharers=10_000))
    with pytest.raises(TooSlowError):
        asyncio.run(one_record(sharers=1))


def test_a_body_need_reach_only_its_part_of_the_rate():
    assert asyncio.run(trickle(sharers=100)) == "arrived"
    with pytest.raises(TooSlowError, match="under 1 kB/s"):
        asyncio.run(trickle(sharers=1))


@given(st.lists(st.tuples(st.integers(1, 12), st.integers(0, 5), st.none() | st.integers(0, 9))))
def test_a_budget_is_kept_and_comes_back_whole(bodies):
    budget = MemoryBudget(10)

    async def turns(count):
        for _ in range(count):
            await asyncio.sleep(0)

    async def hold(size, duration):
        await budget.take(size)
        try:
            assert budget.in_use <= max(10, size)
            await turns(duration)
        finally:
            budget.give(size)

    async def call(size, duration, patience):
        task = asyncio.create_task(hold(size, duration))
        if patience is not None:
            await turns(patience)
            task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() or task.result() is None

    async def crowd():
        await asyncio.gather(*(call(*body) for body in bodies))

    asyncio.run(crowd())
    assert budget.in_use == 0
