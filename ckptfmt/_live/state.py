"""Sharing a checkpoint's state out among the objects that are passed to `restore`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckptfmt._live.arguments import RestoreOptions, misspelt
from ckptfmt._live.generators import GLOBAL_RNG
from ckptfmt._live.objects import ObjectKinds
from ckptfmt._model.checkpoint import Checkpoint, layout_of
from ckptfmt._model.errors import UsageError, quote_names
from ckptfmt._model.findings import Caution, Finding, Note, Unfilled

# In the layout of an adapter's origin: the keywords of the saved objects that have a state.
OBJECTS = "objects"

_RESTORE_OPTIONS = (
    "optimizer",
    "extra",
    "missing",
    "keep",
    "rules",
    "hyperparameters",
    "bind",
    "step",
    "global_rng",
    "verify",
    "assume",
)


@dataclass(frozen=True)
class StateShares:
    """Who takes which entry of a checkpoint's state.

    Attributes:
        keys: an object's keyword → the key of its state.
        sets_generators: whether the global generators take theirs.
        unclaimed: the keys of the rest, which goes back to the caller.
    """

    keys: dict[str, Any]
    sets_generators: bool
    unclaimed: list[Any]
    findings: list[Finding]


def check_fillable(objects: Mapping[str, Any], kinds: ObjectKinds) -> None:
    """Refuse a value, passed to `restore`, that can't be changed in place."""
    for keyword, value in objects.items():
        if kinds.can_fill(value):
            continue
        advice = f"leave it out, and read restore(...).state[{keyword!r}]"
        if keyword == "epoch":
            advice = "leave it out, and read restore(...).epoch"
        elif meant := misspelt(keyword, _RESTORE_OPTIONS):
            advice = f"did you mean the option {meant}=?"
        raise UsageError(
            f"{keyword} is a {type(value).__name__}, which cannot be changed in place; {advice}"
        )


def check_spelling(values: Mapping[str, Any], source: Checkpoint) -> None:
    """Refuse a text that was never saved, under a keyword that is or looks like an option."""
    for keyword, value in values.items():
        if not isinstance(value, str) or keyword in source.state:
            continue
        if keyword in _RESTORE_OPTIONS:
            raise UsageError(f"this adapter's restore has no option {keyword}=")
        if meant := misspelt(keyword, _RESTORE_OPTIONS):
            raise UsageError(f"no {keyword} was saved; did you mean the option {meant}=?")


def share_out(
    source: Checkpoint,
    keywords: Iterable[str],
    options: RestoreOptions,
    *,
    origin: str,
    trains: bool,
    is_expected: bool = True,
    spellings: Callable[[str], Sequence[str]] = lambda keyword: [keyword],
) -> StateShares:
    """Find the saved state of each keyword and of the global generators, and report what is left.

    Args:
        origin: the name of the origin under which this adapter saves.
        trains: whether the restore has an optimizer.
        is_expected: whether the source can be expected to have every keyword.
        spellings: gives the keys that a keyword's state may be under, best first.
    """
    unclaimed = dict.fromkeys(key for key in source.state if key != GLOBAL_RNG)
    keys, absent = {}, []
    for keyword in keywords:
        key = next((key for key in spellings(keyword) if key in unclaimed), None)
        if key is None:
            absent.append(keyword)
        else:
            keys[keyword] = key
            del unclaimed[key]
    findings = absent_state(absent, is_expected=is_expected)
    has_generators = source.state.get(GLOBAL_RNG) is not None
    if options.global_rng and not has_generators:
        findings.append(Note("the file holds no random state, so a resume can't be exact"))
    saved_objects = layout_of(source, origin).get(OBJECTS, ())
    forgotten = [key for key in unclaimed if key in saved_objects]
    # Whoever leaves the optimizer behind is not resuming, and has no use for a scheduler either.
    if forgotten and options.carries and (trains or not source.optimizers):
        findings.append(Caution(f"{quote_names(forgotten)}: saved, but not passed to restore"))
    return StateShares(keys, options.global_rng and has_generators, list(unclaimed), findings)


def absent_state(paths: Sequence[str], *, is_expected: bool = True) -> list[Finding]:
    """Report state that the source lacks. It is missing only if the source should have had it."""
    findings: list[Finding] = [
        Unfilled(f"state/{path}", "state", is_harmless=not is_expected) for path in paths
    ]
    if paths and not is_expected:
        findings.append(Note(f"the source has no {quote_names(paths)}; the template's stay"))
    return findings
