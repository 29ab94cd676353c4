"""Coverage-guided fuzzing: python -m tests.fuzz.fuzz TARGET FOLDER [SECONDS]. It needs atheris.

FOLDER keeps the inputs from run to run. An input that raises anything but CheckpointError is
kept there too, as fault-*, one for each place that raises.
"""

import os
import sys
import traceback
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ckptfmt"], enable_loader_override=False):
    import ckptfmt
    from tests.fuzz.targets import TARGETS

    name, folder, seconds = sys.argv[1], Path(sys.argv[2]), [*sys.argv[3:], 600][0]
    feed, seeds = TARGETS[name]
    (inputs := folder / name).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()):
        (inputs / f"seed-{number}").write_bytes(seed)
        try:
            feed(seed)  # So that the modules that it imports on demand are instrumented.
        except ckptfmt.CheckpointError as error:
            print("a seed is refused:", error)


def one(data):
    try:
        feed(data)
    except ckptfmt.CheckpointError:
        pass
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        last = next(frame for frame in reversed(frames) if "site-packages" not in frame.filename)
        fault = (
            folder
            / f"fault-{name}-{type(error).__name__}-{os.path.basename(last.filename)}-{last.name}"
        )
        if not fault.exists():
            fault.write_bytes(data)
            print("FAULT", fault, flush=True)


warnings.simplefilter("error", RuntimeWarning)
limits = [f"-max_total_time={seconds}", "-rss_limit_mb=1024", "-timeout=20", "-max_len=16384"]
atheris.Setup([sys.argv[0], str(inputs), f"-artifact_prefix={folder}/fault-{name}-", *limits], one)
atheris.Fuzz()
