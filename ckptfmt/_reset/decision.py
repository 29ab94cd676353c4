"""The one place where the policies are applied: findings in, and a report or a refusal out."""

from collections.abc import Iterable, Sequence, Set
from typing import TypeVar

from ckptfmt._model.errors import RefusedError, printable
from ckptfmt._model.findings import (
    Assignment,
    Caution,
    Conflict,
    Constant,
    Doubt,
    Finding,
    Misfit,
    Note,
    Unfilled,
    Unplaced,
    Unproven,
)
from ckptfmt._model.options import Spelling, option
from ckptfmt._model.report import Change, counted
from ckptfmt._optimizers.verdict import Handover
from ckptfmt._reset.kept_layers import suggestion
from ckptfmt._reset.policy import Policy
from ckptfmt._reset.report import Item, ResetReport
from ckptfmt._rules.outcome import Outcome
from ckptfmt._rules.patterns import Patterns
from ckptfmt._rules.rules import Rules, listed

_Kind = TypeVar("_Kind")

_WEIGHT_ROLES = ("weight", "buffer")
_MAP = Spelling("--map OLD=NEW", "map={OLD: NEW}")


class Excuses:
    """The names that may be left over whatever the policies are: the rules or the target say so."""

    def __init__(self, rules: Rules, outcome: Outcome, optional: Set[str]) -> None:
        self._ignore_extra = Patterns(listed(rules.ignore_extra))
        self._keep_missing = Patterns(listed(rules.keep_missing))
        self._optional = optional
        # What a rule left of a tied weight has been used, under its other name.
        weights = outcome.checkpoint.weights
        self._spent = {name for name in weights if weights[name]._identity in outcome.spent}

    def may_ignore(self, name: str | None) -> bool:
        """Tell whether the source's tensor of this name may go unused."""
        if name is None:
            return False
        return name in self._optional or name in self._spent or name in self._ignore_extra

    def may_keep(self, name: str | None) -> bool:
        """Tell whether the target's tensor of this name may keep its value."""
        return name is not None and (name in self._optional or name in self._keep_missing)


def decide(
    findings: Sequence[Finding],
    policy: Policy,
    excuses: Excuses,
    changes: list[Change],
    handovers: list[Handover],
) -> ResetReport:
    """Apply the policies to all that the steps of a reset found, and return its report.

    Raises:
        RefusedError: if anything is extra, missing or in conflict. It has the report too.
    """
    ignored: list[Unplaced] = []
    extra: list[Unplaced] = []
    for unplaced in _only(Unplaced, findings):
        (ignored if _may_ignore(unplaced, policy, excuses) else extra).append(unplaced)
    kept: list[Unfilled] = []
    missing: list[Unfilled] = []
    for unfilled in _only(Unfilled, findings):
        (kept if _may_keep(unfilled, policy, excuses) else missing).append(unfilled)
    conflicts = _only(Conflict, findings)
    report = ResetReport(
        assigned=_only(Assignment, findings),
        ignored=_items(ignored),
        kept=_items(kept),
        extra=_items(extra),
        missing=_items(missing),
        constants=[constant.name for constant in _only(Constant, findings)],
        changes=changes,
        handovers=handovers,
        conflicts=[f"{text_of(conflict)}." for conflict in conflicts],
        warnings=list(dict.fromkeys(map(text_of, _only(Caution, findings)))),
        notes=list(dict.fromkeys(note.reason for note in _only(Note, findings))),
    )
    if extra or missing or conflicts:
        is_explained = any(conflict.explains_leftovers for conflict in conflicts)
        # There is no result yet that could be checked.
        moot = set(map(text_of, _only(Unproven, findings)))
        lines = [
            "refused; nothing was changed.",
            *_leftover_lines(extra, missing, is_explained),
            *report.conflicts,
            *_advice_on_doubts(conflicts),
            *_advice_on_new_layers(findings, extra, missing, policy),
            *(f"Note that {warning}." for warning in report.warnings if warning not in moot),
        ]
        error = RefusedError(lines)
        error.report = report
        raise error
    return report


def _may_ignore(unplaced: Unplaced, policy: Policy, excuses: Excuses) -> bool:
    return (
        unplaced.is_harmless
        or policy.extra == "ignore"
        or (unplaced.is_optimizer_state and policy.optimizer != "carry")
        or excuses.may_ignore(unplaced.name)
        or excuses.may_ignore(unplaced.parameter)
    )


def _may_keep(unfilled: Unfilled, policy: Policy, excuses: Excuses) -> bool:
    return (
        unfilled.is_harmless
        or policy.missing == "keep"
        or excuses.may_keep(unfilled.name)
        or excuses.may_keep(unfilled.parameter)
    )


def text_of(finding: Conflict | Caution) -> str:
    """Spell a finding and its remedies, for the command line or for Python."""
    return "; ".join([finding.reason, *map(str, finding.remedies)])


def _only(kind: type[_Kind], findings: Iterable[Finding]) -> list[_Kind]:
    return [finding for finding in findings if isinstance(finding, kind)]


def _items(leftovers: Iterable[Unplaced | Unfilled]) -> list[Item]:
    return [Item(leftover.name, leftover.role) for leftover in leftovers]


def _leftover_lines(
    extra: list[Unplaced], missing: list[Unfilled], is_explained: bool
) -> list[str]:
    """List what is extra and missing, with the options that settle it.

    If a conflict explains it, those options would not help, and slots would only bury the cause.
    """
    if is_explained:
        extra = [unplaced for unplaced in extra if not unplaced.is_optimizer_state]
        missing = [unfilled for unfilled in missing if not unfilled.is_optimizer_state]
    lines = []
    if extra:
        lines.append(f"The target has no place for {counted(len(extra), 'extra tensor')}:")
        lines += _table(extra)
        if not is_explained:
            lines.append(_advice_on_extra(extra))
    if missing:
        lines.append(f"The source has no value for {counted(len(missing), 'missing tensor')}:")
        lines += _table(missing)
        if not is_explained:
            lines.append(_advice_on_missing(missing))
    return lines


def _advice_on_extra(extra: list[Unplaced]) -> str:
    options = str(option("extra", "ignore"))
    if any(unplaced.is_optimizer_state for unplaced in extra):
        options = f"{option('optimizer', 'ignore')} or {options}"
    return f"Leave them out with {options}, or place one with {_MAP}."


def _advice_on_missing(missing: list[Unfilled]) -> str:
    options = str(option("missing", "keep"))
    if any(unfilled.is_optimizer_state for unfilled in missing):
        options = f"{option('optimizer', 'ignore')}, {option('optimizer', 'fresh')} or {options}"
    if all(unfilled.is_state for unfilled in missing):  # A map moves only weights and slots.
        return f"Pass each under the keyword that it was saved with, or go without with {options}."
    return f"Go without them with {options}, or fill one with {_MAP}."


def _advice_on_doubts(conflicts: list[Conflict]) -> list[str]:
    if not conflicts or not all(isinstance(conflict, Doubt) for conflict in conflicts):
        return []
    return [
        f"Or pass {option('check')}: if the new graph gives the model's outputs, it is written."
    ]


def _advice_on_new_layers(
    findings: Sequence[Finding], extra: list[Unplaced], missing: list[Unfilled], policy: Policy
) -> list[str]:
    """Name the one option that starts a layer anew, if it has another shape or another name."""
    misfits = [misfit.name for misfit in _only(Misfit, findings)]
    gone = [leftover.name for leftover in extra if leftover.role in _WEIGHT_ROLES]
    new = [leftover.name for leftover in missing if leftover.role in _WEIGHT_ROLES]
    if policy.keep is None or not (misfits or (gone and new)):
        return []
    assigned = {assignment.target for assignment in _only(Assignment, findings)}
    sound = {name for name in assigned.difference(misfits) if not name.startswith("optimizers/")}
    keep = suggestion([*misfits, *gone, *new], sound)
    return [f"For a new head, {printable(keep)} leaves those weights as they are."] if keep else []


def _table(leftovers: Sequence[Unplaced | Unfilled]) -> list[str]:
    width = min(60, max(len(leftover.name) for leftover in leftovers))
    return [
        f"  {printable(leftover.name):{width}}  {printable(leftover.role)}"
        for leftover in leftovers
    ]
