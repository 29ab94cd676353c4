"""NumPy values in the files that torch wrote under Python 2, whose str was a string of bytes."""

from dataclasses import replace
from typing import Any

from ckptfmt._model.plain import NUMPY_DTYPE, NUMPY_RECONSTRUCT, NUMPY_SCALAR
from ckptfmt._model.records import Global, Record


def with_bytes(record: Record) -> Record:
    """Return a NumPy value's record with its data as bytes, and any other record as it is.

    Such data is read as text whenever it happens to be valid UTF-8.
    """
    # Every tensor brings a record of its hooks here, so the usual case is kept quick.
    if type(record.cls) is not Global or not record.cls.module.startswith("numpy"):
        return record
    if record.cls == NUMPY_SCALAR:
        return replace(record, args=_encoded_at(record.args, (1,)))
    if record.cls == NUMPY_RECONSTRUCT:
        return replace(record, state=_encoded_at(record.state, (4,)))
    if record.cls == NUMPY_DTYPE:  # The unit of a date or a duration.
        return replace(record, state=_encoded_at(record.state, (8, 1, 0)))
    return record


def _encoded_at(value: Any, path: tuple[int, ...]) -> Any:
    """Encode the text at a path in nested tuples, if there is text there."""
    if not path:
        return value.encode(errors="surrogatepass") if type(value) is str else value
    index = path[0]
    if type(value) is not tuple or index >= len(value):
        return value
    return (*value[:index], _encoded_at(value[index], path[1:]), *value[index + 1 :])
