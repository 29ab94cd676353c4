"""Print the requirements of `make test-lowest`.

They are those of requirements-dev.txt, with the older releases of requirements-lowest.txt, and with
each dependency and extra of pyproject.toml at its lower bound.
"""

import re
import tomllib
from itertools import chain
from pathlib import Path

ROOT = Path(__file__).parents[1]

pins = {}
for file in ("requirements-dev.txt", "requirements-lowest.txt"):
    pins.update(re.findall(r"(?m)^([\w.-]+)==([\d.]+)", (ROOT / file).read_text()))
project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
for requirement in chain(project["dependencies"], *project["optional-dependencies"].values()):
    if not (bounded := re.match(r"([\w.-]+)(?:\[\w+\])?>=([\d.]+)", requirement)):
        raise SystemExit(f"{requirement!r} has no lower bound")
    pins[bounded[1]] = bounded[2]
for name, version in sorted(pins.items()):
    print(f"{name}=={version}")
