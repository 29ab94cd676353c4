"""What the user tells a reader that the file doesn't say."""

from collections.abc import Mapping
from typing import Any

from ckptfmt._model.errors import UsageError, quote_names


class Assumptions:
    """The user's assumptions, with a record of the keys that a reader asked for.

    Values are text from the command line, and anything from Python. A key that was not given
    has the value None.
    """

    def __init__(self, given: Mapping[str, Any] | None = None) -> None:
        self._given = dict(given or {})
        self._asked: set[str] = set()

    def get(self, key: str) -> Any:
        """Return a key's value as it was given, and count the key as one that applies."""
        self._asked.add(key)
        return self._given.get(key)

    def number(self, key: str) -> float | None:
        """Return a key's value, which must be a number."""
        value = self.get(key)
        return None if value is None else as_number(key, value)

    def flag(self, key: str) -> bool | None:
        """Return a key's value, which must be true or false."""
        value = self.get(key)
        if value is None:
            return None
        text = str(value).lower()
        if text not in ("true", "false"):
            raise UsageError(f"the assumed {key} must be true or false, not {value!r}")
        return text == "true"

    def check_all_used(self) -> None:
        """Refuse the keys that no reader asked for, since they are likely to be misspelt."""
        unused = [key for key in self._given if key not in self._asked]
        if not unused:
            return
        applicable = f"only {quote_names(sorted(self._asked), 20)}" if self._asked else "nothing"
        raise UsageError(
            f"the assumption {quote_names(unused)} doesn't apply to this input, for which "
            f"{applicable} can be assumed"
        )


def as_number(key: str, value: Any) -> float:
    """Return an assumed value as a number. `key` is for the error."""
    try:
        return float(value)
    except (TypeError, ValueError):
        raise UsageError(f"the assumed {key} must be a number, not {value!r}") from None
