"""Which records may be written into a pickle unasked.

A record is a call that torch.load would make. Only torch's own value types pass, all of
which `weights_only=True` accepts as well.
"""

import re
from typing import Any

from ckptfmt._frameworks.torch import vocabulary
from ckptfmt._model.plain import TYPES
from ckptfmt._model.records import Global, Record

_CALLABLES = {
    Global("torch", "Size"),
    Global("torch", "device"),
    vocabulary.REBUILD_QUANTIZED,
    Global("torch._utils", "_rebuild_sparse_tensor"),
    Global("torch.serialization", "_get_layout"),
    vocabulary.META,
    vocabulary.REBUILD_V3,
}
_CONSTANT = re.compile(
    r"(torch|numpy)\.(bool_?|b?float\d+(_e\w+)?|complex\d+|q?u?int\d+(x\d)?)"
    r"|torch\.(per_(tensor|channel)_(affine|symmetric)(_float_qparams)?|Tensor)"
)


def is_harmless(value: Any) -> bool:
    """Tell whether a name, or the call that a record makes, is safe to load.

    A record's parts are not looked at: the caller asks about each in turn.
    """
    if type(value) is Global:
        return value in TYPES or _CONSTANT.fullmatch(str(value)) is not None
    assert type(value) is Record
    if value.state is not None or value.items or value.entries or value.kwargs or value.new:
        return False
    if value.cls == vocabulary.FROM_TYPE:  # With four arguments, it would call the first.
        return len(value.args) == 3 and vocabulary.tensor_in(value) is not None
    return (
        value.cls in _CALLABLES
        or vocabulary.storage_contents(value) is not None
        or vocabulary.tensor_in(value) is not None
    )
