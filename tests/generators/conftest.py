import pytest

import falkor_torch as ft


@pytest.fixture
def g():
    return ft.seeded_generator(2027)
