"""`match` between two frameworks: rules from the kinds, order and shapes of the layers."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from ckptfmt._frameworks.layer_registry import conventions_of
from ckptfmt._frameworks.layers import Layer, LayerConventions
from ckptfmt._frameworks.torch.layers import is_batch_counter
from ckptfmt._match.layers.answers import given_layers, given_pairs, is_same_order
from ckptfmt._match.layers.feature_maps import Question, find_flattened
from ckptfmt._match.layers.links import Link
from ckptfmt._match.layers.networks import Network
from ckptfmt._match.layers.pairs import Clue, Pair, Pairing, pair_layers
from ckptfmt._match.layers.sizes import TAKERS
from ckptfmt._match.layers.transfers import Reading, Transfer, Translator
from ckptfmt._match.report import NO_PLACE, Matched, MatchReport, assuming
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import UsageError
from ckptfmt._rules.patterns import literal, literals
from ckptfmt._rules.rules import AddPrefix, Move, Rule, Rules
from ckptfmt._rules.steps import step_names
from ckptfmt._storage.assumptions import Assumptions

_UNPROVEN = "No file shows what a model computes, so compare the two models' outputs once."
_HOW_TO_ANSWER = (
    "One answer can pair many layers, as `blocks.{n}.q:h.{n}.query` does. Answer for norms last: "
    "they go with the layers that they follow."
)
_DRIFT = "Running variances drift in further training: only torch gathers the unbiased variance."
_NORM_SETTINGS = "Give the norms the source's eps and momentum: each framework has other defaults."
_UNPAIRED_CONVOLUTIONS = "whether it follows a flatten depends on unpaired convolutions"
_NOT_LEARNT = "it isn't floating-point, so it is taken for a counter or a table, and ignored"
# The prefix that gets the source's names out of the way of the target's.
_ASIDE = "source"


def match_layers(
    target: Checkpoint, source: Checkpoint, assumed: Assumptions
) -> MatchReport | None:
    """Work out the rules between two frameworks; None unless the names show two."""
    target_conventions = conventions_of(target.weights)
    source_conventions = conventions_of(source.weights)
    if target_conventions is None or source_conventions is None:
        return None
    if target_conventions is source_conventions:
        return None
    translator = Translator(
        _network(target, target_conventions, Network(source, source_conventions)),
        _network(source, source_conventions, Network(target, target_conventions)),
    )

    given = given_pairs(assumed, translator.target, translator.source)
    pairing = pair_layers(translator, given, is_same_order(assumed))
    readings, layout_questions = _read_pairs(translator, pairing.pairs, assumed)
    flattened, flattening_questions = _read_feature_maps(translator, readings, assumed)
    questions = pairing.questions | layout_questions | flattening_questions
    evidence = {
        transfer: f"{reading.kind}, {pair.clue.value}"
        for pair, reading in (readings | flattened).items()
        if pair.target not in questions
        for transfer in translator.transfers(pair.target, pair.source, reading)
    }

    rules = _rules(translator, evidence)
    return MatchReport(
        rules=rules,
        proven=False,
        matched=[
            Matched(name, list(transfer.sources), step_names(transfer.steps), text, proven=False)
            for transfer, text in evidence.items()
            for name in transfer.targets
        ],
        constants=_counters(translator.target),
        unmatched={name: text for layer, text in questions.items() for name in layer.tensors},
        unused=_unused(translator.source, evidence),
        advice=_advice(translator, pairing, rules),
    )


def _network(checkpoint: Checkpoint, conventions: LayerConventions, other: Network) -> Network:
    """Return one side's layers, with its attention in one piece if the other side has it so."""
    has_attention = any("attention" in layer.kinds for layer in other.layers)
    return Network(checkpoint, conventions, joins_attention=has_attention)


def _read_pairs(
    translator: Translator, pairs: Sequence[Pair], assumed: Assumptions
) -> tuple[dict[Pair, Reading], dict[Layer, str]]:
    """Return a reading of each pair, and the questions about the target's layers among them."""
    flipped = None
    for network in (translator.target, translator.source):
        if network.conventions.alternative_layouts:
            flipped = given_layers(assumed, "flipped", network)
    readings, questions = {}, {}
    for pair in pairs:
        for network, layer in ((translator.source, pair.source), (translator.target, pair.target)):
            if obstacle := network.obstacle(layer):
                questions[pair.target] = obstacle
        possible = translator.readings(pair.target, pair.source)
        # All readings of a pair come to the same steps, but for the first of two layouts.
        distinct = [
            reading
            for reading in possible
            if translator.has_two_layouts(reading.kind) and not reading.is_alternative
        ]
        others = [reading for reading in possible if reading not in distinct]
        is_flipped = flipped is not None and not flipped.isdisjoint((pair.target, pair.source))
        if distinct and (is_flipped or not others):
            readings[pair] = distinct[0]
            continue
        readings[pair] = others[0]
        if distinct and flipped is None:
            questions[pair.target] = (
                "neither file shows whether it is a Conv or a ConvTranspose, whose kernel flax "
                f"flips; say {assuming('flipped', 'none')} if the model has no ConvTranspose, or "
                f"{assuming('flipped', 'LAYER,...')} for those without transpose_kernel"
            )
    return readings, questions


def _read_feature_maps(
    translator: Translator, readings: Mapping[Pair, Reading], assumed: Assumptions
) -> tuple[dict[Pair, Reading], dict[Layer, str]]:
    """Return new readings of the pairs that touch a flattened map, and the questions on those."""
    target, source = translator.target, translator.source
    if target.conventions.flattens_by_channel == source.conventions.flattens_by_channel:
        return {}, {}
    if target.conventions.flattens_by_channel:
        by_channel, by_position = target, source
        links = {
            pair: Link(pair.target, pair.source, readings[pair].kind, target) for pair in readings
        }
    else:
        by_channel, by_position = source, target
        links = {
            pair: Link(pair.source, pair.target, readings[pair].kind, source) for pair in readings
        }
    pair_of = {link.by_channel: pair for pair, link in links.items()}
    in_file_order = [links[pair_of[layer]] for layer in by_channel.layers if layer in pair_of]

    flattened, questions = {}, {}
    for layer, verdict in find_flattened(by_channel, by_position, in_file_order, assumed).items():
        pair = pair_of[layer]
        if isinstance(verdict, Question):
            questions[pair.target] = verdict.text
            continue
        reading = replace(verdict, is_alternative=readings[pair].is_alternative)
        if not translator.transfers(pair.target, pair.source, reading):
            channels = reading.channels or max(reading.maps)
            raise UsageError(f"{layer.name!r} has no features of {channels} channels")
        flattened[pair] = reading
    if any("conv" in layer.kinds and layer not in pair_of for layer in by_channel.layers):
        for pair, reading in readings.items():
            if reading.kind in TAKERS:
                questions[pair.target] = _UNPAIRED_CONVOLUTIONS
    return flattened, questions


def _rules(translator: Translator, evidence: Mapping[Transfer, str]) -> Rules:
    """Return a rule for each transfer, and the settings that excuse the counters."""
    # A name that both sides use for different things is got out of the way first.
    has_clash = any(
        name in translator.source.weights and name not in transfer.sources
        for transfer in evidence
        for name in transfer.targets
    )
    rules: list[Rule] = [AddPrefix(_ASIDE)] if has_clash else []
    prefix = f"{_ASIDE}." if has_clash else ""
    for transfer, text in evidence.items():
        sources = [prefix + name for name in transfer.sources]
        move = Move(literals(sources), literals(transfer.targets), transfer.steps)
        caveats = Rules([move])._caveats()
        rules.append(replace(move, evidence="; ".join([text, "UNPROVEN", *caveats])))
    return Rules(
        rules,
        ignore_extra=[literal(prefix + name) for name in _counters(translator.source)],
        keep_missing=[literal(name) for name in _counters(translator.target)],
        proven=False,
    )


def _counters(network: Network) -> list[str]:
    """Return the weights that aren't floating-point, and so aren't learnt."""
    return [name for name, tensor in network.weights.items() if not tensor.dtype.inexact]


def _unused(source: Network, transfers: Collection[Transfer]) -> dict[str, str]:
    """Say what a reset will make of each of the source's weights that no transfer reads."""
    read = {source.weights[name]._identity for transfer in transfers for name in transfer.sources}
    return {
        name: NO_PLACE if tensor.dtype.inexact else _NOT_LEARNT
        for name, tensor in source.weights.items()
        if tensor._identity not in read and not is_batch_counter(name)
    }


def _advice(translator: Translator, pairing: Pairing, rules: Rules) -> list[str]:
    """Say what the user should check, and what will differ in the new framework."""
    if pairing.has_rivals:
        return [_HOW_TO_ANSWER]
    advice = [_UNPROVEN]
    if any(pair.clue is Clue.ORDER for pair in pairing.pairs):
        advice.append(
            "If the models number layers of one shape in different orders, say "
            f"{assuming('pairs', 'TARGET:SOURCE,...')}"
        )
    norms = [
        pair.target
        for pair in pairing.pairs
        if "norm" in pair.target.kinds and "norm" in pair.source.kinds
    ]
    target, source = translator.target.conventions, translator.source.conventions
    variances_differ = target.has_unbiased_variance != source.has_unbiased_variance
    if variances_differ and any("var" in layer.parts for layer in norms):
        advice.append(_DRIFT)
    if norms:
        advice.append(_NORM_SETTINGS)
    return advice + [f"Note that {caveat}." for caveat in rules._caveats()]
