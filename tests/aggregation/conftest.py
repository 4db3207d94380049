import pytest

from tests.aggregation.federation import Federation, vector


@pytest.fixture
def federation():
    return Federation(vector(0.5, 1, -2))
