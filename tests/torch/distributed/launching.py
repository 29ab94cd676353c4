"""Running a function on several gloo processes, forked from one that has imported torch."""

import multiprocessing
import os
import pickle
import tempfile
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from ckptfmt import CheckpointWarning


def launch(size, function, arguments, environment):
    """Each rank's result, or None if it died; and the tracebacks of any that raised."""
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as name:
        folder, fork = Path(name), multiprocessing.get_context("fork")
        ranks = [
            fork.Process(target=_run, args=(rank, size, folder, function, arguments))
            for rank in range(size)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(120)
            rank.kill()
        files = [folder / f"result-{rank}" for rank in range(size)]
        results = [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]
        errors = sorted(folder.glob("error-*"), key=lambda file: file.stat().st_mtime_ns)
        return results, [file.read_text() for file in errors]


def _run(rank, size, folder, function, arguments):
    warnings.simplefilter("error", CheckpointWarning)
    store = dist.FileStore(str(folder / "store"), size)
    timeout = timedelta(seconds=60)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    try:
        (folder / f"result-{rank}").write_bytes(pickle.dumps(function(*arguments)))
    except BaseException:
        (folder / f"error-{rank}").write_text(f"rank {rank}: {traceback.format_exc()}")
        return
    try:
        dist.barrier()
    except (RuntimeError, ValueError):  # A test may kill a rank, or destroy the group.
        return
