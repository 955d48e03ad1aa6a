import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def _with_quick_collections():
    """Many tests collect, or search all objects. With the libraries' left out, that is instant."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()
