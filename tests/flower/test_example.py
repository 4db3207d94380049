import pytest

from tests.tools import figures


def test_on_flowers_own_runtime_with_a_dropout():
    found = figures("examples/flower_app/compare.py", "--quick")
    assert found["max_error"] < 1e-6
    assert found["accuracy"] > 0.8
    assert found["losses"] == pytest.approx(found["plain_losses"], abs=1e-6)
    assert found["accuracies"] == [pytest.approx(found["plain_accuracies"][0], abs=0.01)]
