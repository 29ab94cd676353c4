"""JAX templates as the target of a reset."""

from collections import deque
from functools import cached_property
from typing import Any

import jax

from ckptfmt._files import io
from ckptfmt._live import generators
from ckptfmt._live.arguments import RestoreOptions
from ckptfmt._live.filler import Filler, set_state, suiting
from ckptfmt._live.generators import GLOBAL_RNG
from ckptfmt._live.restore import LiveTarget
from ckptfmt._live.state import StateShares, check_spelling, share_out
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import quote_names
from ckptfmt._model.findings import Caution, Finding
from ckptfmt._model.tree import path_text
from ckptfmt._reset.target import Plan, View
from ckptfmt._reset.undo import Undo
from ckptfmt.jax._leaves import NewLeaves, choose_leaves, expects_state
from ckptfmt.jax._run import KINDS, ORIGIN, Run
from ckptfmt.jax._template import Template


class JaxTarget(LiveTarget):
    """The arguments of `restore`. Trees are built anew, and only objects change in place.

    Attributes:
        model, optimizer: once it is staged, the new trees.
    """

    _template: Template  # Set by `view`.
    _shares: StateShares  # Set by `prepare`.

    def __init__(self, run: Run, options: RestoreOptions, assume: io.Assume) -> None:
        """Take the run, and in `assume` what the user says of its optimizers."""
        super().__init__(options)
        self._run, self._assume = run, assume
        self._leaves = NewLeaves()
        # Each of several processes reads only its own shards, which the view doesn't show.
        self.prefetches = jax.process_count() == 1
        self.model: Any = None
        self.optimizer: Any = None

    @cached_property
    def trains(self) -> bool:
        return bool(self._run.checkpoint(self._assume).optimizers)

    def view(self, source: Checkpoint, undo: Undo) -> View:
        check_spelling(self._run.plain, source)
        self._template = Template(self._run, source, self._assume, carries=self.options.carries)
        return View(self._template.target, self._template.source)

    def prepare(self, plan: Plan) -> list[Finding]:
        self._leaves, findings = choose_leaves(self._template, plan, self.options)
        self._shares = share_out(
            plan.view.source,
            [*self._run.plain, *self._run.objects],
            self.options,
            origin=ORIGIN,
            trains=bool(plan.view.target.optimizers),
            is_expected=expects_state(self._template, self.options),
        )
        return [*findings, *self._shares.findings]

    def stage(self, plan: Plan, undo: Undo) -> list[Caution]:
        run = self._run
        self.model, self.optimizer, trees = run.rebuilt(self._leaves.read(run.leaves))
        saved = self._template.saved_tree.state_without(self._leaves.taken)
        # A deque is no pytree, so it can't be a template.
        deques = {key: value for key, value in run.plain.items() if isinstance(value, deque)}
        in_place = run.objects | deques
        states = {key: saved[key] for key in in_place if key in saved}
        Filler(KINDS, undo).fill_all(in_place, states)
        if self._shares.sets_generators:
            with suiting("the global generators"):
                accessors = generators.global_state, generators.set_global_state
                set_state(accessors, saved[GLOBAL_RNG], undo)
        left = {key: saved[key] for key in saved if key not in (GLOBAL_RNG, *run.objects)}
        self.rest = run.plain | left | trees
        return self._cautions([key for key in trees if key in left])

    def commit(self) -> None:
        """Do nothing: the caller takes the new trees from what `restore` returns."""

    def _cautions(self, outgrown: list[str]) -> list[Caution]:
        """Warn of leaves that got no value, and of keywords whose saved tree has more leaves."""
        cautions = []
        if empty := sorted(map(path_text, self._template.valueless - self._leaves.values.keys())):
            cautions.append(f"{quote_names(empty)}: not restored, and still shapes without values")
        if outgrown:
            cautions.append(f"{quote_names(outgrown)}: more was saved than the template has")
        return [Caution(reason) for reason in cautions]
