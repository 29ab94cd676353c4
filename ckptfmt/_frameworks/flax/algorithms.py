"""What the fields of optax's states mean. A file names no class and no algorithm."""

from collections.abc import Set

from ckptfmt._model.errors import UsageError, quote_names
from ckptfmt._model.roles import Role

PENDING_GRADIENTS = "acc_grads"

_MOMENTS = {"mu": Role.FIRST_MOMENT, "nu": Role.SECOND_MOMENT}

# The per-parameter fields of one state. Adafactor's factors have no role, since optax
# chooses their axes by size, and not as rows and columns.
_STATES: list[dict[str, Role | None]] = [
    {"trace": Role.MOMENTUM},
    {"mu": Role.FIRST_MOMENT},
    {"nu": Role.SECOND_MOMENT},
    {**_MOMENTS},
    {**_MOMENTS, "nu_max": Role.MAX_SECOND_MOMENT},
    {"sum_of_squares": Role.SQUARED_SUM},
    {"e_g": Role.SECOND_MOMENT, "e_x": Role.SQUARED_UPDATE},
    dict.fromkeys(("v_row", "v_col", "v")),
    {"ema": None},
]

FIELDS = frozenset({PENDING_GRADIENTS}).union(*_STATES)

_ADAMS = ("adam", "adamw", "amsgrad", "nadam", "nadamw", "radam", "lamb")
_ADAMAXES = ("adamax", "adamaxw")
_NEEDED: dict[str, Set[str]] = {
    **dict.fromkeys((*_ADAMS, *_ADAMAXES), _MOMENTS.keys()),
    "amsgrad": {"mu", "nu", "nu_max"},
    "sgd": set(),
    "lion": {"mu"},
    "muon": {"mu"},
    "rmsprop": {"nu"},
    "adagrad": {"sum_of_squares"},
    "adadelta": {"e_g", "e_x"},
    "adafactor": {"v_row", "v_col", "v"},
}


def is_known_state(keys: Set[str]) -> bool:
    return any(keys - {"count"} == fields.keys() for fields in _STATES)


def role_of_field(field: str, keys: Set[str], algorithm: str | None) -> Role | None:
    """`keys` are the count and the per-parameter fields of the state that has this field."""
    if field == PENDING_GRADIENTS:
        return Role.GRADIENT
    if field == "nu" and keys == {"count", "mu", "nu"} and algorithm not in (*_ADAMS, "rmsprop"):
        # Adam, Adamax, AdaBelief and Yogi all have these fields.
        return Role.INFINITY_NORM if algorithm in _ADAMAXES else None
    if field == "mu" and algorithm == "lion":
        return Role.MOMENTUM
    known = (fields for fields in _STATES if keys - {"count"} == fields.keys())
    return next(known, {}).get(field)


def checked_algorithm(assumed: object, fields: Set[str], optimizer: str) -> str | None:
    if assumed is None:
        return None
    algorithm = str(assumed).lower()
    if algorithm not in _NEEDED:
        raise UsageError(f"--assume algorithm takes one of {quote_names(sorted(_NEEDED), 20)}")
    adaptive = fields & FIELDS - {"trace", "ema", PENDING_GRADIENTS}
    needed = _NEEDED[algorithm]
    if not needed <= fields or (adaptive and not needed):
        raise UsageError(
            f"optimizer {optimizer!r} has the slots {quote_names(sorted(fields)) or 'of no algorithm'}, "
            f"which are not those of {algorithm}"
        )
    return algorithm
