"""Applying rules to a checkpoint, and accounting for what they did."""

from difflib import get_close_matches

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import CheckpointError, RefusedError
from ckptfmt._rules.draft import Draft
from ckptfmt._rules.move_rule import Mover
from ckptfmt._rules.outcome import Outcome
from ckptfmt._rules.patterns import Captures, Pattern, Patterns
from ckptfmt._rules.rules import AddPrefix, Drop, Move, Rule, Rules, Select, StripPrefix, listed
from ckptfmt._rules.steps import Cast


def apply(checkpoint: Checkpoint, rules: Rules) -> Outcome:
    outcome = Outcome(checkpoint)
    if not rules.rules:
        return outcome
    draft = Draft(checkpoint)
    for index, rule in enumerate(rules.rules):
        try:
            _apply_one(rule, draft, outcome, rules._place(index))
        except CheckpointError as error:
            raise RefusedError(f"{rules._place(index)}: {error.message}") from None
    outcome.checkpoint = draft.finished()
    return outcome


def _apply_one(rule: Rule, draft: Draft, outcome: Outcome, place: str) -> None:
    if isinstance(rule, Select | Drop):
        _drop(rule, draft, outcome)
        return
    if isinstance(rule, Move):
        move, jobs = rule, _jobs(rule, draft)
    else:
        move, jobs = Move("*", "*"), [([old], [new]) for old, new in _prefixed(rule, draft).items()]
    mover = Mover(move, draft)
    changes = mover.run(jobs)
    outcome.changes += changes
    outcome.dropped += mover.dropped
    outcome.stranded |= {name: f"{place}: {why}" for name, why in mover.stranded.items()}
    outcome.stranded_parameters |= mover.stranded_parameters
    outcome.spent |= mover.spent
    has_wildcard = Pattern(listed(move.source)[0]).exact is None
    is_sweeping = has_wildcard and all(isinstance(step, Cast) for step in move.steps)
    for change in changes:
        if not is_sweeping or not outcome.chosen.isdisjoint(change.sources):
            outcome.chosen.update(change.targets)


def _prefixed(rule: StripPrefix | AddPrefix, draft: Draft) -> dict[str, str]:
    stem = rule.prefix.rstrip("./")
    if isinstance(rule, AddPrefix):
        prefix = rule.prefix if stem != rule.prefix else f"{stem}."
        return {name: prefix + name for name in draft.weights}
    prefixed = [name for name in draft.weights if name.startswith((f"{stem}.", f"{stem}/"))]
    if not prefixed:
        raise _no_match(f"{stem}.*", list(draft.weights))
    return {name: name[len(stem) + 1 :] for name in prefixed}


def _matches(pattern: Pattern, draft: Draft) -> dict[str, Captures]:
    """Only a pattern that begins as a slot's flat name does can match slots."""
    if pattern.exact in draft.weights:
        return {pattern.exact: {}}
    names = list(draft.weights)
    if pattern.text.startswith("optimizers/"):
        names += [flat for flat, _ in draft.slot_keys()]
    found = {name: captures for name in names if (captures := pattern.match(name)) is not None}
    if not found:
        raise _no_match(pattern.text, names)
    return found


def _no_match(pattern: str, names: list[str]) -> RefusedError:
    close = get_close_matches(pattern, names[:10_000], 1, 0.3) or names[:1]
    example = f"; the nearest name is {close[0]!r}" if close else ""
    return RefusedError(f"{pattern!r} matches nothing{example}")


def _jobs(rule: Move, draft: Draft) -> list[tuple[list[str], list[str]]]:
    sources = [Pattern(text) for text in listed(rule.source)]
    targets = sources if rule.to is None else [Pattern(text) for text in listed(rule.to)]
    return [
        (
            [pattern.fill(captures) for pattern in sources],
            [pattern.fill(captures) for pattern in targets],
        )
        for captures in _matches(sources[0], draft).values()
    ]


def _drop(rule: Select | Drop, draft: Draft, outcome: Outcome) -> None:
    patterns = Patterns(listed(rule.names)).all
    matched = {name: None for pattern in patterns for name in _matches(pattern, draft)}
    names = (
        list(matched) if isinstance(rule, Drop) else [n for n in draft.weights if n not in matched]
    )
    for name in names:
        if name in draft.weights:
            outcome.dropped += [name, *draft.remove(name)]
        elif (key := draft.slot_key(name)) and key[1] in draft.optimizers[key[0]].slots:
            del draft.optimizers[key[0]].slots[key[1]][key[2]]
            outcome.dropped.append(name)
