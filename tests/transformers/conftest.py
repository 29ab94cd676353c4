import gc

import pytest


@pytest.fixture(autouse=True)
def quick_collections():
    """A Trainer collects garbage as it starts, which would take longer than these runs do."""
    gc.freeze()
    yield
    gc.unfreeze()
