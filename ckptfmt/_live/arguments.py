"""The arguments that every adapter's `save` and `restore` take."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any, Literal, get_args

from ckptfmt._files import io
from ckptfmt._files.merging import AdapterLike
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import UsageError, warn
from ckptfmt._model.tree import ATOMS
from ckptfmt._optimizers.binding import Bind, BindChoice
from ckptfmt._reset.policy import ExtraPolicy, MissingPolicy, NameMap, Policy, check_choice
from ckptfmt._rules.files import RulesLike, as_rules

HyperparameterPolicy = Literal["restore", "keep"]
Keep = str | Sequence[str]

_SAVE_OPTIONS = ("step", "epoch", "global_rng", "format", "fsync", "max_shard_size")


@dataclass(frozen=True, kw_only=True)
class RestoreOptions:
    """The keywords of a `restore`, checked.

    Attributes:
        step: the save of a Manager to take, if not the one that a resume takes.
        global_rng: whether to restore the global generators.
        tells_of_changes: whether to warn of each setting that is put back to its saved value.
        moves_state: False for `reset_weights`, which sets only weights and optimizers.
    """

    policy: Policy
    step: int | None = None
    global_rng: bool = False
    verify: bool = True
    assume: io.Assume = None
    adapter: AdapterLike = None
    tells_of_changes: bool = False
    moves_state: bool = True

    @property
    def carries(self) -> bool:
        """Whether the optimizers' state is restored, so that training goes on where it stopped."""
        return self.policy.optimizer == "carry"


def check_hyperparameters(policy: HyperparameterPolicy | None) -> None:
    check_choice("hyperparameters", policy, (*get_args(HyperparameterPolicy), None))


def restore_options(
    *,
    optimizer: Any,
    extra: ExtraPolicy,
    missing: MissingPolicy,
    map: NameMap,
    rules: RulesLike,
    adapter: AdapterLike,
    keep: Keep,
    hyperparameters: HyperparameterPolicy | None,
    step: int | None,
    global_rng: bool | None,
    verify: bool,
    assume: io.Assume,
    bind: Bind | None = None,
    bind_choices: tuple[Bind, ...] = (),
) -> RestoreOptions:
    """Check the keywords of a `restore`. `optimizer` is a policy, or else the optimizer itself."""
    check_hyperparameters(hyperparameters)
    optimizer_policy: Any = optimizer if isinstance(optimizer, str) else "carry"
    policy = Policy(
        optimizer=optimizer_policy,
        extra=extra,
        missing=missing,
        map=map,
        rules=as_rules(rules),
        bind=BindChoice(bind, bind_choices),
        keep=_layers(keep),
        keep_hyperparameters=hyperparameters == "keep",
        carry_averages=True,
    )
    if global_rng is None:
        global_rng = policy.optimizer == "carry"
    return RestoreOptions(
        policy=policy,
        tells_of_changes=hyperparameters is None,
        step=step,
        global_rng=global_rng,
        verify=verify,
        assume=assume,
        adapter=adapter,
    )


def passed_adapter(adapter: Any, objects: dict[str, Any]) -> tuple[AdapterLike, dict[str, Any]]:
    """Return the LoRA to merge and the objects to restore, of which `adapter=` may be either."""
    is_file = hasattr(adapter, "read") and hasattr(adapter, "close")
    if is_file or isinstance(adapter, str | os.PathLike | Checkpoint | None):
        return adapter, objects
    return None, {**objects, "adapter": adapter}


def _layers(keep: Keep) -> tuple[str, ...]:
    layers = tuple(keep) if isinstance(keep, list | tuple | set) else (keep,)
    if not all(isinstance(layer, str) for layer in layers):
        raise UsageError("keep takes the name of a layer or a weight, a pattern, or a list of them")
    return tuple(map(str, layers))


def passed_optimizers(optimizers: Any, optimizer: Any) -> Any:
    """Return the optimizers of a `restore`, which may also be passed as `optimizer=`."""
    if isinstance(optimizer, str | None):
        return optimizers
    if optimizers is not None:
        raise UsageError("the optimizer was passed twice")
    return optimizer


def named_optimizers(given: Any) -> dict[str, Any]:
    """Name the optimizers that were passed as none, one, a list or a dict."""
    if given is None:
        return {}
    if isinstance(given, list | tuple):
        return {str(number): optimizer for number, optimizer in enumerate(given)}
    return dict(given) if isinstance(given, Mapping) else {"main": given}


def warn_of_misspelt_options(objects: Mapping[str, Any], *more_options: str) -> None:
    """Warn of a plain value, passed to `save`, whose keyword looks like a slip for an option."""
    for keyword, value in objects.items():
        if type(value) in ATOMS and (meant := misspelt(keyword, (*_SAVE_OPTIONS, *more_options))):
            warn(f"{keyword}={value!r} is saved as state; did you mean the option {meant}=?")


def misspelt(keyword: str, options: Iterable[str]) -> str | None:
    """Return the option that a keyword is a slip for. A longer name, such as `epochs`, is none."""
    for option in options:
        is_close = SequenceMatcher(None, keyword, option).ratio() >= 0.8
        if option not in keyword and (is_close or sorted(keyword) == sorted(option)):
            return option
    return None
