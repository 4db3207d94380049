"""Whatever works with torch's own generator works with ours, and fails the same way."""

import pytest
import torch
from torch.utils import data
from torch.utils._python_dispatch import TorchDispatchMode

import falkor_torch as ft
from tests.inputs import DAMAGES, FLOATS, INTEGERS, RANDOM_OPS

NAN, INF = float("nan"), float("inf")


def random_ops():
    for schema in torch._C._jit_get_all_schemas():
        name = ".".join(filter(None, [schema.name, schema.overload_name]))
        takes_one = any("Generator" in str(argument.type) for argument in schema.arguments)
        if takes_one and name.startswith("aten::") and torch._C._dispatch_has_kernel(name):
            yield pytest.param(schema, id=name)


def plausible_argument(schema, argument):
    named = {"from": 0, "low": 0, "to": 90, "high": 90, "n": 64, "num_samples": 8, "p": 0.5}
    named |= {"size": [8, 8], "training": True, "mean": 0.0, "std": 1.0, "lower": 0.1, "upper": 0.4}
    if str(argument.type) != "Tensor":
        return named.get(argument.name, argument.default_value)
    if argument.is_out:
        integers = "multinomial" in schema.name or "randperm" in schema.name
        dtype = torch.uint8 if argument.name == "out1" else torch.int64 if integers else None
        return torch.empty(0 if integers else (8, 8), dtype=dtype)
    if argument.name == "high":
        return torch.tensor(90)
    return torch.full(
        (8, 8), -1 if "rrelu" in schema.name else 9 if argument.name == "count" else 0.5
    ).float()


@pytest.mark.parametrize("schema", list(random_ops()))
def test_every_schema_with_a_generator_draws_from_it_once(schema):
    op = getattr(getattr(torch.ops.aten, schema.name[6:]), schema.overload_name or "default")

    def call(seed):
        generator = ft.seeded_generator(seed)
        arguments = {each.name: plausible_argument(schema, each) for each in schema.arguments}
        result = op(**{**arguments, "generator": generator})
        assert generator.get_offset() == 1
        return result[0] if isinstance(result, tuple) else result

    assert torch.equal(call(1), call(1))
    assert not torch.equal(call(1), call(2))


def has_our_kernel(schema):
    """Not the ops that need only a shape, or that torch runs on a copy that it makes first."""
    name = ".".join(filter(None, [schema.name, schema.overload_name]))
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, "CustomRNGKeyId")


@pytest.mark.parametrize("damage", DAMAGES)
def test_no_sampler_touches_freed_storage(g, damage):
    schemas = [each.values[0] for each in random_ops() if has_our_kernel(each.values[0])]
    assert len(schemas) > 25
    for schema in schemas:
        op = getattr(getattr(torch.ops.aten, schema.name[6:]), schema.overload_name or "default")
        for name in (each.name for each in schema.arguments if str(each.type) == "Tensor"):
            arguments = {each.name: plausible_argument(schema, each) for each in schema.arguments}
            arguments[name] = damage(arguments[name].new_ones(8, 8))
            with pytest.raises(RuntimeError, match="has been freed"):
                op(**{**arguments, "generator": g})
    with pytest.raises(RuntimeError, match="has been freed"):
        torch.randn(8, out=damage(torch.zeros(8)), generator=g)
    with pytest.raises(RuntimeError, match="has been freed"):
        g.set_state(damage(g.get_state()))
    assert g.get_offset() == 0


@pytest.mark.parametrize("name", RANDOM_OPS)
def test_a_dispatch_mode_in_between_changes_nothing(name):
    class PassOn(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **kwargs)

    expected = RANDOM_OPS[name](torch.zeros(4, 5), ft.seeded_generator(1))
    with PassOn():
        assert torch.equal(RANDOM_OPS[name](torch.zeros(4, 5), ft.seeded_generator(1)), expected)


def test_conjugate_views_are_filled_from_it(g):
    torch.zeros(4, dtype=torch.complex64).conj().normal_(generator=g)
    assert g.get_offset() == 1


def outcome(call, generator):
    try:
        result = call(generator)
    except (RuntimeError, ValueError, IndexError) as error:
        return error
    return result.dtype, result.shape


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", RANDOM_OPS)
def test_every_dtype_that_torch_takes(g, name):
    for dtype in [*FLOATS, *INTEGERS, torch.complex32]:

        def call(generator, dtype=dtype):
            return RANDOM_OPS[name](torch.zeros(4, 5).to(dtype), generator)

        theirs, ours = outcome(call, torch.Generator()), outcome(call, g)
        if isinstance(theirs, tuple):
            assert ours == theirs, dtype
        elif "float8" in str(dtype):
            assert isinstance(ours, Exception), dtype


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape or 3, dtype=dtype)


BAD_CALLS = [
    lambda g: ones().random_(5, 5, generator=g),
    lambda g: ones(dtype=torch.int8).random_(0, 300, generator=g),
    lambda g: ones(dtype=torch.int32).random_(-(2**63), None, generator=g),
    lambda g: ones().uniform_(2, 1, generator=g),
    lambda g: ones().uniform_(-3e38, 3e38, generator=g),
    lambda g: ones(dtype=torch.int64).uniform_(generator=g),
    lambda g: ones(1).expand(3).uniform_(generator=g),
    lambda g: ones(1).expand(3).normal_(generator=g),
    lambda g: ones().normal_(0, -1, generator=g),
    lambda g: ones(dtype=torch.int64).normal_(generator=g),
    lambda g: torch.normal(ones(), -ones(), generator=g),
    lambda g: torch.normal(ones(2), ones(3), generator=g),
    lambda g: ones().log_normal_(0, 0, generator=g),
    lambda g: ones().cauchy_(0, 0, generator=g),
    lambda g: ones().exponential_(0, generator=g),
    lambda g: ones(dtype=torch.int64).exponential_(generator=g),
    lambda g: ones().geometric_(1, generator=g),
    lambda g: ones().bernoulli_(1.5, generator=g),
    lambda g: torch.bernoulli(ones() * 2, generator=g),
    lambda g: torch.bernoulli(ones() * NAN, generator=g),
    lambda g: torch.bernoulli(ones(dtype=torch.int64), generator=g),
    lambda g: ones(2).bernoulli_(ones(3), generator=g),
    lambda g: torch.poisson(-ones(), g),
    lambda g: torch.poisson(ones() * NAN, g),
    lambda g: torch.binomial(ones(), ones().double(), g),
    lambda g: torch.binomial(ones().long(), ones(), g),
    lambda g: torch.randperm(-1, generator=g),
    lambda g: torch.randperm(300, dtype=torch.uint8, generator=g),
    lambda g: torch.randperm(3000, dtype=torch.float16, generator=g),
    lambda g: torch.multinomial(ones(), 0, generator=g),
    lambda g: torch.multinomial(ones(), 4, generator=g),
    lambda g: torch.multinomial(ones(1, 1, 3), 1, generator=g),
    lambda g: torch.multinomial(ones() * 0, 2, True, generator=g),
    lambda g: torch.multinomial(-ones(), 1, generator=g),
    lambda g: torch.multinomial(ones() * INF, 1, generator=g),
    lambda g: torch.multinomial(ones().long(), 1, generator=g),
    lambda g: torch.multinomial(ones(), 1, generator=g, out=ones(1)),
    lambda g: torch.rrelu(ones(), 0.5, 0.1, True, generator=g),
    lambda g: ones().requires_grad_().normal_(generator=g),
]


@pytest.mark.parametrize("call", BAD_CALLS)
def test_the_same_errors_as_torch_and_no_call_is_taken(g, call):
    theirs, ours = outcome(call, torch.Generator()), outcome(call, g)
    assert isinstance(theirs, Exception)
    assert isinstance(ours, type(theirs))
    if "not implemented" not in str(ours):  # those name torch's own kernel
        assert str(theirs).partition("(Could this")[0].strip() in str(ours)
    assert g.get_offset() == 0


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_random_covers_an_integer_types_whole_range(g, dtype):
    values = torch.empty(10_000, dtype=dtype).random_(generator=g).tolist()
    highest = 1 if dtype == torch.bool else torch.iinfo(dtype).max
    assert 0 <= min(values) <= highest / 100
    assert 0.99 * highest <= max(values) <= highest


@pytest.mark.parametrize("dtype", FLOATS[:4], ids=str)
@pytest.mark.parametrize(
    ("low", "high"), [(0, 1), (-1, 0), (-3, -2.9), (0, 0.1), (2**10, 2**10 + 8)]
)
def test_uniform_floats_never_reach_the_upper_end(g, dtype, low, high):
    sample = torch.empty(1_000_000, dtype=dtype).uniform_(low, high, generator=g)
    assert (sample >= low).all()
    assert (sample < high).all()
    assert sample.max().item() < high


def test_uniform_on_a_single_point(g):
    assert torch.empty(3).uniform_(2, 2, generator=g).tolist() == [2] * 3


def test_odd_parameters_end_at_once(g):
    odd = torch.tensor([NAN, INF, 0, -1, 1e-44])
    tiny = torch.finfo().tiny
    for found, expected in [
        (torch._standard_gamma(odd, g), [NAN, INF, tiny, tiny, tiny]),
        (torch.binomial(odd, torch.tensor(0.5), g), [NAN, INF, 0, 0, 0]),
        (torch.binomial(torch.tensor(5.0), odd, g), [NAN, 5, 0, 0, 0]),
        (torch.poisson(odd[1:3], g), [INF, 0]),
        (torch.empty(2, dtype=torch.int8).geometric_(1e-15, generator=g).float(), [127, 127]),
    ]:
        torch.testing.assert_close(
            found, torch.tensor(expected).float(), equal_nan=True, atol=0, rtol=0
        )


def test_normal_fills_out_in_its_own_shape_and_dtype(g):
    out = torch.normal(torch.zeros(1).half(), 1.0, generator=g, out=torch.empty(5).double())
    assert len(out.unique()) == 5
    assert not torch.equal(out, out.float().double())


def test_zero_weights_are_refused_when_subnormals_are_flushed(g):
    torch.set_flush_denormal(True)
    try:
        with pytest.raises(RuntimeError, match="sum of probabilities"):
            torch.multinomial(torch.zeros(3), 2, True, generator=g)
    finally:
        torch.set_flush_denormal(False)


def test_probabilities_may_overlap_the_output(g):
    values = torch.tensor([0.0, 1.0]).repeat(600)
    expected = values[:-1].clone()
    assert torch.equal(values[1:].bernoulli_(values[:-1], generator=g), expected)


@pytest.mark.parametrize(
    "name",
    ["uniform_", "normal_", "trunc_normal_", "xavier_uniform_", "kaiming_normal_", "orthogonal_"],
)
def test_nn_init(name):
    def initialised(seed):
        weight = torch.nn.Linear(9, 9).weight
        return getattr(torch.nn.init, name)(weight, generator=ft.seeded_generator(seed))

    assert torch.equal(initialised(1), initialised(1))
    assert not torch.equal(initialised(1), initialised(2))


def test_samplers_and_splits():
    generator = ft.secure_generator()
    assert sorted(data.RandomSampler(range(50), generator=generator)) == list(range(50))
    assert sorted(data.SubsetRandomSampler([3, 5, 8], generator)) == [3, 5, 8]
    assert set(data.WeightedRandomSampler([0, 1, 0, 2], 200, generator=generator)) == {1, 3}
    first, second = data.random_split(range(50), [0.2, 0.8], generator)
    assert sorted([*first, *second]) == list(range(50))


class Noise(data.Dataset):
    def __init__(self):
        self.generator = ft.secure_generator()

    def __len__(self):
        return 8

    def __getitem__(self, index):
        assert ft.ops.is_ours(self.generator)
        return torch.randint(2**62, (), generator=self.generator)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_data_loader_workers_draw_different_noise(start):
    options = {"shuffle": True, "num_workers": 2, "multiprocessing_context": start}
    loader = data.DataLoader(Noise(), generator=ft.secure_generator(), **options)
    assert len({int(value) for value in loader}) == 8


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_under_inference_mode_and_compile():
    def noisy(x, generator):
        return (
            x
            + torch.randn_like(x, generator=generator)
            + torch.rrelu(-x, training=True, generator=generator)
        )

    expected = noisy(torch.ones(9), ft.seeded_generator(1))
    with torch.inference_mode():
        assert torch.equal(noisy(torch.ones(9), ft.seeded_generator(1)), expected)
    compiled = torch.compile(noisy, backend="aot_eager")
    assert torch.equal(compiled(torch.ones(9), ft.seeded_generator(1)), expected)
