import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from hypothesis import settings

from ckptfmt._cli.commands import cli
from tests.required import is_met, missing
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


def _invoke(arguments):
    """Return a command's result as click 8.2 does, with each stream alone and both as `output`."""
    if is_met("click>=8.2"):
        return CliRunner().invoke(cli, arguments, catch_exceptions=False)
    result = CliRunner(mix_stderr=False).invoke(cli, arguments, catch_exceptions=False)
    streams = {"stdout": result.stdout, "stderr": result.stderr}
    return SimpleNamespace(exit_code=result.exit_code, output="".join(streams.values()), **streams)


@pytest.fixture
def run():
    """Runs the command line in this process. A traceback fails the test."""

    def invoke(*arguments, status=0):
        result = _invoke(list(map(str, arguments)))
        assert result.exit_code == status, result.output
        return result

    return invoke
