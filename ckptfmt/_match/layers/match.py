"""`match` between two frameworks: rules from the kinds, order and shapes of the layers."""

from collections.abc import Mapping
from dataclasses import replace

from ckptfmt._match.layers.feature_maps import Flattening, Link
from ckptfmt._match.layers.layers import Layer, framework_of
from ckptfmt._match.layers.networks import Network
from ckptfmt._match.layers.pairs import BY_ORDER, Pairs, named
from ckptfmt._match.layers.recipes import Reading, Transfer, Translator
from ckptfmt._match.report import Matched, MatchReport
from ckptfmt._match.rule_writer import as_patterns
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import UsageError
from ckptfmt._rules.layouts import FLAX, TORCH
from ckptfmt._rules.patterns import literal
from ckptfmt._rules.rules import AddPrefix, Move, Rule, Rules
from ckptfmt._rules.steps import STEP_NAMES
from ckptfmt._storage.assumptions import Assumptions

_UNPROVEN = (
    "The rules are unproven: no file shows what a model computes. Compare the two models' outputs "
    "once."
)
_BY_ORDER = (
    "Layers of one kind and shape were paired in order, so both models must make them in the same "
    "order. If they don't, say --assume pairs=TARGET:SOURCE,..."
)
_DRIFT = (
    "Running variances drift between frameworks: torch gathers the unbiased variance, and Keras "
    "and flax the biased one. That changes evaluation, and not training."
)
_NORM_SETTINGS = (
    "Give the norms the source's eps and momentum, since the defaults differ. BatchNorm's eps is "
    "1e-5, but 1e-3 in Keras; LayerNorm's is 1e-5 in torch, 1e-3 in Keras and 1e-6 in flax. "
    "torch's momentum of 0.1 is 0.9 in the others, whose default is 0.99."
)
_FLIPPED = (
    "it may be a ConvTranspose without transpose_kernel, whose kernel flax flips; say --assume "
    "flipped=LAYER,... for those that are, or flipped=none"
)
_RESET_BEFORE = "a GRU with reset_after=False computes something else than torch's and flax's"
_NO_PLACE = "no place was found for it, so a reset will take it for extra"
_NOT_LEARNT = "it isn't floating-point, so it is taken for a counter or a table, and ignored"
_ASIDE = "source"


def match_frameworks(
    target: Checkpoint, source: Checkpoint, assumed: Assumptions
) -> MatchReport | None:
    """None unless they are known to be of two frameworks."""
    ours, theirs = framework_of(target), framework_of(source)
    if ours is None or theirs is None or ours == theirs:
        return None
    return _Match(Network(target, ours), Network(source, theirs), assumed).report()


class _Match:
    def __init__(self, target: Network, source: Network, assumed: Assumptions) -> None:
        self._target, self._source = target, source
        self._translator = Translator(target, source)
        pairs = Pairs(self._translator, _table(assumed, "pairs") or {})
        self._pairs, self._asked = pairs.found, pairs.asked
        flax = next((side for side in (target, source) if side.framework == FLAX), None)
        names = _table(assumed, "flipped") if flax else None
        flipped = None if names is None or not flax else {named(flax, name) for name in names}
        self._readings = {layer: self._reading(layer, flipped) for layer in self._pairs}
        if TORCH in (target.framework, source.framework):
            self._find_flattening(assumed)

    def _reading(self, ours: Layer, flipped: set[Layer] | None) -> Reading:
        theirs = self._pairs[ours][0]
        sides = (self._target, ours), (self._source, theirs)
        if any(side.graph.setting(layer.name, "reset_after") is False for side, layer in sides):
            self._asked[ours] = _RESET_BEFORE
        readings = self._translator.readings(ours, theirs)
        # But for this one, all the readings of a pair come to the same steps.
        odd = Reading("conv_transpose")
        if len(readings) > 1 and odd in readings and any(s.framework == FLAX for s, _ in sides):
            if flipped is None:
                self._asked[ours] = _FLIPPED
            elif flipped & {ours, theirs}:
                return odd
            readings.remove(odd)
        return readings[0]

    def _find_flattening(self, assumed: Assumptions) -> None:
        is_target = self._target.framework == TORCH
        torch, other = (self._target, self._source) if is_target else (self._source, self._target)
        links = {}
        for ours, (theirs, _) in self._pairs.items():
            first, second = (ours, theirs) if is_target else (theirs, ours)
            links[first] = ours, Link(first, second, self._readings[ours])
        given = {key: _channels(assumed, key, torch) for key in ("flatten", "unflatten")}
        in_order = [links[layer][1] for layer in torch.layers if layer in links]
        is_whole = all(layer in links for layer in torch.layers if "conv" in layer.kinds)
        for layer, verdict in Flattening(torch, other, in_order, given).found.items():
            ours = links[layer][0]
            if isinstance(verdict, str):
                self._asked[ours] = verdict
            elif self._translator.transfers(ours, self._pairs[ours][0], verdict):
                self._readings[ours] = verdict
            else:
                raise UsageError(f"{layer.name!r} has no features of {verdict.channels} channels")
        for ours, link in links.values():
            if link.reading.kind == "dense" and not is_whole:
                self._asked[ours] = "whether it follows a flatten depends on unpaired convolutions"

    def report(self) -> MatchReport:
        target, source = self._target, self._source
        transfers = {
            transfer: f"{self._readings[ours].kind}, {why}"
            for ours, (theirs, why) in self._pairs.items()
            if ours not in self._asked
            for transfer in self._translator.transfers(ours, theirs, self._readings[ours]) or ()
        }
        constants, counters = (
            [name for name, tensor in side.weights.items() if not tensor.dtype.inexact]
            for side in (target, source)
        )
        used = {source.weights[name]._identity for own in transfers for name in own.sources}
        # A name that both sides use for different things is out of the way first.
        clashes = any(
            name in source.weights and name not in own.sources
            for own in transfers
            for name in own.targets
        )
        prefix = f"{_ASIDE}." * clashes
        moves: list[Rule] = [_move(own, why, prefix) for own, why in transfers.items()]
        rules = Rules(
            [AddPrefix(_ASIDE)] * clashes + moves,
            ignore_extra=[literal(prefix + name) for name in counters],
            keep_missing=list(map(literal, constants)),
            proven=False,
        )
        norms = [layer for layer in target.layers if "norm" in layer.kinds]
        has_torch = TORCH in (target.framework, source.framework)
        advice = {
            _UNPROVEN: True,
            _BY_ORDER: any(why == BY_ORDER for _, why in self._pairs.values()),
            _DRIFT: has_torch and any("var" in layer.parts for layer in norms),
            _NORM_SETTINGS: bool(norms),
        } | {f"Note that {caveat}.": True for caveat in rules._caveats()}
        return MatchReport(
            rules=rules,
            proven=False,
            matched=[
                Matched(
                    name, list(own.sources), [STEP_NAMES[type(s)] for s in own.steps], why, False
                )
                for own, why in transfers.items()
                for name in own.targets
            ],
            constants=constants,
            unmatched={name: why for layer, why in self._asked.items() for name in layer.tensors},
            unused={
                name: _NO_PLACE if tensor.dtype.inexact else _NOT_LEARNT
                for name, tensor in source.weights.items()
                if tensor._identity not in used and not name.endswith("num_batches_tracked")
            },
            advice=[text for text, applies in advice.items() if applies],
        )


def _move(transfer: Transfer, why: str, prefix: str) -> Move:
    sources = [prefix + name for name in transfer.sources]
    move = Move(as_patterns(sources), as_patterns(transfer.targets), transfer.steps)
    return replace(move, evidence="; ".join([why, "UNPROVEN", *Rules([move])._caveats()]))


def _table(assumed: Assumptions, key: str) -> dict[str, str] | None:
    """From "a:b,c:d" or "none"; or from a mapping or a list, in Python."""
    given = assumed.get(key)
    if given is None:
        return None
    if isinstance(given, Mapping):
        return {name: str(value) for name, value in given.items()}
    items = given if isinstance(given, list | tuple) else str(given).split(",")
    parts = (str(item).partition(":") for item in items if str(item).strip().lower() != "none")
    return {name.strip(): value.strip() for name, _, value in parts}


def _channels(assumed: Assumptions, key: str, torch: Network) -> dict[Layer, int] | None:
    if (table := _table(assumed, key)) is None:
        return None
    channels = {}
    for name, value in table.items():
        layer = named(torch, name)
        if not value.isdecimal() or not int(value) or "dense" not in layer.kinds:
            raise UsageError(f"--assume {key} takes DENSE_LAYER:CHANNELS, not {name}:{value}")
        channels[layer] = int(value)
    return channels
