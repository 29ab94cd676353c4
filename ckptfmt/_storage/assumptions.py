"""What the user tells a reader that the file doesn't say."""

from collections.abc import Mapping
from typing import Any

from ckptfmt._model.errors import UsageError, quote_names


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

    def flag(self, key: str) -> bool | None:
        value = self.get(key)
        text = str(value).lower()
        if value is not None and text not in ("true", "false"):
            raise UsageError(f"--assume {key} must be true or false, not {value!r}")
        return None if value is None else text == "true"

    def check_all_used(self) -> None:
        if unused := [key for key in self._given if key not in self._asked]:
            useful = f"only {quote_names(sorted(self._asked), 20)}" if self._asked else "nothing"
            raise UsageError(
                f"--assume {quote_names(unused)} doesn't apply to this input, for which "
                f"{useful} can be assumed"
            )
