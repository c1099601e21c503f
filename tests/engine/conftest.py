import pytest

from conformance_tests.kit.models.recipes import RECIPES


@pytest.fixture(scope="session")
def other(models):
    """The tiny model with other weights, as after a step of training."""
    return models[RECIPES["llama"].retrained()]
