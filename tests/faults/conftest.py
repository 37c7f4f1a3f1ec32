import os

import pytest

SOAK = bool(os.environ.get("SOAK"))


@pytest.fixture
def scale():
    """`scale(quick, long)` gives the second in `make soak`."""
    return lambda quick, long: long if SOAK else quick


@pytest.fixture
def first_seed():
    """`SEED=n` replays a failure, which names its seed."""
    return int(os.environ.get("SEED", "0"))
