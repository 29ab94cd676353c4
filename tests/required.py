"""What some tests need and a newcomer may lack."""

import os
from functools import cache
from importlib import metadata

import pytest
from packaging.requirements import Requirement


def missing(reason):
    """Skip the test; but fail it in CI, where a skip would pass for a success."""
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


@cache
def is_met(requirement):
    """Tell whether a requirement such as "torch>=2.8" is installed, or doesn't apply here."""
    wanted = Requirement(requirement)
    if wanted.marker and not wanted.marker.evaluate():
        return True
    try:
        return wanted.specifier.contains(metadata.version(wanted.name), prereleases=True)
    except metadata.PackageNotFoundError:
        return False
