"""A live torch run as the target of a reset."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, Self

from ckptfmt._live.arguments import RestoreOptions, named_optimizers
from ckptfmt._live.filler import suiting
from ckptfmt._live.ranks import ALONE, Ranks
from ckptfmt._live.restore import LiveTarget
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import CheckpointError, MixtureError, quote_names, warn
from ckptfmt._model.findings import Caution, Finding, Note
from ckptfmt._model.frozen_weights import Signatures
from ckptfmt._model.tensor import Tensor
from ckptfmt._reset.policy import Policy
from ckptfmt._reset.target import Plan, View
from ckptfmt._reset.undo import Undo
from ckptfmt._storage.parallel_reads import Reader
from ckptfmt.torch import (
    _frozen,
    _gradients,
    _plateaus,
    _rng,
    _schedulers,
    _settings,
    _sharding,
    _tensors,
    _wrappers,
)
from ckptfmt.torch._distributed.resizing import Share, share_of
from ckptfmt.torch._initial_slots import with_initial_slots
from ckptfmt.torch._objects import TorchFiller
from ckptfmt.torch._run import Run, modules_among
from ckptfmt.torch._saved_names import start_lazy_averages
from ckptfmt.torch._state import NewState, pair_state
from ckptfmt.torch._tensors import Writes
from ckptfmt.torch._unmade import UnmadeWeights
from ckptfmt.torch._weights import WeightLoader


class TorchTarget(LiveTarget):
    """The arguments of `restore`.

    Objects and optimizers are loaded while staging, since that can be undone. The values of
    tensors are only verified then, and overwrite the live ones at the commit.
    """

    # These depend on the source, and are set by `view`.
    _share: Share
    _run: Run
    _weights: WeightLoader
    # The run's weights and optimizers as they will be; set by `prepare`.
    _result: Checkpoint

    def __init__(
        self,
        model: Any,
        optimizers: Any,
        objects: Mapping[str, Any],
        options: RestoreOptions,
        ranks: Ranks = ALONE,
    ) -> None:
        super().__init__(options, ranks)
        self._model, self._optimizers, self._objects = model, optimizers, objects
        self._state = NewState()
        self._writes: Writes = []
        self._reader = Reader()

    @classmethod
    def of_model(cls, model: Any, policy: Policy) -> Self:
        """Make the target of `reset_weights`."""
        return cls(model, None, {}, RestoreOptions(policy=policy, moves_state=False))

    @property
    def trains(self) -> bool:
        by_keyword = any(map(_wrappers.is_optimizer, self._objects.values()))
        return by_keyword or bool(named_optimizers(self._optimizers))

    def current_weights(self) -> Mapping[str, Tensor]:
        return Run(self._model, self._optimizers, self._objects).checkpoint().weights

    def view(self, source: Checkpoint, undo: Undo) -> View:
        policy = self.options.policy
        self._share = share_of(source, self._objects, self.ranks)
        source = self._share.checkpoint
        slots_from = None if policy.optimizer == "ignore" else source
        modules = modules_among(self._model, self._share.objects)
        start_lazy_averages(modules, source, undo)
        unmade = UnmadeWeights(modules.values(), undo)
        self._run = Run(self._model, self._optimizers, self._share.objects, slots_from)
        self._weights = WeightLoader(self._run, unmade)
        view = self._weights.view(source, has_rules=bool(policy.rules.rules))
        resumes = self.options.carries and bool(self._run.optimizers or self._objects)
        kind = Caution if resumes else Note
        caveats: list[Finding] = [kind(text) for text in self._share.caveats]
        return replace(view, findings=[*view.findings, *caveats])

    def signatures_of(self, weights: Mapping[str, Tensor]) -> Signatures:
        return _frozen.signatures_of({name: self._run.weights[name] for name in weights})

    def prepare(self, plan: Plan) -> list[Finding]:
        self._result = plan.result
        findings: list[Finding] = []
        if self.options.policy.optimizer == "fresh":
            self._result, findings = with_initial_slots(self._run, plan.view.target, plan.result)
        if not self.options.moves_state:
            return findings
        options = replace(self.options, global_rng=False) if self._share.keeps_rng else self.options
        self._state, state_findings = pair_state(
            self._run, plan, options, trains=self.trains, keeps_loaders=self._share.is_resized
        )
        self.rest = self._state.rest
        return [*findings, *state_findings]

    def stage(self, plan: Plan, undo: Undo) -> list[Caution]:
        run, result, state = self._run, self._result, self._state
        if not self.options.moves_state:
            self._warn_of_other_entries()
        undo.append(partial(_rng.set_global_state, _rng.global_state()))
        writes = self._weights.stage(plan, result, state.module_entries, undo)
        new_weights = ((live, result.weights[name]) for name, live in run.weights.items())
        TorchFiller(new_weights, undo).fill_all(run.objects, state.objects)
        for name, optimizer in run.optimizers.items():
            if result.optimizers[name] is not plan.view.target.optimizers[name]:
                with suiting(f"optimizer {name!r}"):
                    optimizer.load(result.optimizers[name], writes, undo)
        for scheduler, steps in state.advances:
            with suiting(f"the new schedule of {type(scheduler).__name__}"):
                _schedulers.advance(scheduler, steps, undo)
        for live, rates in state.rates:
            _plateaus.set_rates(live, rates, undo)
        for name, gradient in state.gradients.items():
            with suiting(f"the gradient of {name!r}"):
                _gradients.load(run.weights[name], gradient, writes, undo)
        if plan.view.source._reads_over_network:  # An outage must not strike during the commit.
            writes = _tensors.held_in_memory(writes)
        undo.append(self._reader.close)
        _tensors.check_writes(writes, self._reader)
        if state.generators is not None:
            with suiting("the global generators"):  # A trial: the commit sets them again.
                _rng.set_global_state(state.generators)
        self._writes = writes
        _frozen.note_base(run.weights, plan.skipped)
        return self._weights.finish()

    def commit(self) -> None:
        try:
            with closing(self._reader):
                _tensors.write(self._writes, self._reader)
        except CheckpointError as error:  # It was read and verified a moment ago.
            raise MixtureError(
                f"{error.message.rstrip('.')}. That happened while the live tensors were being "
                "overwritten, so they are now a mixture; restore again before you use them",
                path=error.path,
            ) from error
        if not self.options.moves_state:
            return
        for optimizer in named_optimizers(self._optimizers).values():
            _sharding.share_settings(optimizer)
        for optimizer, settings in self._state.built_with:
            _settings.inherit(optimizer, settings)
        if self.options.policy.optimizer != "ignore":
            for module, _ in self._run.modules.values():
                _sharding.drop_hidden_gradients(module.live)
        if self._state.generators is not None:  # Last, after all that may draw from them.
            _rng.set_global_state(self._state.generators)

    def _warn_of_other_entries(self) -> None:
        others = [name for module, _ in self._run.modules.values() for name in module.others]
        if others:
            warn(
                f"{quote_names(others)}: not dense tensors, so a reset leaves them as they are; "
                "ckptfmt.torch.restore sets them too"
            )
