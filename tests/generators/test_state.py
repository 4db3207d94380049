"""Seeds, state, copies and forks."""

import copy
import io
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

import falkor_torch as ft
from falkor_torch import ops
from tests.tools import in_a_fork, python

KEY = bytes(range(32))
REPEATING = [lambda: ft.secure_generator(KEY), lambda: ft.seeded_generator(7)]
COPIES = [
    copy.copy,
    copy.deepcopy,
    torch.Generator.clone_state,
    lambda generator: pickle.loads(pickle.dumps(generator)),
]


def sent(generator):
    """As multiprocessing hands it to another process."""
    return pickle.loads(ForkingPickler.dumps(generator))


def draw(generator, n=2):
    return tuple(torch.empty(n, dtype=torch.int64).random_(generator=generator)[-2:].tolist())


def test_they_are_real_generators():
    for generator in (ft.secure_generator(), *(make() for make in REPEATING)):
        assert type(generator) is torch.Generator


def test_the_system_generator_never_repeats():
    generator = ft.secure_generator()
    drawn = [draw(generator.set_state(generator.get_state())) for _ in range(100)]
    drawn += [draw(make_copy(generator)) for make_copy in (*COPIES, sent)]
    with ThreadPoolExecutor(4) as pool:
        drawn += pool.map(draw, [generator] * 200)
    for _ in range(5):
        drawn += [draw(generator), in_a_fork(lambda: draw(generator)), draw(generator)]
    assert len(set(drawn)) == len(drawn)


def test_the_system_generators_state_holds_no_secret():
    generator = ft.secure_generator()
    draw(generator)
    state = bytes(generator.get_state().tolist())
    assert state[:16] + state[24:] == b"FLKR\x09\x00\x01\x00" + bytes(48)  # all but the tag
    assert all(ops.is_ours(make_copy(generator)) for make_copy in COPIES)


def test_the_system_generator_takes_only_its_own_current_state():
    generator = ft.secure_generator()
    state = generator.get_state()
    assert torch.equal(generator.set_state(state).get_state(), state)
    refused = partial(pytest.raises, RuntimeError, match=r"use secure_generator\(key\)")
    for other in (ft.secure_generator(), *(make_copy(generator) for make_copy in (*COPIES, sent))):
        with refused():
            other.set_state(state)
    with refused():
        in_a_fork(lambda: generator.set_state(state))
    assert in_a_fork(lambda: draw(generator.set_state(generator.get_state()))) != draw(generator)
    with refused():
        generator.set_state(state)


def test_a_system_generator_with_no_tag_is_restored_but_not_followed():
    state = b"FLKR\x09\x00\x01\x00" + bytes(56)
    generator = ops.restore_generator(state)
    assert draw(generator) != draw(ops.restore_generator(state))
    with pytest.raises(RuntimeError, match="earlier state"):
        generator.set_state(torch.tensor(list(state), dtype=torch.uint8))


@pytest.mark.parametrize("make", REPEATING)
@pytest.mark.parametrize("make_copy", COPIES)
def test_a_copy_continues_the_stream(make, make_copy):
    generator = make()
    first, twin, state = draw(generator), make_copy(generator), generator.get_state()
    assert first != draw(generator) == draw(twin) == draw(make().set_state(state))


def test_a_checkpoint_loads_with_torchs_defaults():
    generator, file = ft.secure_generator(KEY), io.BytesIO()
    torch.save({"generator": generator}, file)
    assert draw(torch.load(io.BytesIO(file.getvalue()))["generator"]) == draw(generator)


def test_a_state_is_real_under_a_fake_tensor_mode():
    generator = ft.secure_generator(KEY)
    with FakeTensorMode():
        state = generator.get_state()
    assert torch.equal(state, generator.get_state())


def test_a_pickle_opens_in_a_process_that_has_imported_nothing():
    generator = ft.secure_generator(KEY)
    program = f"""
import pickle, torch
print(torch.randint(2**62, (), generator=pickle.loads({pickle.dumps(generator)})).item())
"""
    assert int(python("-c", program).stdout) == torch.randint(2**62, (), generator=generator)


@pytest.mark.parametrize("make_copy", [*COPIES, sent])
def test_torchs_own_generators_still_copy(make_copy):
    generator = torch.Generator().manual_seed(3)
    assert draw(make_copy(generator)) == draw(generator)


def test_a_keyed_generator_refuses_to_repeat_its_parent():
    generator = ft.secure_generator(KEY)
    for use in (draw, sent, *COPIES):
        with pytest.raises(RuntimeError, match="came from another process"):
            in_a_fork(lambda use=use: use(generator))
        with pytest.raises(RuntimeError, match="came from another process"):
            use(sent(generator))
    assert KEY not in bytes(ForkingPickler.dumps(generator))
    assert draw(sent(generator).set_state(generator.get_state())) == draw(copy.copy(generator))
    assert in_a_fork(lambda: draw(ft.secure_generator(KEY))) == draw(generator)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_worker_draws_from_any_generator_but_a_keyed_one(method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        with pytest.raises(RuntimeError, match="came from another process"):
            pool.apply(draw, [ft.secure_generator(KEY)])
        assert pool.apply(draw, [ft.seeded_generator(7)]) == draw(ft.seeded_generator(7))
        assert len(set(pool.map(draw, [ft.secure_generator()] * 4))) == 4


MADE_ON_IMPORT = ft.secure_generator(KEY)


class Draws(torch.utils.data.MapDataPipe):
    """torch pickles a DataPipe's attributes itself."""

    def __init__(self):
        self.generator = ft.secure_generator(KEY)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return draw(self.generator if index else MADE_ON_IMPORT)


@pytest.mark.parametrize("index", [0, 1], ids=["global", "attribute"])
def test_a_spawned_loader_does_not_repeat_a_keyed_generator(index):
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "sampler": [index]}
    with pytest.raises(RuntimeError, match="came from another process"):
        list(torch.utils.data.DataLoader(Draws(), **options))


def test_a_seeded_generator_continues_in_a_fork_after_threads_have_run(threads):
    generator = ft.seeded_generator(1)
    draw(generator, 10**6)
    assert in_a_fork(lambda: draw(generator, 10**6)) == draw(generator, 10**6)


def test_all_64_bits_of_a_seed_count():
    seeds = [0, *(2**bit for bit in range(64)), 2**32 + 1, 2**64 - 1]
    generators = [ft.seeded_generator(seed) for seed in seeds]
    assert [generator.initial_seed() for generator in generators] == seeds
    assert len(set(map(draw, generators))) == len(seeds)
    assert draw(generators[0].manual_seed(-1)) == draw(ft.seeded_generator(2**64 - 1))
    fresh = generators[0].seed()
    assert draw(generators[0]) == draw(ft.seeded_generator(fresh))


@pytest.mark.parametrize("key", [None, KEY])
def test_a_secure_generator_has_no_seed(key):
    generator = ft.secure_generator(key)
    for call in (lambda: generator.manual_seed(1), generator.initial_seed, generator.seed):
        with pytest.raises(RuntimeError, match="has no seed"):
            call()


def test_a_state_cannot_change_a_generators_kind():
    generators = [ft.secure_generator(), *(make() for make in REPEATING), torch.Generator()]
    for source in generators:
        for target in generators:
            if source is not target:
                with pytest.raises(RuntimeError):
                    target.set_state(source.get_state())


def test_the_last_call_number_does_not_wrap():
    generator = ft.secure_generator(KEY)
    generator.set_offset(2**64 - 1)
    with pytest.raises(RuntimeError, match="used up"):
        draw(generator)


@given(st.integers(0, 70), st.binary(max_size=8), st.integers(1, 80) | st.just(64))
def test_an_edited_state_is_refused_or_restored_as_it_is(place, patch, size):
    state = bytearray(ft.secure_generator(KEY).get_state().tolist()) + bytes(16)
    state[place : place + len(patch)] = patch
    try:
        restored = ops.restore_generator(bytes(state[:size]))
    except ft.ArgumentError as error:
        assert "state" in str(error)  # noqa: PT017
    else:
        assert bytes(restored.get_state().tolist()) == state[:size]
