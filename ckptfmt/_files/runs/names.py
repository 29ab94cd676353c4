"""The names of the files in a Manager's folder."""

import re

SAVE_NAME = re.compile(r"step-(?P<step>\d{8}|[1-9]\d{8,18})(\.[1-9]\d*)?\.ckptfmt", re.ASCII)
ROLLBACK_NAME = re.compile(r"rollback-[0-9a-f]{1,32}\.json")
MARKER_NAME = re.compile(r"\.(?P<save>step-[0-9.]+ckptfmt)\.unfinished")


def save_name(step: int, copy: int = 1) -> str:
    """Return the name of a step's first save, or of a further one that lies beside it."""
    return f"step-{step:08}.ckptfmt" if copy == 1 else f"step-{step:08}.{copy}.ckptfmt"


def marker_name(save: str) -> str:
    """Return the name of the file that is there while a save's folder is written or deleted."""
    return f".{save}.unfinished"


def rollback_name(run: str) -> str:
    return f"rollback-{run}.json"
