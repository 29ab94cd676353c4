import json
import os
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import settings

from ckptfmt._cli.commands import cli
from tests.required import missing
from tests.s3 import s3, s3_server  # noqa: F401

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# The suite runs in several processes, and its models are tiny.
os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

CORPUS = Path(os.environ.get("CKPTFMT_CORPUS", Path(__file__).parents[2] / "shared" / "corpus"))


@pytest.fixture(scope="session")
def corpus():
    """The folder of real checkpoints, and its index by path."""
    if str(CORPUS) == "none":
        pytest.skip("CKPTFMT_CORPUS=none leaves out the corpus of real checkpoints")
    if not (CORPUS / "index.json").exists():
        missing(f"no corpus of real checkpoints in {CORPUS}; CKPTFMT_CORPUS names its folder")
    return CORPUS, {row["path"]: row for row in json.loads((CORPUS / "index.json").read_text())}


@pytest.fixture
def run():
    """Runs the command line in this process. A traceback fails the test."""

    def invoke(*arguments, status=0):
        result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return invoke
