"""Name patterns: `*` stands for any text, and `{word}` for one segment of a name."""

import re
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import NamedTuple

from ckptfmt._model.errors import UsageError

_TOKEN = re.compile(r"\\(?P<escaped>[*{\\])|(?P<star>\*)|\{(?P<word>\w+)\}|.", re.DOTALL)
_TERM = re.compile(r"[A-Za-z]+|[0-9]+")
_MOST_WORDS = 4

# What each wildcard stood for. A word goes by its text, and the stars are numbered from 0.
Captures = dict[str | int, str]


class _Wildcard(NamedTuple):
    """A star or a word of a pattern, with its key in `Captures`."""

    key: str | int


def literal(name: str) -> str:
    """Return the pattern that matches just this name."""
    if not re.search(r"[*\\]|\{\w+\}", name):
        return name
    return re.sub(r"([*{\\])", r"\\\1", name)


def literals(names: Collection[str]) -> str | list[str]:
    """Return the patterns for just these names as a rule takes them: one alone, or a list."""
    patterns = [literal(name) for name in names]
    return patterns[0] if len(patterns) == 1 else patterns


def terms_of(name: str) -> set[str]:
    """Return a name's runs of letters and of digits, by which names and patterns are looked up."""
    return set(_TERM.findall(name))


class Pattern:
    """A pattern, which can be matched against a name or filled in to make one.

    Attributes:
        exact: the one name that it matches, if it has no wildcard.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self._parts = _parse(text)
        keys = [part.key for part in self._parts if isinstance(part, _Wildcard)]
        if sum(isinstance(key, str) for key in keys) > _MOST_WORDS:
            raise UsageError(f"{text!r} has more than {_MOST_WORDS} words in braces")
        self._keys = list(dict.fromkeys(keys))
        self.exact = None if keys else self.fill({})
        self._regex = re.compile(self._expression(), re.DOTALL) if keys else None

    @cached_property
    def terms(self) -> set[str]:
        """The terms that every match has: those of the pattern that touch no wildcard."""
        # A plain star is no part of a term either, so taking it for a wildcard only leaves one out.
        text = "".join(part if isinstance(part, str) else "*" for part in self._parts)
        return {
            term[0]
            for term in _TERM.finditer(text)
            if "*" not in text[max(0, term.start() - 1) : term.end() + 1]
        }

    def _expression(self) -> str:
        """Return a regular expression that has one group for each key, in order."""
        stretches = [""]  # Each but the first begins with a star.
        seen_words = set()
        for part in self._parts:
            if isinstance(part, str):
                stretches[-1] += re.escape(part)
                continue
            group = f"g{self._keys.index(part.key)}"
            if isinstance(part.key, int):
                stretches.append(f"(?P<{group}>.*?)")
            elif part.key in seen_words:
                stretches[-1] += f"(?P={group})"
            else:
                stretches[-1] += f"(?P<{group}>[^./]+)"
                seen_words.add(part.key)
        # A star takes as little as it can and, but for the last, never tries again: stars that
        # all backtrack take time exponential in their number.
        stretches[1:-1] = [f"(?>{stretch})" for stretch in stretches[1:-1]]
        return "".join(stretches)

    def match(self, name: str) -> Captures | None:
        """Return what the wildcards stand for in a name; None if it doesn't match."""
        if self._regex is None:
            return {} if name == self.exact else None
        match = self._regex.fullmatch(name)
        return dict(zip(self._keys, match.groups(), strict=True)) if match else None

    def matches(self, names: Iterable[str]) -> dict[str, Captures]:
        """Return each of these names that matches, with its captures."""
        return {name: captures for name in names if (captures := self.match(name)) is not None}

    def fill(self, captures: Captures) -> str:
        """Return the name in which the wildcards stand for these texts."""
        if any(key not in captures for key in self._keys):
            raise UsageError(f"{self.text!r} has a wildcard that the first `from` lacks")
        return "".join(
            part if isinstance(part, str) else captures[part.key] for part in self._parts
        )


def _parse(text: str) -> list[str | _Wildcard]:
    """Return a pattern's plain characters and its wildcards."""
    parts: list[str | _Wildcard] = []
    stars = 0
    for token in _TOKEN.finditer(text):
        if token["star"]:
            parts.append(_Wildcard(stars))
            stars += 1
        elif token["word"]:
            parts.append(_Wildcard(token["word"]))
        elif token["escaped"]:
            parts.append(token["escaped"])
        else:
            parts.append(token[0])
    return parts


class _PatternTree:
    """Patterns filed under their sorted terms, one term to a level."""

    def __init__(self) -> None:
        self._patterns: list[Pattern] = []
        self._branches: dict[str, _PatternTree] = {}

    def add(self, pattern: Pattern) -> None:
        node = self
        for term in sorted(pattern.terms):
            node = node._branches.setdefault(term, _PatternTree())
        node._patterns.append(pattern)

    def has_match(self, name: str) -> bool:
        """Tell whether any pattern matches, trying only those whose terms the name has."""
        terms = terms_of(name) if self._branches else set()
        pending = [self]
        while pending:
            node = pending.pop()
            if any(pattern.match(name) is not None for pattern in node._patterns):
                return True
            pending += [node._branches[term] for term in terms if term in node._branches]
        return False


class Patterns:
    """Several patterns. `name in patterns` is whether any of them matches."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.all = [Pattern(text) for text in texts]
        self._exact_names = {pattern.exact for pattern in self.all}
        self._with_wildcards = _PatternTree()
        for pattern in self.all:
            if pattern.exact is None:
                self._with_wildcards.add(pattern)

    def __contains__(self, name: str) -> bool:
        return name in self._exact_names or self._with_wildcards.has_match(name)
