"""The checkpoint in a plain pickle: Paddle's, a flat dict of weights, or else a JAX tree."""

import os
from dataclasses import replace
from typing import Any

from ckptfmt._frameworks.flax import from_tree
from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.counters import as_counter
from ckptfmt._model.errors import UnsupportedError, quote_names
from ckptfmt._model.optimizer import Group, Optimizer, is_name
from ckptfmt._model.records import Global
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import walk
from ckptfmt._storage.format import ReadResult
from ckptfmt._storage.source import Source
from ckptfmt.converters.pickles import _loader, _paddle
from ckptfmt.converters.pickles._trees import TreeMaker, records_in

_NAME = "pickle"
# Where detectron2 and Caffe2 have their weights.
_MODEL_KEYS = ("model", "blobs")
_STEP_KEYS = ("iteration", "step", "global_step")
_CAFFE2_SLOT = "_momentum"


def read(source: Source) -> ReadResult:
    tree = _tree_in(source)
    is_paddle = type(tree) is dict and _paddle.NAMES_KEY in tree
    if is_paddle or source.name.endswith(_paddle.OPTIMIZER_SUFFIX):
        return _read_paddle(source, tree)
    result = (
        _paddle.nested_checkpoint(tree, source.assumed)
        or _flat_model(tree)
        or from_tree.to_checkpoint(tree, source.assumed, _NAME)
    )
    holders = {
        str(record.cls) if isinstance(record.cls, Global) else "?"
        for record in set(records_in(tree))
        if any(getattr(value, "ndim", 0) for _, value in walk(record, ()))
    }
    if not holders:
        return result
    note = f"the arrays in its objects of {quote_names(sorted(holders))} are state"
    return replace(result, notes=(*result.notes, note))


def _tree_in(file: Source) -> Any:
    maker = TreeMaker()
    tree = maker.tree(_loader.load(file))
    # A Paddle optimizer without slots has only its scheduler.
    if not maker.tensor_count and not file.name.endswith(_paddle.OPTIMIZER_SUFFIX):
        raise UnsupportedError(
            "this plain pickle has no arrays in dicts or lists; if you trust it, open it with "
            "pickle.load, and save its arrays with numpy.savez",
            path=file.name,
        )
    return tree


def _read_paddle(source: Source, tree: Any) -> ReadResult:
    """Read one of Paddle's two files together with the other, if that lies beside it."""
    stem, suffix = os.path.splitext(os.path.basename(source.name))
    is_optimizer = suffix == _paddle.OPTIMIZER_SUFFIX
    other_name = stem + (_paddle.WEIGHTS_SUFFIX if is_optimizer else _paddle.OPTIMIZER_SUFFIX)
    has_other = source.path is not None and source.facts(other_name) is not None
    other = _tree_in(source.member(other_name)) if has_other else {}
    model, optimizer = (other, tree) if is_optimizer else (tree, other)
    result = _paddle.to_checkpoint(model, optimizer, source.assumed)
    return replace(result, notes=(f"{other_name!r} is read with it",)) if has_other else result


def _flat_model(tree: Any) -> ReadResult | None:
    """Return the checkpoint in a dict whose only arrays are in one dict of weights by name."""
    key = next((key for key in _MODEL_KEYS if type(tree) is dict and key in tree), None)
    if key is None or type(tree[key]) is not dict:
        return None
    weights = {name: v for name, v in tree[key].items() if is_name(name) and type(v) is Tensor}
    state = {name: value for name, value in tree.items() if name != key}
    if rest := {name: value for name, value in tree[key].items() if name not in weights}:
        state[key] = rest
    if not weights or any(type(value) is Tensor for _, value in walk(state, ())):
        return None
    trained = [name for name in weights if key == "blobs" and name + _CAFFE2_SLOT in weights]
    slots = {name: {"momentum": weights.pop(name + _CAFFE2_SLOT)} for name in trained}
    # Caffe2's momentum holds the learning rate, so the slot is given no role.
    optimizers = {"main": Optimizer(groups=[Group(trained)], slots=slots)} if slots else {}
    step_key = next((key for key in _STEP_KEYS if as_counter(state.get(key)) is not None), None)
    step = None if step_key is None else as_counter(state.pop(step_key))
    checkpoint = Checkpoint(
        weights=weights, optimizers=optimizers, step=step, state=state, origin=Origin(_NAME)
    )
    return ReadResult(checkpoint)
