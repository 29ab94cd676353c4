"""Applying rules to a checkpoint, and accounting for what they did."""

from difflib import get_close_matches

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import CheckpointError, RefusedError
from ckptfmt._rules.draft import Draft
from ckptfmt._rules.move_rule import Job, Moved, move
from ckptfmt._rules.outcome import Outcome
from ckptfmt._rules.patterns import Captures, Pattern
from ckptfmt._rules.rules import AddPrefix, Drop, Move, Rule, Rules, Select, StripPrefix, listed
from ckptfmt._rules.steps import only_casts

# What a change of prefix does to each weight that it renames.
_RENAMING = Move("*", "*")
_MOST_NAMES_TO_COMPARE = 10_000


def apply(checkpoint: Checkpoint, rules: Rules) -> Outcome:
    """Apply rules, one after the other. No tensor is read until the result's are."""
    outcome = Outcome(checkpoint)
    if not rules.rules:
        return outcome
    draft = Draft(checkpoint)
    for index, rule in enumerate(rules.rules):
        position = rules._position(index)
        try:
            moved = _apply_rule(rule, draft)
        except CheckpointError as error:
            raise RefusedError(f"{position}: {error.message}") from None
        outcome.changes += moved.changes
        outcome.dropped += moved.dropped
        outcome.spent |= moved.spent
        for flat_name, stranded in moved.stranded.items():
            outcome.stranded[flat_name] = f"{position}: {stranded.reason}"
            outcome.stranded_parameters[flat_name] = stranded.parameter
        is_deliberate = _is_deliberate(rule)
        for change in moved.changes:
            if is_deliberate or not outcome.chosen.isdisjoint(change.sources):
                outcome.chosen.update(change.targets)
    outcome.checkpoint = draft.finished()
    return outcome


def _apply_rule(rule: Rule, draft: Draft) -> Moved:
    match rule:
        case Move():
            return move(rule, _jobs(rule, draft), draft)
        case AddPrefix(prefix):
            return move(_RENAMING, _adding_prefix(prefix, draft), draft)
        case StripPrefix(prefix):
            return move(_RENAMING, _stripping_prefix(prefix, draft), draft)
        case Drop(patterns):
            return Moved(dropped=_drop(_matching_names(listed(patterns), draft), draft))
        case Select(patterns):
            selected = set(_matching_names(listed(patterns), draft))
            others = [name for name in draft.weights if name not in selected]
            return Moved(dropped=_drop(others, draft))


def _is_deliberate(rule: Rule) -> bool:
    """Tell whether a rule spells out its name or has real steps, unlike a sweeping renaming."""
    if not isinstance(rule, Move):
        return False
    return Pattern(listed(rule.source)[0]).exact is not None or not only_casts(rule.steps)


def _jobs(rule: Move, draft: Draft) -> list[Job]:
    """Return a job for each name that the rule's first pattern matches."""
    sources = [Pattern(text) for text in listed(rule.source)]
    targets = sources if rule.to is None else [Pattern(text) for text in listed(rule.to)]
    return [
        Job(
            [pattern.fill(captures) for pattern in sources],
            [pattern.fill(captures) for pattern in targets],
        )
        for captures in _matches(sources[0], draft).values()
    ]


def _adding_prefix(prefix: str, draft: Draft) -> list[Job]:
    if not prefix.endswith((".", "/")):
        prefix += "."
    return [Job([name], [prefix + name]) for name in draft.weights]


def _stripping_prefix(prefix: str, draft: Draft) -> list[Job]:
    stem = prefix.rstrip("./")
    names = [name for name in draft.weights if name.startswith((f"{stem}.", f"{stem}/"))]
    if not names:
        raise _no_match(f"{stem}.*", list(draft.weights))
    return [Job([name], [name[len(stem) + 1 :]]) for name in names]


def _drop(names: list[str], draft: Draft) -> list[str]:
    """Remove weights and slots, and return the flat names of all that went."""
    dropped = []
    for name in names:
        if name in draft.weights:
            dropped += [name, *draft.remove(name)]
            continue
        key = draft.slot_key(name)
        # A slot is gone already if its weight was dropped before it.
        if key and key.parameter in draft.optimizers[key.optimizer].slots:
            draft.remove_slot(key)
            dropped.append(name)
    return dropped


def _matching_names(patterns: list[str], draft: Draft) -> list[str]:
    """Return the names that any of the patterns matches. Each must match some."""
    return list(dict.fromkeys(name for text in patterns for name in _matches(Pattern(text), draft)))


def _matches(pattern: Pattern, draft: Draft) -> dict[str, Captures]:
    """Return each name that a pattern matches, with its captures. Refuse if there is none.

    Only a pattern that begins as a slot's flat name does can match slots.
    """
    if pattern.exact in draft.weights:
        return {pattern.exact: {}}
    wants_slots = pattern.text.startswith("optimizers/")
    matches = draft.weight_names.matches(pattern)
    if wants_slots:
        matches |= draft.matching_slots(pattern)
    if not matches:
        slot_names = draft.slot_names() if wants_slots else []
        raise _no_match(pattern.text, [*draft.weights, *slot_names])
    return matches


def _no_match(pattern: str, names: list[str]) -> RefusedError:
    if not names:
        return RefusedError(f"{pattern!r} matches nothing")
    close = get_close_matches(pattern, names[:_MOST_NAMES_TO_COMPARE], n=1, cutoff=0.3)
    nearest = close[0] if close else names[0]
    return RefusedError(f"{pattern!r} matches nothing; the nearest name is {nearest!r}")
