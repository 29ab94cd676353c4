"""What some tests need and a newcomer may lack."""

import os

import pytest


def missing(reason):
    """Skip the test; but fail it in CI, where a skip would pass for a success."""
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
