import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.torch.distributed.launching import launch


@pytest.fixture(scope="session")
def on_ranks():
    """`on_ranks(2, function, *arguments)` returns each rank's result."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as launcher:

        def run(size, function, *arguments):
            job = launcher.submit(launch, size, function, arguments, dict(os.environ))
            results, errors = job.result()
            assert not errors, errors[0]
            return results

        yield run
