"""Tensors whose memory is not what their shape says: freed, shrunk, or behind a lazy view."""

import importlib
import pkgutil

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

import falkor_torch as ft
from falkor_torch import ops, torchcsprng
from falkor_torch.lattice import PRIME
from falkor_torch.ops.lattice import TABLE_ROWS
from tests.inputs import DAMAGES

KEY, IV = bytes(32), bytes(16)
RING = [PRIME], 8


def words(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def octets(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


def masks():
    return octets(2, 32), octets(2, 16)


def tables():
    return words(TABLE_ROWS * 8)


ARGUMENTS = {
    "aes_ctr": lambda: (torch.zeros(8), octets(32), octets(16), torch.zeros(8)),
    "legacy_cipher": lambda: (torch.zeros(8), octets(16), 2, torch.zeros(8)),
    "mask_sum": lambda: (*masks(), 5),
    "derive_keys": lambda: (octets(2, 48), octets(2, 8)),
    "mask_update": lambda: (
        [torch.zeros(3), torch.zeros(3, 2).T, torch.zeros(2, dtype=torch.complex64)],
        [torch.zeros(3), torch.zeros(3, 2).T],
        *(*masks(), 0, 13, 1, 24, 2**40, None, 0, 1.0),
    ),
    "fold": lambda: (words(8), words(8), 0),
    "open_mean": lambda: (
        [words(8), words(8)],
        [torch.zeros(2), torch.zeros(2).half()],
        [torch.zeros(2)],
        *(0, 24, False, 1, 1),
    ),
    "discrete_gaussian": lambda: (octets(1, 32), 3, 8, 0),
    "wide_sum": lambda: ([words(3, 2)], [1, 0, 1], words(3, 2)),
    "wide_shift": lambda: (words(3, 2), 1),
    "wide_matmul": lambda: (words(2, 2, 2), words(2, 2, 2)),
    "wide_planes": lambda: (words(3, 2), 0, 4),
    "wide_bits": lambda: (words(2), 100),
    "field_lagrange": lambda: (PRIME, torch.tensor([1, 2]), torch.tensor([3, 4]), words(2, 2)),
    "field_combine": lambda: (PRIME, words(2, 2), words(2, 3), words(2, 3)),
    "lattice_tables": lambda: (*RING, tables()),
    "lattice_transform": lambda: (*RING, tables(), words(8)),
    "lattice_multiply": lambda: (*RING, tables(), [words(8), words(8)], words(8)),
    "lattice_accumulate": lambda: (*RING, words(8), words(8), False),
    "lattice_add_scaled": lambda: (*RING, words(8), words(8), [1]),
    "lattice_rescale": lambda: (*RING, words(8), 32, True, words(8)),
    "lattice_uniform": lambda: (*RING, octets(32), 0, words(8)),
    "lattice_small": lambda: (octets(32), [1, 2], words(8)),
    "lattice_pack": lambda: (words(8), 3, octets(24)),
    "lattice_add_packed": lambda: (words(8), octets(24), 3),
}
# `draw` is the generator's way to a GPU, after its own checks.
EXEMPT = {"draw", "lattice_empty", "first_freed", "keyed_generator", "restored_generator"}


@pytest.fixture(scope="module", autouse=True)
def declare_every_op():
    for module in pkgutil.iter_modules(ops.__path__, f"{ops.__name__}."):
        importlib.import_module(module.name)
    ops.aes_backends()  # loads the library, which declares the rest


def with_each_tensor_changed(name, change):
    leaves, _ = tree_flatten(ARGUMENTS[name]())
    for index in (i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)):
        fresh, structure = tree_flatten(ARGUMENTS[name]())
        fresh[index] = change(fresh[index])
        yield tree_unflatten(fresh, structure)


def test_every_op_that_takes_a_tensor_is_listed():
    schemas = [s for s in torch._C._jit_get_all_schemas() if s.name.startswith("falkor::")]
    names = {s.name[8:] for s in schemas if any("Tensor" in str(a.type) for a in s.arguments)}
    assert names - EXEMPT == set(ARGUMENTS)


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", ARGUMENTS)
def test_no_op_touches_freed_storage(name, damage):
    op = getattr(torch.ops.falkor, name)
    op(*ARGUMENTS[name]())
    for arguments in with_each_tensor_changed(name, damage):
        with pytest.raises(ValueError, match="has been freed"):
            op(*arguments)


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_negative_view_is_read_but_never_written(name):
    op, refused = getattr(torch.ops.falkor, name).default, 0
    for arguments in with_each_tensor_changed(name, lambda tensor: torch._neg_view(-tensor)):
        try:
            op(*arguments)
        except ft.ArgumentError as error:
            refused += "negative view" in str(error)
    pairs = zip(op._schema.arguments, ARGUMENTS[name](), strict=False)
    assert refused == len(tree_flatten([value for each, value in pairs if each.is_write])[0])


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(
    "view", [lambda z: z, lambda z: z[2:], lambda z: z[1::2], torch.conj, lambda z: z.conj().imag]
)
def test_a_view_of_freed_storage_is_an_argument_error(view, damage):
    whole = torch.zeros(4, dtype=torch.complex64)
    freed = view(whole)
    damage(whole)
    for call in (lambda: ft.aes_ctr(freed, KEY, IV), lambda: ft.secure_generator(freed)):
        with pytest.raises(ft.ArgumentError, match="has been freed"):
            call()


def test_a_view_that_ends_with_its_storage_is_whole():
    whole = torch.zeros(9)
    views = [whole[:8], whole[1:8:2], whole[7].expand(100), whole[9:]]
    whole.untyped_storage().resize_(32)
    assert ops.first_freed(views) is None
    assert ops.first_freed([*views, whole]) == len(views)


@pytest.mark.parametrize("view", [torch.conj, lambda z: z.conj().imag])
def test_a_cipher_refuses_a_lazy_view_as_out(view):
    out = view(torch.zeros(8, dtype=torch.complex64))
    with pytest.raises(ft.ArgumentError, match=r"out is a conjugate .*resolve_conj"):
        ft.aes_ctr(out, KEY, IV, out=out)
    with pytest.raises(RuntimeError, match="out is a conjugate"):
        torchcsprng.encrypt(octets(out.nbytes), out, octets(16), "aes128", "ctr")
    assert not out.any()


def test_a_conjugate_view_is_read_in_a_compiled_graph():
    data, key, iv = torch.randn(8, dtype=torch.complex64).conj(), octets(32), octets(16)
    compiled = torch.compile(ft.aes_ctr, backend="aot_eager", fullgraph=True)
    expected = ft.aes_ctr(data.resolve_conj(), key, iv)
    assert torch.equal(compiled(data, key, iv).view(torch.int64), expected.view(torch.int64))
