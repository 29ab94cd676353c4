"""A run's state: the models' seed generators and metrics, and what is passed by keyword."""

from typing import Any

from ckptfmt._frameworks.keras import layout
from ckptfmt._frameworks.keras.layer_classes import numbered
from ckptfmt._live.generators import GLOBAL_RNG
from ckptfmt._live.restore import NO_RANDOM_STATE
from ckptfmt._live.undo import Undo, refusing
from ckptfmt._model.checkpoint import Checkpoint, layout_of
from ckptfmt._model.errors import UsageError, quote_names
from ckptfmt._model.flat import Namer
from ckptfmt._reset.policy import Policy
from ckptfmt._reset.report import Item, ResetReport
from ckptfmt.keras import _objects, _rng
from ckptfmt.keras._run import Run
from ckptfmt.keras._variables import distinct, read

SEEDS, RUNNING = "seed_generators", "running_variables"
# In the origin's layout: the keywords of the objects that have a state.
OBJECTS = "objects"


def seeds_of(run: Run) -> list[Any]:
    """The variables of the layers' seed generators, in the order of the layers."""
    models = [model.live for model in run.models.values()]
    weights = {id(weight) for model in models for weight in model.weights}
    return distinct(v for model in models for v in model.variables if id(v) not in weights)


def _running_variables(run: Run) -> dict[str, Any]:
    """Those of metrics and of stateful RNNs."""
    namer, found = Namer(), {}
    for prefix, model in run.models.items():
        for variable in distinct(model.live.metrics_variables):
            # A metric's default name is numbered by the process.
            path = "/".join(numbered(step)[0] for step in variable.path.split("/")[-2:])
            found[namer.claim(prefix + path)] = variable
        found |= {namer.claim(f"{prefix}recurrent_state"): v for v in model.recurrent_states}
    return found


def model_state(run: Run) -> dict[str, Any]:
    state = {
        SEEDS: [read(variable).tolist() for variable in seeds_of(run)],
        RUNNING: {name: read(variable) for name, variable in _running_variables(run).items()},
    }
    return {key: value for key, value in state.items() if value}


def keyword_state(run: Run) -> dict[str, Any]:
    if taken := run.objects.keys() & {SEEDS, RUNNING}:
        raise UsageError(f"the keyword {taken.pop()!r} is taken; choose another")
    return {key: _objects.state_of(value, key) for key, value in run.objects.items()}


class SavedState:
    """Shares a checkpoint's state out, and writes what is lacking into the report.

    Attributes:
        rest: what no object takes.
    """

    def __init__(
        self, run: Run, saved: Checkpoint, policy: Policy, global_rng: bool, report: ResetReport
    ) -> None:
        self._run, self._report = run, report
        self.rest: dict[Any, Any] = _objects.in_memory(dict(saved.state))
        self._states = self._by_keyword(policy)
        self._variables: list[tuple[Any, Any]] = []
        seeds, running = self.rest.pop(SEEDS, []), self.rest.pop(RUNNING, {})
        generators = self.rest.pop(GLOBAL_RNG, None)
        self._generators = generators if global_rng else None
        if global_rng and generators is None:
            report.notes.append(NO_RANDOM_STATE)
        if policy.optimizer != "carry":
            return
        self._take_seeds(seeds)
        self._take_running(running)
        objects = layout_of(saved, layout.NAME).get(OBJECTS, ())
        if run.optimizers and (forgotten := [key for key in self.rest if key in objects]):
            report.warnings.append(f"{quote_names(forgotten)}: saved, but not passed to restore")

    def _by_keyword(self, policy: Policy) -> dict[str, Any]:
        for key, value in self._run.objects.items():
            if not _objects.can_fill(value):
                raise UsageError(
                    f"{key} is a {type(value).__name__}, which cannot be changed in place; "
                    f"leave it out, and read restore(...).state[{key!r}]"
                )
            if key not in self.rest:
                listed = self._report.kept if policy.missing == "keep" else self._report.missing
                listed.append(Item(f"state/{key}", "state"))
        return {key: self.rest.pop(key) for key in self._run.objects if key in self.rest}

    def _take_seeds(self, saved: list[Any]) -> None:
        live = seeds_of(self._run)
        if len(live) == len(saved):
            self._variables += zip(live, saved, strict=True)
        elif live and self._run.optimizers:
            self._report.warnings.append(
                f"the source has the state of {len(saved)} seed generators, and the model has "
                f"{len(live)}, so dropout and the like won't draw as they would have"
            )

    def _take_running(self, saved: dict[str, Any]) -> None:
        live = _running_variables(self._run)
        fitting = [n for n in saved if n in live and tuple(live[n].shape) == saved[n].shape]
        self._variables += [(live[name], saved[name]) for name in fitting]
        if left := [name for name in saved if name not in fitting]:
            self._report.notes.append(
                f"the variables {quote_names(left)} have no place; Keras makes those of "
                "compiled metrics at the first batch"
            )

    def load(self, undo: Undo) -> None:
        for key, state in self._states.items():
            with refusing(f"the saved state doesn't suit {key}"):
                _objects.fill(self._run.objects[key], state, undo)
        with refusing("the saved seeds and metrics don't suit the model"):
            variables = _objects.variable_accessors([live for live, _ in self._variables])
            _objects.set_state(variables, [value for _, value in self._variables], undo)
        if self._generators is not None:  # Last, since all else may draw from them.
            with refusing("the saved state doesn't suit the global generators"):
                _rng.set_global_generators(self._generators)
