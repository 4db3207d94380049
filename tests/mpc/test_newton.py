import numpy as np
import pytest
import torch

import falkor_torch as ft
from falkor_torch import mpc
from tests.aggregation.federation import Federation, aggregate, weightless_uploads
from tests.mpc.oracle import encoded_sum


def with_eigenvalues(values, rng):
    basis = np.linalg.qr(rng.normal(size=(len(values), len(values))))[0]
    return (basis * values) @ basis.T


def solve(hessian, gradient, ridge=0.0, dtype=torch.float64, **options):
    """Return the step on shares, and numpy's on the same encoded sums."""
    update = {"hessian": hessian, "gradient": gradient}
    update = {key: torch.tensor(np.array(value) / 4, dtype=dtype) for key, value in update.items()}
    step = aggregate([update] * 2, [1, 3], release=mpc.Newton(ridge=ridge), **options).step
    h, g = (encoded_sum([value] * 2, [1, 3]) for value in update.values())
    assert list(step) == ["gradient"]
    return step["gradient"].numpy(), np.linalg.solve(h + ridge * np.eye(len(g)), g)


@pytest.mark.parametrize(
    ("eigenvalues", "size", "servers"),
    [
        ([3], 1, 2),
        (np.geomspace(1, 1e6, 101), 1, 3),
        (np.geomspace(1e-6, 1, 20), 1, 2),
        ([1e9] * 40 + [1e3], 1e9, 2),
        ([1e-3] * 9 + [1e3], 1e5, 4),
        (np.geomspace(1e4, 1e10, 8), 1, 2),
    ],
)
def test_steps_match_float64(eigenvalues, size, servers, rng):
    gradient = size * rng.normal(size=len(eigenvalues))
    step, expected = solve(with_eigenvalues(eigenvalues, rng), gradient, servers=servers)
    assert abs(step - expected).max() < 1e-9 * abs(expected).max()


def test_the_worst_conditioning_that_is_promised_converges(rng):
    step, expected = solve(with_eigenvalues([2**27] * 8 + [1.01], rng), rng.normal(size=9))
    assert step == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("bits", [0, 40])
def test_other_encodings(bits):
    update = {"gradient": torch.tensor([1.0, 2]), "hessian": torch.tensor([[200.0, 0], [0, 50]])}
    step = aggregate([update] * 2, release=mpc.Newton(), encoding=ft.Encoding(bits)).step
    assert step["gradient"].tolist() == pytest.approx([1 / 200, 2 / 50])


@pytest.mark.parametrize("ridge", [1e-5, 1e9 / 3])
def test_a_ridge_makes_a_singular_hessian_solvable(ridge):
    step, expected = solve([[1, 1], [1, 1]], [1e3, -2], ridge)
    assert step == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize(
    ("hessian", "gradient"),
    [
        ([[0, 0], [0, 0]], [0, 0]),
        ([[1, 1], [1, 1]], [1, 1]),
        ([[1, 0], [0, -0.5]], [1, 1]),
        ([[-1, 0], [0, -1]], [1, 1]),
        ([[1, 2**34], [2**34, 1]], [1, 1]),
        ([[1e10, 0], [0, 1e-2]], [1, 1]),
        ([[2**-10, 0], [0, 2**-10]], [2**36, 0]),
        ([[1, 0], [0, 2**-16]], [0, 2**15]),
        ([[1, 0], [0, 2**-20]], [0, 2**29]),
    ],
)
def test_no_step_is_an_error(hessian, gradient):
    with pytest.raises(ft.ProtocolError, match="no Newton step"):
        solve(hessian, gradient)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float64, 1), (torch.float32, 1e6)])
def test_rounding_does_not_pass_for_a_missing_eigenvalue(dtype, size, rng):
    for _ in range(4):  # it leaves about half of them positive definite
        with pytest.raises(ft.ProtocolError, match="no Newton step"):
            solve(with_eigenvalues([0, *[size] * 4], rng), rng.normal(size=5), dtype=dtype)


def test_the_rounding_of_like_updates_adds_up():
    hessian = torch.tensor([[1, 1], [1, 1 + 2.0**-24]], dtype=torch.float64) + 0.3 * 2.0**-24
    hessian[1, 1] -= 0.7 * 2.0**-24  # so a gap of 0.3 units becomes a whole one in each update
    update = {"hessian": hessian, "gradient": torch.tensor([1.0, 0])}
    with pytest.raises(ft.ProtocolError, match="no Newton step"):
        aggregate([update] * 40, release=mpc.Newton())


def test_float32_is_judged_by_the_size_of_each_feature(rng):
    hessian, ones = np.eye(20) * 100, np.ones(20)
    hessian[:2, :2] = [[2**20, 2**20], [2**20, 2**20 + 1 / 8]]  # singular but for the last bit
    with pytest.raises(ft.ProtocolError, match="no Newton step"):
        solve(hessian, ones, dtype=torch.float32)
    for sound in np.diag([1e8, 1]), with_eigenvalues([1, 1e6] * 10, rng):
        step, expected = solve(sound, ones[: len(sound)], dtype=torch.float32)
        assert step == pytest.approx(expected, rel=1e-6)


def test_weights_of_zero_are_an_error_even_with_a_ridge():
    update = {"gradient": torch.ones(1), "hessian": torch.ones(1, 1)}
    with weightless_uploads(), pytest.raises(ft.ProtocolError, match="every weight is 0"):
        aggregate([update] * 2, release=mpc.Newton(ridge=1))


def test_with_noise_the_step_is_near_but_not_exact():
    privacy = ft.Privacy(clip_norm=100, noise_multiplier=1e-5)
    step, expected = solve([[40, 4], [4, 80]], [4, -8], ridge=1e-2, privacy=privacy)
    assert 1e-8 < abs(step - expected).max() < 1e-2


@pytest.mark.parametrize(
    "shapes",
    [
        {"gradient": (2,)},
        {"gradient": (2,), "hessian": (2, 3)},
        {"gradient": (2, 1), "hessian": (2, 2)},
        {"gradient": (2,), "hessian": (2, 2), "loss": ()},
        {"gradient": (1025,), "hessian": (1025, 1025)},
    ],
)
def test_other_templates_are_refused(shapes):
    with pytest.raises(ft.ArgumentError, match="Newton needs"):
        Federation({key: torch.empty(shape) for key, shape in shapes.items()}, release=mpc.Newton())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn, torch.int64, torch.cfloat])
def test_dtypes_that_cannot_hold_a_step_are_refused(dtype):
    template = {"gradient": torch.empty(1, dtype=dtype), "hessian": torch.empty(1, 1)}
    with pytest.raises(ft.ArgumentError, match=r"Newton needs.*float64"):
        Federation(template, release=mpc.Newton())
