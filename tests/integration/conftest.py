import jax
import pytest


@pytest.fixture(autouse=True)
def _exact_products():
    """These tests are about composition, so they compare float32 results closely, on a GPU too."""
    with jax.default_matmul_precision("highest"):
        yield
