"""A run's state: the models' seed generators and metrics, and what is passed by keyword."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ckptfmt._frameworks.keras import layout
from ckptfmt._frameworks.keras.layer_classes import numbered
from ckptfmt._live import configs
from ckptfmt._live.arguments import RestoreOptions
from ckptfmt._live.changed_settings import between, put_back
from ckptfmt._live.generators import GLOBAL_RNG
from ckptfmt._live.state import check_fillable, share_out
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import UsageError, quote_names
from ckptfmt._model.findings import Caution, Finding, Note
from ckptfmt._model.flat import Namer
from ckptfmt.keras import _objects
from ckptfmt.keras._run import Run
from ckptfmt.keras._variables import distinct, read

# Where a checkpoint's state has what the models hold besides weights.
SEEDS, RUNNING = "seed_generators", "running_variables"

# Each variable with the value that it is to get.
_Values = list[tuple[Any, Any]]


@dataclass(frozen=True)
class NewState:
    """What a restore sets besides weights and optimizers.

    Attributes:
        objects: keyword → the object's state.
        variables: those of seed generators, metrics and stateful RNNs, each with its value.
        generators: the state of the global generators, if they are to be set.
        rest: what goes back to the caller.
    """

    objects: Mapping[str, Any] = field(default_factory=dict)
    variables: _Values = field(default_factory=list)
    generators: Mapping[str, Any] | None = None
    rest: dict[Any, Any] = field(default_factory=dict)


def seed_variables(run: Run) -> list[Any]:
    """Return the variables of the layers' seed generators, in the order of the layers."""
    models = [model.live for model in run.models.values()]
    weights = {id(weight) for model in models for weight in model.weights}
    variables = [variable for model in models for variable in model.variables]
    return distinct(variable for variable in variables if id(variable) not in weights)


def _running_variables(run: Run) -> dict[str, Any]:
    """Return the variables of metrics and of stateful RNNs, by name."""
    namer, variables = Namer(), {}
    for prefix, model in run.models.items():
        for variable in distinct(model.live.metrics_variables):
            # A metric's default name is numbered by the process.
            path = "/".join(numbered(step)[0] for step in variable.path.split("/")[-2:])
            variables[namer.claim(prefix + path)] = variable
        for variable in model.recurrent_states:
            variables[namer.claim(f"{prefix}recurrent_state")] = variable
    return variables


def model_state(run: Run) -> dict[str, Any]:
    """Return the state that the models hold besides their weights."""
    state = {
        SEEDS: [read(variable).tolist() for variable in seed_variables(run)],
        RUNNING: {name: read(variable) for name, variable in _running_variables(run).items()},
    }
    return {key: value for key, value in state.items() if value}


def keyword_state(run: Run) -> dict[str, Any]:
    """Return the state of all that was passed by keyword."""
    if taken := run.objects.keys() & {SEEDS, RUNNING}:
        raise UsageError(f"the keyword {taken.pop()!r} is taken; choose another")
    return {key: _objects.state_of(value, key) for key, value in run.objects.items()}


def pair_state(
    run: Run, source: Checkpoint, options: RestoreOptions
) -> tuple[NewState, list[Finding]]:
    """Return the state that a run is to get, and what was found."""
    check_fillable(run.objects, _objects.KINDS)
    shares = share_out(
        source, run.objects, options, origin=layout.NAME, trains=bool(run.optimizers)
    )
    saved = _objects.in_memory(dict(source.state))
    variables, findings = [], list(shares.findings)
    if options.carries:
        seeds, seed_findings = _pair_seeds(run, saved.get(SEEDS, []))
        running, running_findings = _pair_running(run, saved.get(RUNNING, {}))
        variables = [*seeds, *running]
        findings += [*seed_findings, *running_findings]
    objects, unclaimed = {}, list(shares.unclaimed)
    for keyword, key in shares.keys.items():
        live = run.objects[keyword]
        is_config = configs.holds_settings(keyword, live) and not _objects.KINDS.stateful_in(live)
        if is_config and options.policy.keep_hyperparameters:
            unclaimed.append(key)
            continue
        if is_config and options.tells_of_changes:
            findings += put_back(keyword, between(_objects.state_of(live, keyword), saved[key]))
        objects[keyword] = saved[key]
    state = NewState(
        objects=objects,
        variables=variables,
        generators=saved[GLOBAL_RNG] if shares.sets_generators else None,
        rest={key: saved[key] for key in unclaimed if key not in (SEEDS, RUNNING)},
    )
    return state, findings


def _pair_seeds(run: Run, saved: list[Any]) -> tuple[_Values, list[Finding]]:
    live = seed_variables(run)
    if len(live) == len(saved):
        return list(zip(live, saved, strict=True)), []
    if not live or not run.optimizers:
        return [], []
    reason = (
        f"the source has the state of {len(saved)} seed generators, and the model has "
        f"{len(live)}, so dropout and the like won't draw as they would have"
    )
    return [], [Caution(reason)]


def _pair_running(run: Run, saved: dict[str, Any]) -> tuple[_Values, list[Finding]]:
    live = _running_variables(run)
    values, unplaced = [], []
    for name, value in saved.items():
        if name in live and tuple(live[name].shape) == value.shape:
            values.append((live[name], value))
        else:
            unplaced.append(name)
    if not unplaced:
        return values, []
    reason = (
        f"the variables {quote_names(unplaced)} have no place; Keras makes those of compiled "
        "metrics at the first batch"
    )
    return values, [Note(reason)]
