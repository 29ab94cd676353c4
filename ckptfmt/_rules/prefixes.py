"""Bringing a checkpoint's names in line with those of a model that was wrapped otherwise."""

from collections import Counter, defaultdict
from collections.abc import Collection, Set
from typing import NamedTuple

from ckptfmt._rules.rules import AddPrefix, Rule, StripPrefix

# About this many of the target's names are searched for in the source.
_SAMPLE_SIZE = 40
# Of the changes that these suggest, the most frequent few are tried on all the names.
_MOST_CHANGES = 8


class _PrefixChange(NamedTuple):
    """A prefix to take off the source's names, and one to put on. Either may be empty."""

    strip: str
    add: str

    def renamed(self, names: Collection[str]) -> list[str]:
        """Return the new names of those that have the old prefix."""
        if self.strip:
            prefix = f"{self.strip}."
            names = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
        return [f"{self.add}.{name}" if self.add else name for name in names]


def prefix_rules(source_names: Collection[str], target_names: Set[str]) -> list[Rule]:
    """Return the one change of prefix that makes most of the target's names match, if any does."""
    scores: Counter[_PrefixChange] = Counter()
    for change in _possible_changes(source_names, target_names):
        scores[change] = sum(name in target_names for name in change.renamed(source_names))
    (best, score), *others = scores.most_common(2)
    is_tie = any(score == runner_up for _, runner_up in others)
    # A wrapper holds all of a model, or all but its head.
    if is_tie or 2 * score <= len(target_names):
        return []
    rules: list[Rule] = []
    if best.strip:
        rules.append(StripPrefix(best.strip))
    if best.add:
        rules.append(AddPrefix(best.add))
    return rules


def _possible_changes(
    source_names: Collection[str], target_names: Collection[str]
) -> set[_PrefixChange]:
    """Return no change, and each that turns a source's name into a target's that ends alike."""
    # The last segment alone, such as "weight", says nothing.
    by_ending = defaultdict(list)
    for name in source_names:
        path = name.split(".")
        for ending in {tuple(path[-2:]), tuple(path[-1:])}:
            by_ending[ending].append(path)
    votes: Counter[_PrefixChange] = Counter()
    stride = max(1, len(target_names) // _SAMPLE_SIZE)
    for name in sorted(target_names)[::stride]:
        target = name.split(".")
        sources = by_ending.get(tuple(target[-2:]), [])
        if len(target) > 1 and target[-1] in source_names:
            sources = [*sources, target[-1:]]
        for source in sources:
            shared = _common_ending(source, target)
            votes[_PrefixChange(".".join(source[:-shared]), ".".join(target[:-shared]))] += 1
    return {_PrefixChange("", ""), *(change for change, _ in votes.most_common(_MOST_CHANGES))}


def _common_ending(first: list[str], second: list[str]) -> int:
    """Return the number of segments at their ends that two paths share."""
    count = 0
    while count < min(len(first), len(second)) and first[-1 - count] == second[-1 - count]:
        count += 1
    return count
