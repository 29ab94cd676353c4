"""The names of the files in a Manager's folder."""

import re

SAVE_NAME = re.compile(r"step-(?P<step>\d{8}|[1-9]\d{8,18})(\.[1-9]\d*)?\.ckptfmt", re.ASCII)
ROLLBACK_NAME = re.compile(r"rollback-[0-9a-f]{1,32}\.json")


def save_name(step: int, copy: int = 1) -> str:
    """Return the name of a step's first save, or of a further one that lies beside it."""
    return f"step-{step:08}.ckptfmt" if copy == 1 else f"step-{step:08}.{copy}.ckptfmt"


def rollback_name(run: str) -> str:
    return f"rollback-{run}.json"
