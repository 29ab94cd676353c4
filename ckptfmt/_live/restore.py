"""The options, the source and the result of a live run's `restore`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal, cast

from ckptfmt._files import io
from ckptfmt._live.manager.manager import Manager
from ckptfmt._live.ranks import ALONE, Ranks
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import RefusedError, UsageError
from ckptfmt._reset.policy import ExtraPolicy, MissingPolicy, NameMap, Policy
from ckptfmt._reset.report import ResetReport
from ckptfmt._rules.files import RulesLike, as_rules
from ckptfmt._storage.files import Location

HyperparameterPolicy = Literal["restore", "keep"]

NO_RANDOM_STATE = "the file holds no random state, so a resume can't be exact"


@dataclass(frozen=True)
class Restored:
    """What `restore` found.

    Attributes:
        state: the saved values that no object took, such as numbers passed to `save`.
        report: what became of every tensor.
    """

    step: int | None
    epoch: int | None
    state: dict[Any, Any]
    report: ResetReport


def restore_policy(
    *,
    optimizer: str | None,
    extra: ExtraPolicy,
    missing: MissingPolicy,
    map: NameMap,
    rules: RulesLike,
    hyperparameters: HyperparameterPolicy,
) -> Policy:
    if hyperparameters not in ("restore", "keep"):
        raise UsageError(f"hyperparameters is {hyperparameters!r}, not 'restore' or 'keep'")
    return Policy(
        optimizer=cast(Any, optimizer or "carry"),
        extra=extra,
        missing=missing,
        map=map,
        rules=as_rules(rules),
        keep_hyperparameters=hyperparameters == "keep",
        carry_averages=True,
    )


@contextmanager
def opened(
    source: Location | Checkpoint | Manager,
    *,
    verify: bool,
    assume: io.Assume,
    ranks: Ranks = ALONE,
) -> Iterator[tuple[Checkpoint, list[str]]]:
    """The checkpoint, which of a Manager is its newest, and its reader's notes."""
    with ExitStack() as stack:
        if isinstance(source, Manager):
            source = stack.enter_context(source._load(ranks))
        with ranks.together() as agree:
            read = stack.enter_context(io.opened(source, verify=verify, assume=assume))
            saved, notes = read.checkpoint, [*read.notes, *read.binding_notes]
            if len(steps := dict.fromkeys(agree(saved.step))) > 1:
                raise RefusedError(
                    f"the ranks have opened different checkpoints, of the steps {list(steps)}. "
                    "Nothing was changed."
                )
        yield saved, notes
