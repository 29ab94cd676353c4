"""Configs, tokenizers and other files that are kept byte for byte, as tensors in the state."""

import json
from typing import Any

from ckptfmt._model import limits
from ckptfmt._model.blob import Blob, InMemory
from ckptfmt._model.dtypes import DType
from ckptfmt._model.errors import InvalidFileError
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.output import Output
from ckptfmt._storage.pump import pump
from ckptfmt._storage.source import parsing
from ckptfmt.converters.huggingface import _names


def holding(blob: Blob) -> Tensor:
    return Tensor._lazy(DType.UINT8, (blob.size,), blob)


def is_document(name: Any, value: Any) -> bool:
    is_bytes = type(value) is Tensor and value.dtype == DType.UINT8 and value.ndim == 1
    return is_bytes and type(name) is str and _names.is_document(name)


def parse(document: Tensor, name: str) -> dict[str, Any]:
    """By Python's own parser, since a logged loss may be NaN."""
    if document.nbytes > 2 * limits.HEADER_BYTES:
        raise InvalidFileError(f"{name} is too large to be what its name says")
    with parsing(name):
        value = json.loads(document.tobytes())
    if type(value) is not dict:
        raise InvalidFileError(f"{name} is not a JSON object")
    return value


def encode(value: dict[str, Any]) -> Tensor:
    """As the libraries format theirs."""
    return holding(InMemory(json.dumps(value, indent=2, sort_keys=True).encode() + b"\n"))


def write(name: str, document: Tensor, output: Output) -> None:
    with output.member(name) as member:
        pump(member.main_file(), [(0, document._blob)])
