import pytest
import torch

from tests.emulator import EMULATED, counters
from tests.gpu.settings import SETTINGS


@pytest.fixture(autouse=True)
def _needs_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("no GPU; `python -m tests.emulator` runs these without one")


@pytest.fixture
def measure():
    """`measure(call)` returns the call's launches, waits and copies, as a `Traffic`."""
    if not EMULATED:
        pytest.skip("only the emulator counts")
    return counters.measure


@pytest.fixture
def setting(request):
    with SETTINGS[request.param]():
        yield
