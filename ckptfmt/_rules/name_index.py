"""Finding the names that a pattern matches, without trying it on all of them."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from itertools import count

from ckptfmt._rules.patterns import Captures, Pattern, terms_of

# A few patterns are tried on every name sooner than the names are indexed.
_SCANS_BEFORE_INDEXING = 8


class NameIndex:
    """Names in the order in which they were added."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._next_position = count()
        self._positions = {name: next(self._next_position) for name in names}
        self._scans = 0

    @cached_property
    def _by_term(self) -> dict[str, set[str]]:
        """A term → the names that have it. Those that have been removed may still be there."""
        by_term = defaultdict(set)
        for name in self._positions:
            for term in terms_of(name):
                by_term[term].add(name)
        return by_term

    def add(self, name: str) -> None:
        """Add a name at the end, unless it is there."""
        self._positions.setdefault(name, next(self._next_position))
        if self._scans > _SCANS_BEFORE_INDEXING:
            for term in terms_of(name):
                self._by_term[term].add(name)

    def remove(self, name: str) -> None:
        del self._positions[name]

    def matches(self, pattern: Pattern) -> dict[str, Captures]:
        """Return each name that a pattern matches, in order, with its captures."""
        if pattern.exact is not None:
            return {pattern.exact: {}} if pattern.exact in self._positions else {}
        return pattern.matches(self._candidates(pattern))

    def _candidates(self, pattern: Pattern) -> Iterable[str]:
        self._scans += 1
        if self._scans <= _SCANS_BEFORE_INDEXING or not pattern.terms:
            return self._positions
        rarest, *others = sorted((self._by_term[term] for term in pattern.terms), key=len)
        names = [name for name in rarest.intersection(*others) if name in self._positions]
        return sorted(names, key=self._positions.__getitem__)
