"""What the user tells a reader that the file doesn't say."""

from collections.abc import Mapping
from typing import Any

from ckptfmt._model.errors import UsageError, some


class Assumptions:
    """Values are text from the command line, and anything from Python."""

    def __init__(self, given: Mapping[str, Any] | None = None) -> None:
        self._given = dict(given or {})
        self._asked: set[str] = set()

    def get(self, key: str) -> Any:
        self._asked.add(key)
        return self._given.get(key)

    def number(self, key: str) -> float | None:
        value = self.get(key)
        try:
            return None if value is None else float(value)
        except (TypeError, ValueError):
            raise UsageError(f"--assume {key} must be a number, not {value!r}") from None

    def check_all_used(self) -> None:
        if unused := [key for key in self._given if key not in self._asked]:
            useful = f"; it has for {some(sorted(self._asked), 20)}" if self._asked else ""
            raise UsageError(f"the input has no use for --assume {some(unused)}{useful}")
