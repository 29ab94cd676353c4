"""A plug-in that skips the tests of left_out.toml whose requirement is not installed.

Only `make test-lowest` and `make test-newest-python` load it. Elsewhere these tests run, and fail.
"""

import re
import tomllib
from pathlib import Path

import pytest

from tests.required import is_met

# A requirement → patterns for the tests that need it. Only "*" is special in them.
NEEDS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())


def reason_to_leave_out(name):
    """Return why a file, a test with all its cases, or one case can't run here; or else None."""
    for requirement, patterns in NEEDS.items():
        if not is_met(requirement) and any(_matches(pattern, name) for pattern in patterns):
            return f"left out: needs {requirement}"
    return None


def _matches(pattern, name):
    expression = ".*".join(map(re.escape, f"tests/{pattern}".split("*")))
    # xdist puts a test's group after an "@".
    return re.fullmatch(rf"{expression}(\[.*\])?(@\w+)?", name)


class _UnimportedModule(pytest.Module):
    def collect(self):
        pytest.skip(f"{self.nodeid} is {reason_to_leave_out(self.nodeid)}")


def pytest_pycollect_makemodule(module_path, parent):
    if reason_to_leave_out(module_path.relative_to(parent.config.rootpath).as_posix()):
        return _UnimportedModule.from_parent(parent, path=module_path)
    return None


def pytest_collection_modifyitems(items):
    for item in items:
        if reason := reason_to_leave_out(item.nodeid):
            item.add_marker(pytest.mark.skip(reason=reason))
