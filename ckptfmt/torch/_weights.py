"""A source's weights, from the names that they were saved under into a live run's modules."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from ckptfmt._frameworks.torch import state_dicts
from ckptfmt._frameworks.torch.survey import longest_prefix
from ckptfmt._live.filler import suiting
from ckptfmt._model.arithmetic import cast
from ckptfmt._model.checkpoint import Checkpoint, layout_of
from ckptfmt._model.errors import quote_names
from ckptfmt._model.findings import Caution, Finding, Note, Unplaced
from ckptfmt._model.roles import Role
from ckptfmt._model.tensor import Tensor
from ckptfmt._reset.target import Plan, View
from ckptfmt._reset.undo import Undo
from ckptfmt._reset.widening import widens
from ckptfmt.torch import _bitsandbytes, _hooks, _hub_names, _saved_names, _tensors
from ckptfmt.torch._capture import ORIGIN
from ckptfmt.torch._hooks import Verdict, Versions
from ckptfmt.torch._modules import LiveModule
from ckptfmt.torch._run import Run
from ckptfmt.torch._tensors import Writes
from ckptfmt.torch._unmade import UnmadeWeights


class WeightLoader:
    """Shows a source's weights as the run's modules name them, and later loads the modules."""

    def __init__(self, run: Run, unmade: UnmadeWeights) -> None:
        self._run, self._unmade = run, unmade
        self._verdicts: dict[str, Verdict] = {}
        self._versions: dict[str, Versions] = {}
        self._filled: list[Any] = []
        self._optional: set[str] = set()
        self._findings: list[Finding] = []

    def view(self, source: Checkpoint, *, has_rules: bool) -> View:
        """Return both sides. Rules speak of the names as the file has them, so those then stay."""
        run, target = self._run, self._run.checkpoint()
        for keyword, (module, prefix) in run.modules.items():
            self._versions[keyword] = _saved_versions(source, module, prefix, has_rules)
        models = {key: entry for key, entry in run.modules.items() if key not in run.averages}
        if not has_rules:
            source = _saved_names.with_packed_entries(source, models)
            source = _saved_names.with_modules_from_state(source, target, models)
            source = _saved_names.without_wrappers(source, target)
            for keyword, (module, prefix) in models.items():
                source = self._as_its_library_reads(source, module, prefix)
                source = self._as_its_hooks_read(source, target, keyword)
        shapeless = {name for name, live in run.weights.items() if self._unmade.is_lazy(live)}
        for module, prefix in models.values():
            shapeless |= {prefix + name for name in _bitsandbytes.settings_entries(module)}
        return View(
            target, source, optional=self._optional, findings=self._findings, shapeless=shapeless
        )

    def _share_of(self, source: Checkpoint, prefix: str) -> dict[str, Tensor]:
        """Return the source's weights that can only be meant for the module with this prefix."""
        run = self._run
        prefixes = {other for _, other in run.modules.values()}
        return {
            name.removeprefix(prefix): tensor
            for name, tensor in source.weights.items()
            if longest_prefix(name, prefixes) == prefix and name not in run.loose_names
        }

    def _as_its_library_reads(
        self, source: Checkpoint, module: LiveModule, prefix: str
    ) -> Checkpoint:
        translation = _hub_names.translate(module, self._share_of(source, prefix), source)
        self._optional |= {prefix + name for name in translation.optional}
        self._findings += translation.cautions
        return self._changed(
            source, prefix, translation.renamed, translation.spent, translation.made
        )

    def _as_its_hooks_read(
        self, source: Checkpoint, target: Checkpoint, keyword: str
    ) -> Checkpoint:
        module, prefix = self._run.modules[keyword]
        share = self._share_of(source, prefix)
        offered = {name: share[name] for name in share if prefix + name not in self._optional}
        verdict = _hooks.try_hooks(module, offered, self._versions[keyword])
        self._verdicts[keyword] = verdict
        self._optional |= {prefix + name for name in verdict.excused}
        self._findings += [Unplaced(prefix + name, "weight") for name in sorted(verdict.strays)]
        # The live weight holds the place of one that the hooks are yet to work out.
        made = {name: target.weights[prefix + name]._untied() for name in sorted(verdict.made)}
        renamed = {old: new for new, old in verdict.renamed.items()}
        return self._changed(source, prefix, renamed, set(verdict.consumed), made)

    def _changed(
        self,
        source: Checkpoint,
        prefix: str,
        renamed: Mapping[str, str],
        spent: set[str],
        made: Mapping[str, Tensor],
    ) -> Checkpoint:
        """Return the source as one module's own code reads it, and note how that differs."""
        renamed = {prefix + old: prefix + new for old, new in renamed.items() if old != new}
        if spent or made:
            weights = dict(source.weights)
            for name in spent:
                del weights[prefix + name]
            weights |= {prefix + name: tensor for name, tensor in made.items()}
            source = replace(source, weights=weights)
        if names := [*renamed, *(prefix + name for name in sorted(spent))]:
            self._findings.append(
                Note(f"the model's own code renames or takes {quote_names(names)}")
            )
        return _saved_names.renamed(source, renamed)

    def stage(
        self, plan: Plan, result: Checkpoint, others: Mapping[str, Mapping[str, Any]], undo: Undo
    ) -> Writes:
        """Do the loading that is a module's own, and return the plain copies that are left.

        Args:
            others: keyword → the new values of the module's entries that are no weights.
        """
        run, changed = self._run, plan.changed_weights()
        values = {keyword: self._values(keyword, changed, result) for keyword in run.modules}
        for keyword, (module, _) in run.modules.items():
            for name, value in values[keyword].items():
                self._unmade.give_shape(module.tensors[name], value.shape)
                self._filled.append(module.tensors[name])
            self._filled += [module.others[name] for name in others.get(keyword, ())]

        writes = [(changed[name], run.weights[name]) for name in run.loose_names if name in changed]
        for keyword in run.modules:
            with suiting(keyword):
                writes += self._load(keyword, values[keyword], others.get(keyword, {}), undo)
        by_place = {_tensors.place_in_memory(live): (value, live) for value, live in writes}
        return list(by_place.values())

    def finish(self) -> list[Caution]:
        """Take the memory back from the lazy and meta weights that get no value."""
        names = {id(live): name for name, live in self._run.weights.items()}
        return self._unmade.keep_only(self._filled, names)

    def _values(
        self, keyword: str, changed: Mapping[str, Tensor], result: Checkpoint
    ) -> dict[str, Tensor]:
        """Return the new values of a module's tensors. An average's are slots in the checkpoint."""
        module, prefix = self._run.modules[keyword]
        if keyword not in self._run.averages:
            return {
                name: changed[prefix + name] for name in module.tensors if prefix + name in changed
            }
        slots, values = result.optimizers[keyword].slots, {}
        for name, live in module.tensors.items():
            if (value := slots.get(prefix + name, {}).get(Role.AVERAGE)) is not None:
                with suiting(keyword):
                    values[name] = _in_dtype_of(live, value, name)
        return values

    def _load(
        self, keyword: str, values: Mapping[str, Tensor], others: Mapping[str, Any], undo: Undo
    ) -> Writes:
        module, _ = self._run.modules[keyword]
        verdict = self._verdicts.get(keyword, Verdict())
        values = _bitsandbytes.load_four_bit_states(module, values, undo)
        needs_hooks = others or verdict.made or verdict.consumed or module.derived & values.keys()
        if needs_hooks or (values and _hooks.has_hooks_of_its_own(module.live)):
            return _hooks.run_hooks(module, values, others, verdict, self._versions[keyword], undo)
        return [(value, module.tensors[name]) for name, value in values.items()]


def _in_dtype_of(live: torch.Tensor, value: Tensor, name: str) -> Tensor:
    dtype = _tensors.dtype_of(live)
    if dtype is None or not (dtype == value.dtype or widens(value.dtype, dtype)):
        raise TypeError(f"{name!r} was saved as {value.dtype}, and is {dtype}")
    return cast(value, dtype)


def _saved_versions(
    source: Checkpoint, module: LiveModule, prefix: str, has_rules: bool
) -> Versions:
    """Return each submodule's version in the source, by which a hook tells an old state dict."""
    live = module.versions()
    paths = {path: (prefix + path).removesuffix(".") for path in live}
    layout = layout_of(source, ORIGIN)
    if isinstance(recorded := layout.get(_hooks.VERSIONS), dict):
        return {path: recorded.get(paths[path], _hooks.FIRST_VERSION) for path in live}
    if layout or has_rules:  # The save recorded none, or the rules have brought it up to date.
        return live
    saved = state_dicts.versions(source)
    saved = {_saved_names.bare(path): facts for path, facts in saved.items()} | saved
    return {path: saved[paths[path]] for path in live if paths[path] in saved}
