"""Name patterns: `*` stands for any text, and `{word}` for one segment of a name."""

import re
from collections.abc import Iterable

from ckptfmt._model.errors import UsageError

_TOKEN = re.compile(r"\\([*{\\])|\*|\{(\w+)\}|.", re.DOTALL)
_MOST_WORDS = 4

# What each wildcard stood for. The stars are numbered from 0.
Captures = dict[str | int, str]


def literal(name: str) -> str:
    """The pattern that matches just this name."""
    return re.sub(r"([*{\\])", r"\\\1", name) if re.search(r"[*\\]|\{\w+\}", name) else name


class Pattern:
    def __init__(self, text: str) -> None:
        self.text = text
        # Plain text, or a wildcard's key in a tuple.
        self._parts: list[str | tuple[str | int]] = []
        stars = 0
        for token in _TOKEN.finditer(text):
            if token[0] == "*":
                self._parts.append((stars,))
                stars += 1
            else:
                self._parts.append((token[2],) if token[2] else token[1] or token[0])
        self._keys = list(dict.fromkeys(part[0] for part in self._parts if isinstance(part, tuple)))
        if sum(isinstance(part, tuple) for part in self._parts) - stars > _MOST_WORDS:
            raise UsageError(f"{text!r} has more than {_MOST_WORDS} words in braces")
        self.exact = None if self._keys else self.fill({})
        self._regex = re.compile(self._expression(), re.DOTALL) if self._keys else None

    def _expression(self) -> str:
        stretches, seen = [""], set()
        for part in self._parts:
            if isinstance(part, str):
                stretches[-1] += re.escape(part)
                continue
            group = f"g{self._keys.index(part[0])}"
            if type(part[0]) is int:
                stretches.append(f"(?P<{group}>.*?)")
            else:
                stretches[-1] += f"(?P={group})" if group in seen else f"(?P<{group}>[^./]+)"
            seen.add(group)
        # A star takes as little as it can and, but for the last, never tries again: stars that
        # all backtrack take time exponential in their number.
        first, *middle, last = stretches if len(stretches) > 1 else ["", *stretches]
        return first + "".join(f"(?>{stretch})" for stretch in middle) + last

    def match(self, name: str) -> Captures | None:
        if self._regex is None:
            return {} if name == self.exact else None
        found = self._regex.fullmatch(name)
        return dict(zip(self._keys, found.groups(), strict=True)) if found else None

    def fill(self, captures: Captures) -> str:
        if any(key not in captures for key in self._keys):
            raise UsageError(f"{self.text!r} has a wildcard that the first `from` lacks")
        return "".join(part if isinstance(part, str) else captures[part[0]] for part in self._parts)


class Patterns:
    """`name in patterns` is whether any of them matches."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.all = [Pattern(text) for text in texts]
        self._exact = {pattern.exact for pattern in self.all}
        self._wild = [pattern for pattern in self.all if pattern.exact is None]

    def __contains__(self, name: str) -> bool:
        return name in self._exact or any(p.match(name) is not None for p in self._wild)
