"""Restoring from an S3 server on loopback, which a relay makes as slow to answer as a real one."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import fsspec

import ckptfmt.torch
from benchmarks.libraries import Library, Ours, Safetensors, Torch
from benchmarks.results import OURS, Result, fastest
from benchmarks.setting import Setting
from benchmarks.timing import Sample, race, timed
from tests.s3 import NO_SERVER, confined_to, find_weed, serving

_DELAY = 0.02
_RELAY = Path(__file__).parent / "scripts" / "delay.py"
_BASELINES = {"s3fs and safetensors": Safetensors, "s3fs and torch.load": Torch}


def s3(setting: Setting) -> Iterator[Result]:
    if (weed := find_weed()) is None:
        print(f"The row for S3 is left out; {NO_SERVER}", file=sys.stderr)
        return
    run, local = setting.run, setting.folder / "local"

    def attempt(name: str, restore: Callable[[], object], checking: bool) -> Sample:
        if checking:
            run.wipe()
        sample = timed(restore)
        local.unlink(missing_ok=True)
        if checking:
            run.check(name)
        return sample

    with serving(weed) as (port, direct), delaying(port) as relay, confined_to(relay):
        client = fsspec.filesystem("s3", use_listings_cache=False)

        def uploaded(library: Library) -> str:
            url = f"s3://tests/{type(library).__name__}"
            library.save(local, fsync=False)
            direct.put_file(str(local), url)
            local.unlink()
            return url

        def download_and_load(library: Library, url: str) -> None:
            client.get_file(url, str(local))
            library.restore(local)

        jobs = {OURS: partial(ckptfmt.torch.restore, uploaded(Ours(run)), run.model, run.optimizer)}
        for name, kind in _BASELINES.items():
            jobs[name] = partial(download_and_load, kind(run), uploaded(kind(run)))
        attempts = {name: partial(attempt, name, job) for name, job in jobs.items()}
        samples = race(attempts, setting.rounds)
    job = f"Restore from S3, {_DELAY * 1000:.0f} ms a request"
    yield Result(job, samples, fastest(samples), 1.0)


@contextmanager
def delaying(port: int) -> Iterator[int]:
    """Yield the port of a relay. In a process of its own, it doesn't wait for our interpreter."""
    command = [sys.executable, _RELAY, str(port), str(_DELAY)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as relay:
        try:
            yield int(relay.stdout.readline())
        finally:
            relay.kill()
