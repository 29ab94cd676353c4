"""A live torch run as the target of a reset."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch

from ckptfmt._live.arguments import RestoreOptions, named_optimizers
from ckptfmt._live.filler import suiting
from ckptfmt._live.ranks import ALONE, Ranks
from ckptfmt._live.restore import LiveTarget
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import CheckpointError, StorageError, quote_names, warn
from ckptfmt._model.findings import Caution, Finding, Note
from ckptfmt._model.frozen_weights import Signatures
from ckptfmt._model.roles import Role
from ckptfmt._model.tensor import Tensor
from ckptfmt._reset.policy import Policy
from ckptfmt._reset.target import Plan, View
from ckptfmt._reset.undo import Undo
from ckptfmt.torch import _frozen, _gradients, _rng, _schedulers, _sharding, _tensors, _wrappers
from ckptfmt.torch._distributed.resizing import Share, share_of
from ckptfmt.torch._initial_slots import with_initial_slots
from ckptfmt.torch._objects import TorchFiller, set_sharded_state
from ckptfmt.torch._run import Run
from ckptfmt.torch._saved_names import without_wrappers
from ckptfmt.torch._state import NewState, pair_state
from ckptfmt.torch._tensors import Writes


class TorchTarget(LiveTarget):
    """The arguments of `restore`.

    Objects and optimizers are loaded while staging, since that can be undone. The values of
    tensors are only verified then, and overwrite the live ones at the commit.
    """

    # These depend on the source, and are set by `view`.
    _share: Share
    _run: Run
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
        self._run = Run(self._model, self._optimizers, self._share.objects, slots_from)
        target = self._run.checkpoint()
        if not policy.rules.rules:  # Rules speak of the names as the file has them.
            source = without_wrappers(source, target)
        resumes = self.options.carries and bool(self._run.optimizers or self._objects)
        kind = Caution if resumes else Note
        return View(target, source, findings=[kind(text) for text in self._share.caveats])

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
        writes, module_loads = self._weight_writes(plan.changed_weights())
        new_weights = ((live, result.weights[name]) for name, live in run.weights.items())
        TorchFiller(new_weights, undo).fill_all(run.objects, state.objects)
        for name, optimizer in run.optimizers.items():
            if result.optimizers[name] is not plan.view.target.optimizers[name]:
                with suiting(f"optimizer {name!r}"):
                    optimizer.load(result.optimizers[name], writes, undo)
        for scheduler, steps in state.advances:
            with suiting(f"the new schedule of {type(scheduler).__name__}"):
                _schedulers.advance(scheduler, steps, undo)
        for name, gradient in state.gradients.items():
            with suiting(f"the gradient of {name!r}"):
                _gradients.load(run.weights[name], gradient, writes, undo)
        if plan.view.source._reads_over_network:  # An outage must not strike during the commit.
            writes = _tensors.held_in_memory(writes)
        _tensors.check_writes(writes)
        if state.generators is not None:
            with suiting("the global generators"):  # A trial: the commit sets them again.
                _rng.set_global_state(state.generators)
        for keyword, entries in module_loads.items():
            module, _ = run.modules[keyword]
            live_entries = module.tensors | module.others
            present = {name: live_entries[name] for name in entries}
            with suiting(keyword):
                set_sharded_state((present.copy, module.load), entries, undo)
        self._writes = writes
        _frozen.note_base(run.weights, plan.skipped)
        return []

    def commit(self) -> None:
        try:
            _tensors.write(self._writes)
        except CheckpointError as error:  # It was read and verified a moment ago.
            raise StorageError(
                f"{error.message}. That happened while the live tensors were being overwritten, so "
                "they are now a mixture; restore again before you use them",
                path=error.path,
            ) from error
        if not self.options.moves_state:
            return
        for optimizer in named_optimizers(self._optimizers).values():
            _sharding.share_settings(optimizer)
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

    def _weight_writes(
        self, changed: Mapping[str, Tensor]
    ) -> tuple[Writes, dict[str, dict[str, Any]]]:
        """Sort the new weights by how they are set.

        Returns the writes into live tensors, and by keyword the entries that a module must load
        itself, because a hook derives them or they are no tensors.
        """
        by_place: dict[object, tuple[Tensor, torch.Tensor]] = {}
        loose = dict(changed)
        module_loads = {}
        for keyword, (module, prefix) in self._run.modules.items():
            is_average = keyword in self._run.averages
            values = self._averages(keyword) if is_average else changed
            entries = dict(self._state.module_entries.get(keyword, {}))
            for name, live in module.tensors.items():
                value = values.get(prefix + name)
                if value is None:
                    continue
                if not is_average:
                    del loose[prefix + name]
                if module.kind(live):
                    by_place[_tensors.place_in_memory(live)] = value, live
                else:
                    entries[name] = _tensors.read(value)
            if entries:
                module_loads[keyword] = entries
        loose_writes = [(value, self._run.weights[name]) for name, value in loose.items()]
        return [*by_place.values(), *loose_writes], module_loads

    def _averages(self, keyword: str) -> dict[str, Tensor]:
        """Return the new weights of an averaged model, which are slots in the checkpoint."""
        return {
            name: slots[Role.AVERAGE]
            for name, slots in self._result.optimizers[keyword].slots.items()
            if Role.AVERAGE in slots
        }
