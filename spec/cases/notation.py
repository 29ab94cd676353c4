"""A checkpoint's content as JSON, in the notation that conformance/README.md explains."""

import math

import numpy as np

from ckptfmt import Checkpoint, Global, Record, Tensor
from ckptfmt._model.dtypes import from_numpy
from ckptfmt._model.optimizer import is_name
from ckptfmt._model.plain import to_record


def describe(checkpoint: Checkpoint) -> dict:
    """Return all that a checkpoint holds, as JSON values."""
    aliases, origin = checkpoint.aliases, checkpoint.origin
    weights = [
        {"name": name, **_tensor(tensor)}
        | _present(kind=checkpoint.kinds.get(name), tied_to=aliases.get(name))
        for name, tensor in checkpoint.weights.items()
    ]
    return {
        "step": checkpoint.step,
        "epoch": checkpoint.epoch,
        "weights": weights,
        "optimizers": {
            name: _optimizer(optimizer) for name, optimizer in checkpoint.optimizers.items()
        },
        "state": _tree(dict(checkpoint.state)),
        "origin": None if origin is None else _origin(origin),
    }


def _origin(origin):
    return {"format": origin.format, "layout": _tree(origin.layout)}


def _optimizer(optimizer):
    return {
        "algorithm": optimizer.algorithm,
        "step": optimizer.step,
        "binding": optimizer.binding,
        "roles": dict(optimizer.roles),
        "variant": _tree(dict(optimizer.variant)),
        "groups": [
            {
                "parameters": list(group.parameters),
                "hyperparameters": _tree(dict(group.hyperparameters)),
            }
            for group in optimizer.groups
        ],
        "slots": {
            parameter: {slot: _tree(value) for slot, value in slots.items()}
            for parameter, slots in optimizer.slots.items()
        },
        "shared": _tree(dict(optimizer.shared)),
    }


def _tree(root):
    """Return a tree's notation. Records are numbered, so that one that recurs is seen to."""
    numbers = {}

    def show(value):
        cls = type(value)
        if cls is list:
            return [show(item) for item in value]
        if cls is tuple:
            return {"tuple": show(list(value))}
        if cls is dict:
            return {"dict": pairs(value.items())}
        if cls is Record:
            if value in numbers:
                return {"same": numbers[value]}
            numbers[value] = len(numbers)
            return {"object": numbers[value], **parts(value)}
        is_leaf = isinstance(value, np.ndarray | np.generic) or to_record(value) is None
        return _leaf(value) if is_leaf else parts(to_record(value))

    def pairs(items):
        return [[show(key), show(value)] for key, value in items]

    def parts(record):
        return _present(
            cls=show(record.cls),
            new=True if record.new else None,
            args=show(list(record.args)),
            kwargs=pairs(record.kwargs.items()),
            state=show(record.state),
            items=show(record.items),
            entries=pairs(record.entries),
        )

    return show(root)


def _leaf(value):
    match value:
        case Tensor():
            return {"tensor": _tensor(value)}
        case np.ndarray():
            return {"array": _array(value)}
        case np.generic():
            return {"scalar": _array(np.asarray(value))}
        case Global():
            return {"global": [value.module, value.name]}
        case bytes():
            return {"bytes": value.hex()}
        case float():
            sign = "-" if math.copysign(1, value) < 0 else ""  # A NaN has one too.
            return {"float": sign + repr(abs(value))}
        case int() if abs(value) >= 2**53:
            return {"int": str(value)}
        case str() if not is_name(value):
            return {"code_points": [ord(character) for character in value]}
    return value


def _tensor(tensor):
    stored = {"bytes": tensor.tobytes().hex(), **_present(tags=list(tensor._tags))}
    return _array(tensor.numpy()) | stored


def _array(array):
    known = from_numpy(array.dtype) if array.dtype.isnative else None
    return {
        "dtype": known.value if known else array.dtype.str,
        "shape": list(array.shape),
        "values": " ".join(map(str, array.reshape(-1).tolist())),
        "bytes": array.tobytes().hex(),
    }


def _present(**members):
    """Return the members that are neither None nor empty."""
    return {name: value for name, value in members.items() if value not in (None, [])}
