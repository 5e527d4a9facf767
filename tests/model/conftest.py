import gc

import pytest


@pytest.fixture(autouse=True)
def quick_garbage_collection():
    """Keras collects garbage after each layer that it quantises. Spare it the objects of earlier tests."""
    gc.freeze()
    yield
    gc.unfreeze()
