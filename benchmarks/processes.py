"""The time and the peak of resident memory of a whole process."""

import os
import subprocess
import sys

from benchmarks.timing import Sample

CKPTFMT = (sys.executable, "-m", "ckptfmt")

# A child's peak starts at its parent's, so a bare interpreter stands between us and it.
_LAUNCHER = """
import os, sys, time
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
start = time.perf_counter()
_, status, usage = os.wait4(
    os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet), 0
)
print(time.perf_counter() - start, usage.ru_maxrss)
sys.exit(status != 0)
"""
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def run(*command: object) -> Sample:
    seconds, peak = map(float, output_of(sys.executable, "-S", "-c", _LAUNCHER, *command).split())
    return Sample(seconds, peak * _RSS_UNIT / 1e6)


def output_of(*command: object) -> str:
    # A first run leaves compiled bytecode behind, as an installation would have.
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    arguments = list(map(str, command))
    done = subprocess.run(arguments, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"failed: {' '.join(arguments)}\n{done.stderr}")
    return done.stdout
